// Single elements of any type, for paths on which the type is a run-time value.
#pragma once

#include <cmath>
#include <cstring>

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#endif

#include "core/portable.h"
#include "rapt/tensor.h"

namespace rapt::core {

RAPT_HOST_DEVICE constexpr bool is_fp8(DType type) { return type == DType::kE4M3 || type == DType::kE5M2; }
RAPT_HOST_DEVICE constexpr bool is_16_bit(DType type) { return type == DType::kFloat16 || type == DType::kBFloat16; }

RAPT_HOST_DEVICE constexpr int size_of(DType type) {
  if (is_16_bit(type)) return 2;
  if (is_fp8(type) || type == DType::kByte) return 1;
  return type == DType::kInt64 ? 8 : 4;
}

template <class To, class From>
RAPT_HOST_DEVICE To bits_as(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

// Rounds a magnitude to the nearest even code of a narrow format that is wide enough for it.
template <int kMantissaBits, int kBias>
RAPT_HOST_DEVICE uint32_t narrow_magnitude(float magnitude) {
  constexpr int kDropped = 23 - kMantissaBits;
  constexpr uint32_t kRebias = (127U - kBias) << 23;
  const auto bits = bits_as<uint32_t>(magnitude);
  if (bits >= kRebias + (1U << 23)) {
    return (bits - kRebias + (1U << (kDropped - 1)) - 1 + (bits >> kDropped & 1)) >> kDropped;
  }
  // Adding a float whose last place is the format's smallest step lets the hardware round a subnormal.
  constexpr uint32_t kAnchor = kRebias + ((1U + kDropped) << 23);
  return bits_as<uint32_t>(magnitude + bits_as<float>(kAnchor)) - kAnchor;
}

RAPT_HOST_DEVICE uint32_t sign_of(float x) { return bits_as<uint32_t>(x) >> 31; }
RAPT_HOST_DEVICE bool is_nan(float x) { return (bits_as<uint32_t>(x) & 0x7FFFFFFF) > 0x7F800000; }

RAPT_HOST_DEVICE float from_float16(std::uint16_t code) {
#ifdef __CUDA_ARCH__
  return __half2float(__ushort_as_half(code));
#else
  const uint32_t shifted = (code & 0x7FFFU) << 13;
  const float magnitude =
      shifted >= 0x0F800000 ? bits_as<float>(shifted | 0x7F800000) : bits_as<float>(shifted) * 0x1p112F;
  return (code & 0x8000) != 0 ? -magnitude : magnitude;
#endif
}

RAPT_HOST_DEVICE std::uint16_t to_float16(float x) {
#ifdef __CUDA_ARCH__
  return __half_as_ushort(__float2half_rn(x));
#else
  return is_nan(x) ? 0x7FFF : sign_of(x) << 15 | narrow_magnitude<10, 15>(lesser(fabsf(x), 65536.F));
#endif
}

RAPT_HOST_DEVICE float from_bfloat16(std::uint16_t code) { return bits_as<float>(uint32_t{code} << 16); }

RAPT_HOST_DEVICE std::uint16_t to_bfloat16(float x) {
#ifdef __CUDA_ARCH__
  return __bfloat16_as_ushort(__float2bfloat16_rn(x));
#else
  const auto bits = bits_as<uint32_t>(x);
  return is_nan(x) ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
#endif
}

RAPT_HOST_DEVICE float from_e5m2(uint8_t code) { return from_float16(code << 8); }

RAPT_HOST_DEVICE float from_e4m3(uint8_t code) {
  return (code & 0x7F) == 0x7F ? kNaN : 256 * from_float16((code & 0x80) << 8 | (code & 0x7F) << 7);
}

// Both FP8 conversions saturate.
RAPT_HOST_DEVICE uint8_t to_e5m2(float x) {
  return is_nan(x) ? 0x7F : sign_of(x) << 7 | narrow_magnitude<2, 15>(lesser(fabsf(x), 57344.F));
}

RAPT_HOST_DEVICE uint8_t to_e4m3(float x) {
  return is_nan(x) ? 0x7F : sign_of(x) << 7 | narrow_magnitude<3, 7>(lesser(fabsf(x), 448.F));
}

// "Wide" is float32, float16 or bfloat16.
RAPT_HOST_DEVICE float load_wide_number(const void* data, DType type, int64_t index) {
  if (type == DType::kFloat32) return static_cast<const float*>(data)[index];
  const std::uint16_t code = static_cast<const std::uint16_t*>(data)[index];
  return type == DType::kFloat16 ? from_float16(code) : from_bfloat16(code);
}

RAPT_HOST_DEVICE void store_wide_number(void* data, DType type, int64_t index, float x) {
  if (type == DType::kFloat32) {
    static_cast<float*>(data)[index] = x;
  } else {
    static_cast<std::uint16_t*>(data)[index] = type == DType::kFloat16 ? to_float16(x) : to_bfloat16(x);
  }
}

RAPT_HOST_DEVICE float rounded_to(DType wide_type, float x) {
  if (wide_type == DType::kFloat32) return x;
  return wide_type == DType::kFloat16 ? from_float16(to_float16(x)) : from_bfloat16(to_bfloat16(x));
}

RAPT_HOST_DEVICE float load_number(const void* data, DType type, int64_t index) {
  if (!is_fp8(type)) return load_wide_number(data, type, index);
  const uint8_t code = static_cast<const uint8_t*>(data)[index];
  return type == DType::kE4M3 ? from_e4m3(code) : from_e5m2(code);
}

RAPT_HOST_DEVICE void store_number(void* data, DType type, int64_t index, float x) {
  if (!is_fp8(type)) return store_wide_number(data, type, index, x);
  static_cast<uint8_t*>(data)[index] = type == DType::kE4M3 ? to_e4m3(x) : to_e5m2(x);
}

}  // namespace rapt::core
