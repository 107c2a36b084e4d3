// Latent attention (MLA): V is the leading channels of K, and a key is read once for both. A second instantiation
// serves the same dims with V apart, at the pace of its loads. In those for FP8, the keys stay codes in shared
// memory: see codes.cuh.
//
// Warps      a loader warpgroup, a score warpgroup, and an output warpgroup per half of V.
// Registers  48, 144 and 2 x 160. The scorer holds half of Q, which leaves memory for two and a half steps of keys.
//            Over FP8 they are 48, 128 and 2 x 168, and memory holds three steps, or with FP8 queries four and a half.
// Clocks     per step of 64 keys, the tensor cores need 1152 for the scores and 512 for each half of the output. The
//            left half runs beside the next step's scores, and the right half under that step's softmax.
//            Over FP8 both run under it.
//
// Barrier        arrivals            from                             awaited by
// start (named)  five warps          the scorer's first warp          the loaders, before any other
// job full       1                   a loader; first the scorer       all warps
// job empty      one per warp        all warps                        the first loader warp
// half full      128, and the bytes  the loaders' lanes               its first readers, and the loaders for pacing
//                (132 with lists)    (with records, an output's)
// have landed    132                 the loaders' lanes               one output warpgroup
// half empty     4                   the warps that read it last      the loaders
// Q full         4, and the bytes    the loader warps                 the scorer
// Q empty        4                   the scorer's warps               the loaders
// probabilities  4                   the scorer's warps               one output warpgroup
// ending full    4                   the scorer's warps               both output warpgroups
// ending empty   8                   the outputs' warps               the scorer
#pragma once

#include "cuda/common/padding.cuh"
#include "cuda/kernels/latent/loader.cuh"
#include "cuda/kernels/latent/mainloop.cuh"
#include "cuda/kernels/latent/output.cuh"

namespace rapt::gpu::latent {

template <class C>
__device__ __forceinline__ void prepare_block(Shared<C>& shared) {
  shared.jobs.init(kThreads / kWarpSize);
  // An arrival after copies does not release stores, so the lane that has stored `listed` arrives once more.
  constexpr int kListArrivals = kGroupThreads + kGroupWarps;
  constexpr int kHalfArrivals = C::kHasLists && !C::kIsPacked ? kListArrivals : kGroupThreads;
  for (int slot = 0; slot < C::kHalfSlots; ++slot) shared.halves.init_stage(slot, kHalfArrivals, kGroupWarps);
  if constexpr (C::kIsPacked) {
    for (auto& barriers : shared.policy.have_landed) barriers[0].init(kListArrivals), barriers[1].init(kListArrivals);
  }
  shared.queries.init_stage(0, kGroupWarps, kGroupWarps);
  for (auto& barriers : shared.has_probabilities) {
    for (ptx::MBarrier& barrier : barriers) barrier.init(kGroupWarps);
  }
  shared.endings.init_stage(0, kGroupWarps, 2 * kGroupWarps);
  shared.counters.init();
  shared.combine.init();
  shared.tracer.init();
  ptx::fence_proxy_async();
}

template <class C>
__device__ __forceinline__ void prefetch_maps(const TensorMaps& maps) {
  ptx::prefetch_tensormap(&maps.q), ptx::prefetch_tensormap(&maps.q_tail);
  if (maps.has_keys) ptx::prefetch_tensormap(&maps.main), ptx::prefetch_tensormap(&maps.tail);
  if (C::kHasOwnValues && maps.has_keys) ptx::prefetch_tensormap(&maps.values);
}

// Rows that Q's box never reaches must not hold NaN, which would send every step down the softmax's slow path.
template <class C>
__device__ __forceinline__ void clear_queries(Tiles<C>& tiles) {
#pragma unroll 1
  for (int chunk = Place::own().thread; chunk < sizeof tiles.q_rest / 16; chunk += kMathThreads)
    reinterpret_cast<uint4*>(tiles.q_rest)[chunk] = {};
  ptx::fence_proxy_async();
}

template <DType kType, int kDim, int kVDim, DType kCache, Sparsity kSparsity>
__global__ void __launch_bounds__(kThreads, 1)
    kernel(const __grid_constant__ AttentionParams params, const __grid_constant__ TensorMaps maps) {
  using C = Config<kType, kCache, (kVDim > 0), kSparsity>;
  static_assert(kDim == kMainChannels + kTailChannels && sizeof(Shared<C>) <= kSharedBytes);
  constexpr int kProducerRegisters = 48, kOutputRegisters = C::kHasFp8Cache ? 168 : 160;
  constexpr int kScorerRegisters = 512 - kProducerRegisters - 2 * kOutputRegisters;
  extern __shared__ __align__(1024) char memory[];
  prefetch_code();
  auto& shared = *reinterpret_cast<Shared<C>*>(memory);
  using Group = Starters<kGroupThreads>;
  // The loaders fetch their code while the others find the first job.
  const int warp = uniform(ptx::thread_index() / kWarpSize);
  if (warp < kGroupWarps) {
    if (threadIdx.x == 0) prefetch_maps<C>(maps);
    if (C::kHasLists && warp == 1) prefetch_short_lists(params.problem);
    __syncwarp();
    Group::wait_for_release();
    ptx::setmaxnreg_dec<kProducerRegisters>();
    Loader<C>(params, maps, shared, warp).run();
  } else {
    start_block<Group>(
        params, blockIdx.x, ptx::unhoisted(shared.planning), shared.scheduler,
        [&] {
          if (Group::index() == 0) prepare_block(shared);
          Group::release_others();
          if (params.tiling.tile_rows() < kRows) clear_queries(shared.tiles);
        },
        [&shared] { fill_job<C>(shared.jobs.first(), shared.scheduler, shared.scheduler.has_first_item, 0); },
        [&] { shared.jobs.publish_first(); }, AlsoCached<sizeof(Job)>{&shared.jobs.first()});
    // The loaders begin with Q, and a short call would leave memory idle meanwhile.
    const int nth = kThreads - 1 - ptx::thread_index();
    if (nth < kKvBlockKeys && shared.scheduler.has_first_item)
      prefetch_first_keys<C::kHasLists>(params, shared.scheduler.assignment.lookup, shared.jobs.first().item, nth);
    ptx::griddepcontrol_wait();
    ptx::griddepcontrol_launch_dependents();
    if (nth == kGroupThreads) {
      shared.counters.open(params, Counters::take_ticket(params));
      if (shared.scheduler.has_first_item) touch_destinations(params, shared.jobs.first().item);
    }
    __syncwarp();
    if (warp < 2 * kGroupWarps) {
      ptx::setmaxnreg_inc<kScorerRegisters>();
      if (takes_simple_form<C>(params, shared.scheduler)) {
        Scorer<C, true>(params, maps, shared).run();
      } else {
        Scorer<C, false>(params, maps, shared).run();
      }
    } else {
      ptx::setmaxnreg_inc<kOutputRegisters>();
      OutputHalf<C>(params, shared, warp / kGroupWarps - 2).run();
    }
    if (threadIdx.x == kThreads - 1) shared.scheduler.report_first_fault(params);
    const Threads<kLatentCombine> math{Place::own().thread, kMathThreads};
    shared.combine.run(params, shared.counters, shared.tracer, math, [&](const core::WorkItem& item, int share) {
      return Slots<C>(params, item).template prepare_share<C>(share, math);
    });
    if (uniform(ptx::thread_index()) == kThreads - kWarpSize) fill_padding(params, shared.scheduler.assignment);
  }
  report_any_time_out(params.fault_slot);
}

}  // namespace rapt::gpu::latent
