// From the codes and scales of packed records to bfloat16, with one rounding.
#pragma once

#include "cuda/common/params.h"
#include "cuda/ptx/matrix.cuh"

namespace rapt::gpu {

// Where a record's scales have the aligned word with that of a channel.
__device__ __forceinline__ int scale_word_offset(const core::Record& record, int channel) {
  const int group = channel >> record.log2_group;
  return record.has_exponents ? group & ~3 : 4 * group;
}

__device__ __forceinline__ float scale_in_word(const core::Record& record, uint32_t word, int channel) {
  // One byte or all four, without a branch.
  const uint32_t is_byte = record.has_exponents, nth = channel >> record.log2_group & 3 * is_byte;
  return __uint_as_float(__byte_perm(word, 0, 0x3210 + 0x1230 * is_byte + nth) << 23 * is_byte);
}

// Four channels.
__device__ __forceinline__ uint2 unpack_codes(uint32_t codes, float scale) {
  const uint2 halves = ptx::dequantise<DType::kE4M3>(codes);
  const auto scaled = [&](uint32_t pair) {
    const float2 values = ptx::unpack<DType::kFloat16>(pair);
    return ptx::pack<DType::kBFloat16>(values.x * scale, values.y * scale);
  };
  return {scaled(halves.x), scaled(halves.y)};
}

__device__ __forceinline__ uint4 unpack_codes(uint2 codes, float scale) {
  const uint2 low = unpack_codes(codes.x, scale), high = unpack_codes(codes.y, scale);
  return {low.x, low.y, high.x, high.y};
}

}  // namespace rapt::gpu
