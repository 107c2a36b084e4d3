// Warp-level matrix instructions and the conversions that feed them. With g = lane / 4 and c = lane % 4:
//   A (16 x 16): (g; 2c, 2c+1), (g+8; same), (g; 2c+8, 2c+9), (g+8; same)
//   B (16 x 8):  (2c, 2c+1; g), (2c+8, 2c+9; g)
//   C (16 x 8):  (g; 2c), (g; 2c+1), (g+8; 2c), (g+8; 2c+1)
#pragma once

#include <cuda_fp16.h>

#include <cstdint>

#include "rapt/tensor.h"

namespace rapt::gpu::ptx {

// Lanes 8m to 8m + 7 give the addresses of the 16-byte rows of matrix m.
__device__ __forceinline__ uint4 ldmatrix(uint32_t row_address) {
  uint4 m;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
               : "r"(row_address)
               : "memory");
  return m;
}

__device__ __forceinline__ uint4 ldmatrix_trans(uint32_t row_address) {
  uint4 m;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
               : "r"(row_address)
               : "memory");
  return m;
}

// sm_90 and later.
__device__ __forceinline__ void stmatrix(uint32_t row_address, const uint32_t* m) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row_address), "r"(m[0]),
               "r"(m[1]), "r"(m[2]), "r"(m[3])
               : "memory");
}

__device__ __forceinline__ uint32_t movmatrix_trans(uint32_t matrix) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(matrix));
  return matrix;
}

template <DType kType>
__device__ __forceinline__ void mma_sync(float (&c)[4], uint4 a, uint2 b) {
#define RAPT_MMA(type)                                       \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "  \
      "{%0, %1, %2, %3};"                                    \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])       \
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y))
  if constexpr (kType == DType::kFloat16) {
    RAPT_MMA("f16");
  } else {
    RAPT_MMA("bf16");
  }
#undef RAPT_MMA
}

// The same over 8 columns of A: the first halves of both operands.
template <DType kType>
__device__ __forceinline__ void mma_sync(float (&c)[4], uint2 a, uint32_t b) {
#define RAPT_MMA(type)                                                                                                 \
  asm("mma.sync.aligned.m16n8k8.row.col.f32." type "." type ".f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};" \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                                                                 \
      : "r"(a.x), "r"(a.y), "r"(b))
  if constexpr (kType == DType::kFloat16) {
    RAPT_MMA("f16");
  } else {
    RAPT_MMA("bf16");
  }
#undef RAPT_MMA
}

template <DType kType>
__device__ __forceinline__ uint32_t pack(float low, float high) {
  uint32_t pair;
  if constexpr (kType == DType::kFloat16) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

__device__ __forceinline__ uint2 pack(DType type, float4 x) {
  return type == DType::kFloat16 ? uint2{pack<DType::kFloat16>(x.x, x.y), pack<DType::kFloat16>(x.z, x.w)}
                                 : uint2{pack<DType::kBFloat16>(x.x, x.y), pack<DType::kBFloat16>(x.z, x.w)};
}

template <DType kType>
__device__ __forceinline__ float2 unpack(uint32_t pair) {
  if constexpr (kType == DType::kBFloat16) return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xFFFF0000)};
  return {__half2float(__ushort_as_half(pair)), __half2float(__ushort_as_half(pair >> 16))};
}

__device__ __forceinline__ uint2 e4m3_to_float16(uint32_t codes) {
  uint2 pairs;
#if __CUDA_ARCH__ >= 890
  asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2; cvt.rn.f16x2.e4m3x2 %0, low; cvt.rn.f16x2.e4m3x2 %1, high; }"
      : "=r"(pairs.x), "=r"(pairs.y)
      : "r"(codes));
#else
  const auto convert = [](uint32_t high_bytes) {
    const uint32_t magnitudes = high_bytes >> 1 & 0x3F803F80;
    const uint32_t nan_exponents = (magnitudes + 0x00800080) & 0x40004000;  // only the NaN code carries this far
    constexpr uint32_t kTimes256 = 0x5C005C00;
    uint32_t pair = (high_bytes & 0x80008000) | magnitudes | nan_exponents;
    asm("mul.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(kTimes256));
    return pair;
  };
  pairs = {convert(__byte_perm(codes, 0, 0x1404)), convert(__byte_perm(codes, 0, 0x3424))};
#endif
  return pairs;
}

// Four FP8 codes, exactly, as two float16 pairs: bytes (0, 1) and (2, 3), or if interleaved (0, 2) and (1, 3).
template <DType kType, bool kInterleaved = false>
__device__ __forceinline__ uint2 dequantise(uint32_t codes) {
  if constexpr (kType == DType::kE5M2) {
    return {__byte_perm(codes, 0, kInterleaved ? 0x2404 : 0x1404),
            __byte_perm(codes, 0, kInterleaved ? 0x3414 : 0x3424)};
  } else {
    return e4m3_to_float16(kInterleaved ? __byte_perm(codes, 0, 0x3120) : codes);
  }
}

// Eight FP8 codes, exactly, as float16 or bfloat16.
template <DType kType, DType kCache>
__device__ __forceinline__ uint4 dequantise_to(uint2 codes) {
  const uint2 low = dequantise<kCache>(codes.x), high = dequantise<kCache>(codes.y);
  const auto convert = [](uint32_t pair) {
    if constexpr (kType == DType::kFloat16) return pair;
    const float2 values = unpack<DType::kFloat16>(pair);
    return pack<kType>(values.x, values.y);
  };
  return {convert(low.x), convert(low.y), convert(high.x), convert(high.y)};
}

}  // namespace rapt::gpu::ptx
