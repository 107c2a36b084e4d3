// Combining partial results over some of a row's keys, and storing the finished row, four channels to a thread.
#pragma once

#include "core/score.h"
#include "cuda/common/params.h"
#include "cuda/ptx/matrix.cuh"

namespace rapt::gpu {

struct PartialVector {
  core::SoftmaxState state;
  float4 values;

  static __device__ PartialVector empty() { return {core::SoftmaxState::empty(), {}}; }

  // `row` has its channels, then its state.
  template <int kChannels>
  __device__ __forceinline__ void store(float* row, int channel) const {
    __stcg(reinterpret_cast<float4*>(row + channel), values);
    // A whole vector, or L2 would first fetch the rest of its sector from DRAM.
    if (channel == 0) __stcg(reinterpret_cast<float4*>(row + kChannels), {state.reference, state.sum, 0, 0});
  }

  __device__ __forceinline__ float4 times(float factor) const {
    return {values.x * factor, values.y * factor, values.z * factor, values.w * factor};
  }

  // Takes in, in order, those of kBatch rows whose bit is set. All their loads are in flight together.
  template <int kBatch, int kChannels, int kStride>
  __device__ __forceinline__ void absorb_rows(const float* first_row, int channel, uint32_t bits) {
    const auto* states = reinterpret_cast<const core::SoftmaxState*>(first_row + kChannels);
    const auto* vectors = reinterpret_cast<const float4*>(first_row + channel);
    PartialVector batch[kBatch];
    float reference = state.reference;
#pragma unroll
    for (int k = 0; k < kBatch; ++k) {
      batch[k] = empty();
      if (bits >> k & 1) batch[k] = {states[k * kStride / 2], vectors[k * kStride / 4]};
      reference = fmaxf(reference, batch[k].state.reference);
    }
    values = times(state.raise_to(reference));
#pragma unroll
    for (const auto& [other, x] : batch) {
      const float weight = state.absorb(other);
      values = {fmaf(weight, x.x, values.x), fmaf(weight, x.y, values.y), fmaf(weight, x.z, values.z),
                fmaf(weight, x.w, values.w)};
    }
  }
};

// All that ends a row besides its keys. A warp with time to spare works it out.
struct alignas(16) RowDestination {
  char* out;
  float* lse;  // or null
  core::RowEnding ending;
  float unit;  // from the accumulators to values under their state
};

__device__ __forceinline__ void store_elements(char* to, DType dtype, float4 x) {
  if (dtype == DType::kFloat32) {
    auto* floats = reinterpret_cast<float*>(to);
    floats[0] = x.x, floats[1] = x.y, floats[2] = x.z, floats[3] = x.w;
    return;
  }
  const uint2 pairs = ptx::pack(dtype, x);
  auto* halves = reinterpret_cast<uint16_t*>(to);
  halves[0] = pairs.x, halves[1] = pairs.x >> 16, halves[2] = pairs.y, halves[3] = pairs.y >> 16;
}

template <bool kIsAligned>
__device__ __forceinline__ void store_result(const AttentionParams& params, const RowDestination& to, int channel,
                                             const PartialVector& sum) {
  const core::OutputView& out = params.problem.out;
  const core::RowResult result = to.ending.finish(out, sum.state);
  const float4 x = sum.times(result.factor * to.unit);
  if (kIsAligned || params.output_is_aligned) {
    __stwb(reinterpret_cast<uint2*>(to.out + 2 * channel), ptx::pack(out.dtype, x));
  } else {
    store_elements(to.out + channel * core::size_of(out.dtype), out.dtype, x);
  }
  if (to.lse != nullptr && channel == 0) __stwb(to.lse, result.lse);
}

}  // namespace rapt::gpu
