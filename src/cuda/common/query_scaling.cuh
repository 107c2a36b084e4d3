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
    const auto magnitudes = [](uint32_t pair) { return __habs2(core::bits_as<__nv_bfloat162>(pair)); };
    largest_ = __hmax2_nan(largest_, __hmax2_nan(magnitudes(first_pair), magnitudes(second_pair)));
  }

  // By the whole warp, once it has looked at all pairs.
  template <int kLanes = 4>
  __device__ __forceinline__ void settle() {
    const auto both = core::bits_as<uint32_t>(largest_);
    const uint32_t largest =
        reduce_lanes<1, kLanes / 2>(max(both >> 16, both & 0xFFFF), [](uint32_t a, uint32_t b) { return max(a, b); });
    excess_ = max(static_cast<int>(largest >> 7) - 127 - 14, -64);
  }

  __device__ __forceinline__ uint32_t converted(uint32_t pair) const {
    const auto factors = core::bits_as<__nv_bfloat162>((127 - excess_) * 0x00800080);
    const float2 values =
        ptx::unpack<DType::kBFloat16>(core::bits_as<uint32_t>(core::bits_as<__nv_bfloat162>(pair) * factors));
    return ptx::pack<DType::kFloat16>(values.x, values.y);
  }

  // From converted values to the real ones.
  __device__ float unit() const { return __int_as_float((127 + excess_) << 23); }

 private:
  __nv_bfloat162 largest_ = {};
  int excess_;
};

}  // namespace rapt::gpu
