// What the decode program is compiled for.
#pragma once

#include "cuda/kernels/decode/config.h"

namespace rapt::gpu::decode {

// The plain form has no code for fresh keys, masks, rare score rules, odd outputs or tracing.
template <DType kCacheType, int kHeadDim, bool kIsPlainForm>
struct Config {
  static constexpr bool kIsPlain = kIsPlainForm;
  static constexpr DType kCache = kCacheType;
  static constexpr int kDim = kHeadDim;
  static constexpr bool kIsFp8 = core::is_fp8(kCache);
  // FP8 dequantises to float16 in one instruction per pair and to bfloat16 in four, so there Q is converted instead.
  static constexpr DType kMath = kIsFp8 ? DType::kFloat16 : kCache;
  static constexpr int kRowBytes = kDim * core::size_of(kCache);
  static constexpr int kKvBlockKeys = Layout{kDim, kRowBytes}.kv_block_keys();

  static __device__ constexpr Layout layout() { return {kDim, kRowBytes}; }
};

}  // namespace rapt::gpu::decode
