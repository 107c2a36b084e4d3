// FP8 dequantises to float16 in one instruction per pair and to bfloat16 in four, so over an FP8 cache a bfloat16 Q is
// converted instead. Each row is scaled by a power of two, which keeps all within 2^-28 of its largest element exact.
#pragma once

#include "cuda/common/threads.cuh"
#include "cuda/ptx/matrix.cuh"

namespace rapt::gpu {

// Of one row, whose pairs are spread over neighbouring lanes.
class QueryScaling {
 public:
  __device__ __forceinline__ void look_at(uint32_t first_pair, uint32_t second_pair) {
    largest_ = __vmaxu2(largest_, __vmaxu2(first_pair & 0x7FFF7FFF, second_pair & 0x7FFF7FFF));
  }

  // By the whole warp, once it has looked at all pairs.
  template <int kLanes = 4>
  __device__ __forceinline__ void settle() {
    const uint32_t largest = reduce_lanes<1, kLanes / 2>(max(largest_ >> 16, largest_ & 0xFFFF),
                                                         [](uint32_t a, uint32_t b) { return max(a, b); });
    excess_ = max(static_cast<int>(largest >> 7) - 127 - 14, -64);
  }

  __device__ __forceinline__ uint32_t converted(uint32_t pair) const {
    const float2 values = ptx::unpack<DType::kBFloat16>(pair);
    return ptx::pack<DType::kFloat16>(values.x * power_of_two(-excess_), values.y * power_of_two(-excess_));
  }

  // From converted values to the real ones.
  __device__ float unit() const { return power_of_two(excess_); }

 private:
  static __device__ float power_of_two(int exponent) { return __int_as_float((127 + exponent) << 23); }

  uint32_t largest_ = 0;
  int excess_;
};

}  // namespace rapt::gpu
