// The prefill kernel's two products, as one warpgroup issues them.
#pragma once

#include "cuda/common/accumulators.cuh"
#include "cuda/kernels/prefill/shared.cuh"

namespace rapt::gpu::prefill {

__device__ __forceinline__ ptx::Operand in_stage(const void* tiles, PipelineState at, uint32_t stage_bytes,
                                                 uint32_t panel_bytes = 16) {
  return ptx::Operand::at(ptx::shared_address(tiles), panel_bytes) + at.stage * stage_bytes;
}

template <class C>
__device__ __forceinline__ ptx::Operand keys_in(const Shared<C>& shared, PipelineState at) {
  return in_stage(shared.k, at, sizeof shared.k[0]);
}

template <class C>
__device__ __forceinline__ ptx::Operand values_in(const Shared<C>& shared, PipelineState at) {
  return made_uniform(in_stage(shared.v, at, sizeof shared.v[0], C::kKeyPanelBytes));
}

// A warpgroup's rows of Q. If it `kHoldsPanel`, their first panel is in registers, which spares shared memory.
template <class C, bool kHoldsPanel>
class Queries {
 public:
  // Once the stage is full.
  __device__ __forceinline__ Queries(const Shared<C>& shared, PipelineState at, int group)
      : own_(in_stage(shared.q, at, sizeof shared.q[0]) + group * kGroupRows * kPanelRowBytes) {
    if constexpr (kHoldsPanel)
      load_fragments(held_, fragment_address(shared.q[at.stage], Place::own().thread), C::kQPanelBytes);
  }

  __device__ __forceinline__ ptx::Operand operand() const { return made_uniform(own_); }

  // `q` is from `operand`.
  __device__ __forceinline__ void issue_scores(float (&s)[C::kKvBlockKeys / 2], ptx::Operand q, ptx::Operand k) const {
    ptx::wgmma_fence();
    if constexpr (kHoldsPanel) {
      ptx::wgmma_scores_of<C, false>(s, held_ + 0, k);
#pragma unroll
      for (int j = 1; j < kPanelProducts; ++j) ptx::wgmma_scores_of<C>(s, held_ + 4 * j, k + j * 32);
    } else {
      ptx::wgmma_scores_of<C, false>(s, q, k);
    }
#pragma unroll
    for (int j = kHoldsPanel ? kPanelProducts : 1; j < C::kQRowBytes / 32; ++j)
      ptx::wgmma_scores_of<C>(s, q + product_offset(j, C::kQPanelBytes), k + product_offset(j, C::kKeyPanelBytes));
    ptx::wgmma_commit();
  }

 private:
  ptx::Operand own_;
  uint32_t held_[4 * kPanelProducts];
};

template <class C>
__device__ __forceinline__ void issue_output(float (&o)[C::kVDim / 2], uint32_t (&p)[C::kKvBlockKeys / 4],
                                             ptx::Operand v) {
  // ptxas refuses an instruction that needs more registers than the block starts with.
  constexpr int kChannels = C::kHasDequantisers ? 128 : C::kVDim;
  ptx::wgmma_fence();
#pragma unroll
  for (int j = 0; j < C::kKvBlockKeys / 16; ++j) {
#pragma unroll
    for (int part = 0; part < C::kVDim / kChannels; ++part) {
      ptx::wgmma_values<C::kType>(
          reinterpret_cast<float(*)[kChannels / 2]>(o)[part], p + 4 * j,
          v + (j * 16 * kPanelRowBytes + part * kChannels / kPanelChannels * C::kKeyPanelBytes));
    }
  }
  ptx::wgmma_commit();
}

}  // namespace rapt::gpu::prefill
