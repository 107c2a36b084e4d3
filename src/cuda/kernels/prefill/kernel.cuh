// Prefill: many packed rows per KV head, so the time is that of the tensor cores.
//
// Warps      a producer warpgroup (scheduler, Q loader, K loader, V loader), then a consumer warpgroup per 64 rows;
//            over FP8 and with two of those, then a warpgroup that dequantises.
// Registers  72 and 216 for the producer and each consumer; at dim 256, 56 and 224; with three consumers, 56 and 152.
//            Beside dequantisers, who have 32, they are 64 and 208; at dim 256, 56 and 216 beside 24.
// Memory     see config.h: up to 224 KB of Q, K and V tiles.
//
// Barrier       arrivals               from                              awaited by
// start (named) five warps             the first consumer warp           the producers, before any other
// job full      1                      the scheduler; first a consumer   all other warps
// job empty     one per other warp     those warps                       the scheduler
// first keys    1                      the K loader, once                the V loader
// Q full        1, and the bytes       the Q loader                      the consumers
// K, V landed   32, and the bytes      a loader's lanes                  the warps that dequantise, if any do
// K, V full     32, and the bytes      a loader's lanes                  the consumers
//               or one per warp        the warps that dequantise
// Q, K, V empty one per consumer warp  those warps                       the loader, which may then store O
#pragma once

#include "cuda/kernels/prefill/loader.cuh"
#include "cuda/kernels/prefill/mainloop.cuh"
#include "cuda/kernels/prefill/queries.cuh"
#include "cuda/kernels/prefill/scheduler.cuh"

namespace rapt::gpu::prefill {

template <class C>
__device__ __forceinline__ void init_barriers(Shared<C>& shared) {
  shared.jobs.init(3 + C::kConsumerWarps + (C::kHasDequantisers ? kGroupWarps : 0));
  shared.has_first_keys_on_way.init(1);
  shared.loaded_steps = 0;
  shared.counters.init();
  shared.tracer.init();
  for (int stage = 0; stage < C::kQStages; ++stage) shared.q_pipeline.init_stage(stage, 1, C::kConsumerWarps);
  for (const Side side : {kKeys, kValues}) {
    for (int stage = 0; stage < C::kStages; ++stage)
      shared.pipelines[side].init_stage(stage, C::dequantises(side) ? C::kDequantisingWarps : kWarpSize,
                                        C::kConsumerWarps);
  }
  if constexpr (C::kHasFp8Cache) {
    for (auto& barriers : shared.has_landed) {
      for (ptx::MBarrier& barrier : barriers) barrier.init(kWarpSize);
    }
  }
}

template <class C>
__device__ __forceinline__ void prefetch_maps(const TensorMaps& maps) {
  ptx::prefetch_tensormap(&maps.q);
  for (const Source source : {kCached, kFresh}) {
    if (maps.has_keys[source])
      ptx::prefetch_tensormap(&maps.keys[source][kKeys]), ptx::prefetch_tensormap(&maps.keys[source][kValues]);
  }
  if (C::kStagesOutput) ptx::prefetch_tensormap(&maps.out);
}

// Rows that a consumer reads and Q's box never reaches must not hold NaN, which would send every step down the
// softmax's slow path.
template <class C>
__device__ __forceinline__ void clear_queries(Shared<C>& shared) {
#pragma unroll 2
  for (int first = 0; first < sizeof shared.q / 16; first += C::kGroups * kGroupThreads)
    reinterpret_cast<uint4*>(shared.q)[first + Place::own().thread] = {};
  ptx::fence_proxy_async();
}

// By the whole block. `memory` starts at a multiple of 1024.
template <class C>
__device__ __forceinline__ void run(const AttentionParams& params, const TensorMaps& maps, int worker, char* memory) {
  static_assert(sizeof(Shared<C>) <= C::kLayout.total_bytes());
  auto& shared = *reinterpret_cast<Shared<C>*>(memory);
  using Group = Starters<kGroupThreads>;
  // The producers fetch their code while the consumers find the first job.
  const int warp = uniform(ptx::thread_index() / kWarpSize);
  if (warp < kGroupWarps) {
    if (threadIdx.x == 0) prefetch_maps<C>(maps);
    __syncwarp();
    Group::wait_for_release();
    ptx::setmaxnreg_dec<C::kProducerRegisters>();
    if (warp >= 2) {
      KeyLoader<C>(params, maps, shared, warp == 2 ? kKeys : kValues).run();
    } else if (warp == 1) {
      run_q_loader(params, maps, shared);
    } else {
      Scheduler<C>(params, shared, worker).run();
    }
  } else {
    const auto dequantises = [] {
      return C::kHasDequantisers && uniform(Place::own().thread) >= C::kGroups * kGroupThreads;
    };
    static_assert(sizeof shared.entries_before % alignof(Job) == 0);
    start_block<Group, 1, C::kIsAlone>(
        params, worker, ptx::unhoisted(shared.planning), shared.scheduler,
        [&] {
          if (Group::index() == 0) init_barriers(shared);
          Group::release_others();
          if (params.tiling.tile_rows() % kGroupRows != 0 && !dequantises()) clear_queries(shared);
        },
        [&shared] { fill_first_job(shared); }, [&] { shared.jobs.publish_first(); },
        AlsoCached<sizeof shared.entries_before + sizeof(Job)>{shared.entries_before}, +shared.entries_before);
    if (dequantises()) {
      if constexpr (C::kHasDequantisers)
        ptx::setmaxnreg_dec<C::kDequantiserRegisters>(), run_dequantisers(params, shared);
    } else {
      ptx::setmaxnreg_inc<C::kConsumerRegisters>();
      const int group = C::kHasDequantisers ? uniform(Place::own().thread / kGroupThreads) : warp / 4 - 1;
      if (takes_simple_form<C>(params, shared.scheduler)) {
        Consumer<C, true>(params, maps, shared, group).run();
      } else {
        Consumer<C, false>(params, maps, shared, group).run();
      }
    }
  }
  report_any_time_out(params.fault_slot);
}

template <DType kType, int kDim, int kVDim, DType kCache, Sparsity>
__global__ void __launch_bounds__((Layout{kType, kDim, kVDim, kCache}).threads(), 1)
    kernel(const __grid_constant__ AttentionParams params, const __grid_constant__ TensorMaps maps) {
  extern __shared__ __align__(1024) char block_memory[];
  prefetch_code();
  run<Config<kType, kDim, kVDim, kCache>>(params, maps, blockIdx.x, block_memory);
}

}  // namespace rapt::gpu::prefill
