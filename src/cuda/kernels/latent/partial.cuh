// The latent kernel's partial results, whose layout is in config.h, and the merge of chunks.
#pragma once

#include "cuda/kernels/latent/shared.cuh"
#include "cuda/kernels/latent/vectors.cuh"

namespace rapt::gpu::latent {

struct Partial {
  uint4* vectors;

  static __device__ Partial of(const AttentionParams& params, const core::WorkItem& item, int split) {
    const int slot = item.partial_slot(split);
    return {reinterpret_cast<uint4*>(params.partials.slots + slot * kPartialFloats)};
  }
  __device__ core::SoftmaxState* states() const {
    return reinterpret_cast<core::SoftmaxState*>(vectors + kRows * kRowVectors);
  }
};

// A unit in chunks, by one warpgroup: a block may have many such units, and cannot leave them all to its end.
template <DType kType>
__device__ __forceinline__ void merge_chunks(const AttentionParams& params, const core::WorkItem& item, int thread) {
  constexpr int kAtOnce = 3;
  const float unit = partial_unit(params.problem, item);
#pragma unroll 1
  for (int first = thread; first < item.rows() * kRowVectors; first += kAtOnce * kGroupThreads) {
    uint4 vectors[kAtOnce][kMostChunks];
    float2 states[kAtOnce][kMostChunks];
#pragma unroll
    for (int nth = 0; nth < kAtOnce * kMostChunks; ++nth) {
      const int k = nth / kMostChunks, split = nth % kMostChunks;
      const uint32_t vector = min(first + k * kGroupThreads, item.rows() * kRowVectors - 1);
      const Partial from = Partial::of(params, item, min(split, item.splits - 1));
      vectors[k][split] = __ldcg(from.vectors + vector);
      states[k][split] = __ldcg(reinterpret_cast<const float2*>(from.states()) + vector / kRowVectors);
    }
#pragma unroll
    for (int k = 0; k < kAtOnce; ++k) {
      auto state = core::SoftmaxState::empty();
      float sums[8] = {};
#pragma unroll
      for (const float2& split : states[k]) state.reference = fmaxf(state.reference, split.x);
#pragma unroll
      for (int split = 0; split < kMostChunks; ++split) {
        const core::SoftmaxState other{states[k][split].x, split < item.splits ? states[k][split].y : 0};
        add_weighted<kType>(sums, vectors[k][split], state.absorb(other) * other.sum);
      }
      const int vector = first + k * kGroupThreads;
      if (vector < item.rows() * kRowVectors)
        Destination::of(params, item, vector / kRowVectors)
            .store<kType>(params.problem, item, vector, state, sums, unit);
    }
  }
}

}  // namespace rapt::gpu::latent
