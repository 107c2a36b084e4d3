// The unit in which the general and striped kernels merge and store their results.
#pragma once

#include "core/softmax.h"
#include "cuda/common/split_kv.cuh"
#include "cuda/common/threads.cuh"
#include "cuda/ptx/matrix.cuh"

namespace rapt::gpu {

// Eight channels of a row's accumulator.
struct Strip {
  static constexpr int kChannels = 8;

  core::SoftmaxState state;
  float4 low;
  float4 high;

  static __device__ Strip empty() { return {core::SoftmaxState::empty(), {}, {}}; }

  __device__ void scale(float factor) {
    low = {low.x * factor, low.y * factor, low.z * factor, low.w * factor};
    high = {high.x * factor, high.y * factor, high.z * factor, high.w * factor};
  }

  __device__ void absorb(const Strip& other) {
    const float weight = state.absorb(other.state);
    const auto add = [&](float4& sum, float4 x) {
      sum = {fmaf(weight, x.x, sum.x), fmaf(weight, x.y, sum.y), fmaf(weight, x.z, sum.z), fmaf(weight, x.w, sum.w)};
    };
    add(low, other.low);
    add(high, other.high);
  }

  // Over the lanes whose indices differ only from `first_bit` up.
  __device__ void merge_lanes(int first_bit) {
    float reference = state.reference;
#pragma unroll 1
    for (int bit = first_bit; bit < kWarpSize; bit *= 2)
      reference = fmaxf(reference, __shfl_xor_sync(kAllLanes, reference, bit));
    scale(state.raise_to(reference));
#pragma unroll 1
    for (int bit = first_bit; bit < kWarpSize; bit *= 2) {
      for (float* x : {&state.sum, &low.x, &low.y, &low.z, &low.w, &high.x, &high.y, &high.z, &high.w})
        *x += __shfl_xor_sync(kAllLanes, *x, bit);
    }
  }
};

// Merges load(0) to load(count - 1) in order, with kBatch loads in flight.
template <int kBatch, class Load>
__device__ __forceinline__ Strip merge_strips(int count, Load load) {
  Strip merged = Strip::empty();
  int first = 0;
#pragma unroll 1
  do {
    Strip batch[kBatch];
    float reference = -core::kInfinity;
#pragma unroll
    for (int k = 0; k < kBatch; ++k) {
      // Loading the last one again, at no weight, is quicker than a branch.
      batch[k] = load(min(first + k, count - 1));
      reference = fmaxf(reference, batch[k].state.reference);
      if (first + k >= count) batch[k].state.reference = -core::kInfinity;
    }
    merged.scale(merged.state.raise_to(reference));
#pragma unroll
    for (const Strip& strip : batch) merged.absorb(strip);
    first += kBatch;
  } while (first < count);
  return merged;
}

template <DType kType>
__device__ __forceinline__ uint4 packed(const Strip& strip) {
  return {ptx::pack<kType>(strip.low.x, strip.low.y), ptx::pack<kType>(strip.low.z, strip.low.w),
          ptx::pack<kType>(strip.high.x, strip.high.y), ptx::pack<kType>(strip.high.z, strip.high.w)};
}

}  // namespace rapt::gpu
