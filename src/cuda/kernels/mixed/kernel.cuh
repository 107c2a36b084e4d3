// Mixed batches: some blocks run the prefill program and the others the decode program, so that the tensor cores
// work while memory is read. The planner has chosen how many do which, and has given each program its own requests.
#pragma once

#include "core/mix.h"
#include "cuda/kernels/decode/kernel.cuh"
#include "cuda/kernels/prefill/kernel.cuh"

namespace rapt::gpu::mixed {

template <DType kType, int kDim, int kVDim, DType kCache, Sparsity>
__global__ void __launch_bounds__((prefill::Layout{kType, kDim, kVDim, kCache}).threads(), 1)
    kernel(const __grid_constant__ AttentionParams prefill_params, const __grid_constant__ prefill::TensorMaps maps,
           const __grid_constant__ AttentionParams decode_params) {
  extern __shared__ __align__(1024) char block_memory[];
  __builtin_assume(prefill_params.block_plans != nullptr && decode_params.block_plans != nullptr);
  prefetch_code();
  // Whichever the block turns out to need.
  const uint32_t byte = own_line_offset();
  for (const AttentionParams* params : {&prefill_params, &decode_params}) {
    if (byte < params->tiling.workers() * sizeof(BlockPlan))
      ptx::prefetch_l2(reinterpret_cast<const char*>(params->block_plans) + byte);
  }
  const auto [is_prefill, worker] =
      core::Post::of(blockIdx.x, gridDim.x, uniform(__ldcg(&prefill_params.block_plans->start.assignment.workers)));
  if (is_prefill)
    return prefill::run<prefill::Config<kType, kDim, kVDim, kCache, false>>(prefill_params, maps, worker, block_memory);
  if constexpr (kType == kAnyType) {
    if (decode_params.problem.dims.kv_dtype == DType::kE5M2)
      return decode::run<DType::kE5M2, kDim, kVDim>(decode_params, worker, block_memory);
  }
  decode::run<kCache, kDim, kVDim>(decode_params, worker, block_memory);
}

}  // namespace rapt::gpu::mixed
