// Eight channels from 16 bits to FP8, with the codes that core::store_number gives their quotients by a scale.
#pragma once

#include <cuda_fp8.h>

#include "cuda/ptx/matrix.cuh"

namespace rapt::gpu {

__device__ __forceinline__ uint2 quantise(uint4 run, DType from, DType to, float scale) {
  // Rounded to float32, a product with this is the quotient exactly, and takes no branch.
  const double factor = 1.0 / scale;
  const auto codes_of = [&](uint32_t pair) -> uint32_t {
    const float2 x = from == DType::kFloat16 ? ptx::unpack<DType::kFloat16>(pair) : ptx::unpack<DType::kBFloat16>(pair);
    return __nv_cvt_float2_to_fp8x2({static_cast<float>(x.x * factor), static_cast<float>(x.y * factor)},
                                    __NV_SATFINITE, to == DType::kE4M3 ? __NV_E4M3 : __NV_E5M2);
  };
  return {codes_of(run.x) | codes_of(run.y) << 16, codes_of(run.z) | codes_of(run.w) << 16};
}

}  // namespace rapt::gpu
