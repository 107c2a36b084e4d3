// The latent kernel's partial results, whose layout is in layout.h, and the way from them to a result.
#pragma once

#include "cuda/kernels/latent/shared.cuh"
#include "cuda/ptx/matrix.cuh"

namespace rapt::gpu::latent {

// Partial results count in this, so that float16 holds them whatever V's scales are.
__device__ __forceinline__ float partial_unit(const core::Problem& problem, const core::Item& item) {
  const bool has_fresh = item.request.key_count > item.request.cached_count;
  return fmaxf(fabsf(accumulator_unit(problem.cached, item)),
               has_fresh ? fabsf(accumulator_unit(problem.fresh, item)) : 0);
}

struct Partial {
  uint4* vectors;

  static __device__ Partial of(const AttentionParams& params, const core::Item& item, int piece) {
    const int slot = item.partial_slot(piece);
    return {reinterpret_cast<uint4*>(params.partials.slots + slot * kPartialFloats)};
  }
  __device__ core::SoftmaxState* states() const {
    return reinterpret_cast<core::SoftmaxState*>(vectors + kRows * kRowVectors);
  }
};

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

template <DType kType>
__device__ __forceinline__ void store_merged(const AttentionParams& params, const core::Item& item, uint32_t vector,
                                             core::SoftmaxState state, const float (&sums)[8], float unit) {
  const core::Problem& problem = params.problem;
  const RowIndex index = RowIndex::of(params.tiling, item, vector / kRowVectors);
  const core::RowResult result = core::finish_row(problem, item.request, index.token, index.head, state);
  store_vector<kType>(problem, reinterpret_cast<uint32_t*>(index.in(problem.out.rows, item)), vector, sums,
                      result.factor * unit);
  if (problem.out.lse != nullptr && vector % kRowVectors == 0) {
    problem.out.lse_at(item.request.q_begin + index.token, index.head) = result.lse;
  }
}

// A unit in chunks, by one warpgroup: a block may have many such units, and cannot leave them all to its end.
template <DType kType>
__device__ __forceinline__ void merge_chunks(const AttentionParams& params, const core::Item& item, int thread) {
  constexpr int kAtOnce = 3;
  const float unit = partial_unit(params.problem, item);
#pragma unroll 1
  for (int first = thread; first < item.rows() * kRowVectors; first += kAtOnce * kGroupThreads) {
    uint4 vectors[kAtOnce][kMostChunks];
    float2 states[kAtOnce][kMostChunks];
#pragma unroll
    for (int nth = 0; nth < kAtOnce * kMostChunks; ++nth) {
      const int k = nth / kMostChunks, piece = nth % kMostChunks;
      const uint32_t vector = min(first + k * kGroupThreads, item.rows() * kRowVectors - 1);
      const Partial from = Partial::of(params, item, min(piece, item.pieces - 1));
      vectors[k][piece] = __ldcg(from.vectors + vector);
      states[k][piece] = __ldcg(reinterpret_cast<const float2*>(from.states()) + vector / kRowVectors);
    }
#pragma unroll
    for (int k = 0; k < kAtOnce; ++k) {
      auto state = core::SoftmaxState::empty();
      float sums[8] = {};
#pragma unroll
      for (const float2& piece : states[k]) state.reference = fmaxf(state.reference, piece.x);
#pragma unroll
      for (int piece = 0; piece < kMostChunks; ++piece) {
        const core::SoftmaxState other{states[k][piece].x, piece < item.pieces ? states[k][piece].y : 0};
        add_weighted<kType>(sums, vectors[k][piece], state.absorb(other) * other.sum);
      }
      const int vector = first + k * kGroupThreads;
      if (vector < item.rows() * kRowVectors) store_merged<kType>(params, item, vector, state, sums, unit);
    }
  }
}

}  // namespace rapt::gpu::latent
