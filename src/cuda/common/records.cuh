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
  return __uint_as_float(record.has_exponents ? (word >> (channel >> record.log2_group & 3) * 8 & 0xFF) << 23 : word);
}

// Eight channels.
__device__ __forceinline__ uint4 unpack_codes(uint2 codes, float scale) {
  const uint4 halves = ptx::dequantise_to<DType::kFloat16, DType::kE4M3>(codes);
  const auto scaled = [&](uint32_t pair) {
    const float2 values = ptx::unpack<DType::kFloat16>(pair);
    return ptx::pack<DType::kBFloat16>(values.x * scale, values.y * scale);
  };
  return {scaled(halves.x), scaled(halves.y), scaled(halves.z), scaled(halves.w)};
}

}  // namespace rapt::gpu
