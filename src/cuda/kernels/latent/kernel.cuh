// Latent attention (MLA): V is the leading channels of K, and a key is read once for both. A second instantiation
// serves the same dims with V apart, at the pace of its loads.
//
// Warps      a loader warpgroup, a score warpgroup, and an output warpgroup per half of V.
// Registers  48, 144 and 2 x 160. The scorer holds half of Q, which leaves memory for two and a half steps of keys.
// Clocks     per step of 64 keys, the tensor cores need 1152 for the scores and 512 for each half of the output. The
//            left half runs beside the next step's scores, and the right half under that step's softmax.
//
// Barrier        arrivals            from                             awaited by
// job full       1                   the first loader warp            all warps
// job empty      one per warp        all warps                        the first loader warp
// half full      128, and the bytes  the loaders' lanes               its first readers, and the loaders for pacing
// half empty     4                   the warps that read it last      the loaders
// probabilities  4                   the scorer's warps               one output warpgroup
// ending full    4                   the scorer's warps               both output warpgroups
// ending empty   8                   the outputs' warps               the scorer
#pragma once

#include "cuda/kernels/latent/loader.cuh"
#include "cuda/kernels/latent/merge.cuh"
#include "cuda/kernels/latent/output.cuh"
#include "cuda/kernels/latent/scorer.cuh"

namespace rapt::gpu::latent {

inline constexpr int kProducerRegisters = 48;
inline constexpr int kOutputRegisters = 160;
inline constexpr int kScorerRegisters = 512 - kProducerRegisters - 2 * kOutputRegisters;

__device__ __forceinline__ void prepare_block(const TensorMaps& maps, Shared& shared) {
  if (maps.has_keys) ptx::prefetch_tensor_map(&maps.main), ptx::prefetch_tensor_map(&maps.tail);
  shared.jobs.init(kThreads / kWarpSize);
  for (int slot = 0; slot < kHalfSlots; ++slot) shared.halves.init_stage(slot, kGroupThreads, kGroupWarps);
  shared.jobs.publish_first();
  for (auto& barriers : shared.has_probabilities) {
    for (ptx::Barrier& barrier : barriers) barrier.init(kGroupWarps);
  }
  shared.endings.init_stage(0, kGroupWarps, 2 * kGroupWarps);
  shared.split_count = 0;
  shared.tracer.init();
  shared.start_clock = clock64();
  ptx::fence_async_proxy();
}

template <DType kType, int kDim>
__global__ void __launch_bounds__(kThreads, 1)
    kernel(const __grid_constant__ AttentionParams params, const __grid_constant__ TensorMaps maps) {
  constexpr bool kHasOwnValues = kDim == kDimWithOwnValues;
  static_assert(kHasOwnValues || kDim == kDimWithViewedValues);
  extern __shared__ __align__(1024) char memory[];
  auto& shared = *reinterpret_cast<Shared*>(memory);
  if (threadIdx.x == kThreads - 1) prepare_block(maps, shared);
  constexpr int kRememberedWords = (offsetof(Shared, jobs) + sizeof(Job) - offsetof(Shared, first_fault)) / 8;
  start_block(params, ptx::unhoisted(shared.planning), shared.start, shared.assignment, nullptr,
              Remembered<kRememberedWords>{&shared.first_fault}, [&] {
                if (lane_index() == 0) find_first_job(params, shared);
              });
  ptx::let_next_kernel_start();

  const int warp = uniform(ptx::thread_index() / kWarpSize);
  if (warp < kGroupWarps) {
    ptx::shrink_registers<kProducerRegisters>();
    Loader<kType, kHasOwnValues>(params, maps, shared, warp).run();
  } else {
    ptx::wait_for_previous_kernel();
    if (warp < 2 * kGroupWarps) {
      ptx::grow_registers<kScorerRegisters>();
      if (has_simple_scores(params, shared.assignment.lookup)) {
        Scorer<kType, kHasOwnValues, true>(params, maps, shared).run();
      } else {
        Scorer<kType, kHasOwnValues, false>(params, maps, shared).run();
      }
    } else {
      ptx::grow_registers<kOutputRegisters>();
      OutputHalf<kType, kHasOwnValues>(params, shared, warp / kGroupWarps - 2).run();
    }
    if (threadIdx.x == kThreads - 1 && shared.first_fault) report(params.fault_word, shared.first_fault);
    Merger<kType>(params, shared).run();
  }
  if (ptx::timed_out()) report(params.fault_word, core::Fault::of(core::FaultKind::kTimeOut, blockIdx.x, 0));
}

}  // namespace rapt::gpu::latent
