// The vectors of a latent row, as config.h numbers them: their way from partial results to the output.
#pragma once

#include "cuda/kernels/latent/config.h"
#include "cuda/common/mask.cuh"
#include "cuda/ptx/matrix.cuh"

namespace rapt::gpu::latent {

// Partial results count in this, so that float16 holds them whatever V's scales are.
__device__ __forceinline__ float partial_unit(const core::Problem& problem, const core::WorkItem& item) {
  const bool has_fresh = item.request.key_count > item.request.cached_count;
  return fmaxf(fabsf(accumulator_unit(problem.cached, item)),
               has_fresh ? fabsf(accumulator_unit(problem.fresh, item)) : 0);
}

template <DType kType>
__device__ __forceinline__ void add_weighted(float (&sums)[8], uint4 vector, float weight) {
  const uint32_t pairs[] = {vector.x, vector.y, vector.z, vector.w};
#pragma unroll
  for (int k = 0; k < 4; ++k) {
    const float2 values = ptx::unpack<kType>(pairs[k]);
    sums[2 * k] = fmaf(weight, values.x, sums[2 * k]);
    sums[2 * k + 1] = fmaf(weight, values.y, sums[2 * k + 1]);
  }
}

template <DType kType>
__device__ __forceinline__ void store_vector(const core::Problem& problem, uint32_t* row, uint32_t vector,
                                             const float (&sums)[8], float factor) {
  const int first_pair = vector % kRowVectors / 4 * 16 + vector % 4;
#pragma unroll
  for (int k = 0; k < 4; ++k) {
    const uint32_t pair = ptx::pack<kType>(sums[2 * k] * factor, sums[2 * k + 1] * factor);
    if (2 * (first_pair + 4 * k) < problem.dims.v_dim) __stwb(row + first_pair + 4 * k, pair);
  }
}

// A row of an item in the output.
struct Destination {
  RowIndex index;
  uint32_t* pairs;

  static __device__ __forceinline__ Destination of(const AttentionParams& params, const core::WorkItem& item, int row) {
    const RowIndex index = RowIndex::of(params.tiling, item, row);
    return {index, reinterpret_cast<uint32_t*>(index.in(params.problem.out.rows, item))};
  }

  // Returns the factor for what has been added up under `state`, which covers all the row's keys.
  __device__ __forceinline__ float finish(const core::Problem& problem, const core::WorkItem& item,
                                          core::SoftmaxState state, bool stores_lse) const {
    if (!problem.score.sinks && !item.request.fault && problem.out.lse == nullptr) return state.normaliser();
    const core::RowResult result = core::finish_row(problem, item.request, index.token, index.head, state);
    if (problem.out.lse != nullptr && stores_lse)
      problem.out.lse_at(item.request.q_begin + index.token, index.head) = result.lse;
    return result.factor;
  }

  template <DType kType>
  __device__ __forceinline__ void store(const core::Problem& problem, const core::WorkItem& item, uint32_t vector,
                                        core::SoftmaxState state, const float (&sums)[8], float unit) const {
    store_vector<kType>(problem, pairs, vector, sums, finish(problem, item, state, vector % kRowVectors == 0) * unit);
  }
};

}  // namespace rapt::gpu::latent
