// Products over FP8 keys in float16. Only wgmma's first operand can come from registers, so the operands are swapped:
// the keys' codes are dequantised on their way there, and shared memory never holds them in 16 bits.
#pragma once

#include "cuda/common/accumulators.cuh"
#include "cuda/common/dequantise.cuh"
#include "cuda/kernels/latent/config.h"
#include "cuda/ptx/copy.cuh"

namespace rapt::gpu::latent {

// Calls issue(n, fragment) for each fragment of 16 x 16 codes, in batches that the caller must then wait for.
// place_of(n / 2) is the lane's ldmatrix address for two fragments side by side. Lane (g, c) has the codes of these
// channels:
//   for scores    4c and 4c + 1 in the place of columns 2c and 2c + 1, and the next two in that of 2c + 8 and 2c + 9
//   for values    2g as row g, and 2g + 1 as row g + 8
template <DType kCodes, Side kSide, int kFragments, int kBatch, int kBatchesInFlight, class PlaceOf, class Issue>
__device__ __forceinline__ void multiply_codes(PlaceOf place_of, Issue issue) {
  constexpr int kLoads = core::ceil_div(kBatch, 2);
  uint4 codes[kLoads];
  const auto load = [&](int first) {
#pragma unroll
    for (int k = 0; k < kLoads; ++k)
      codes[k] = kSide == kKeys ? ptx::ldmatrix(place_of(first / 2 + k)) : ptx::ldmatrix_trans(place_of(first / 2 + k));
  };
  load(0);
#pragma unroll
  for (int first = 0; first < kFragments; first += kBatch) {
    if (first >= kBatchesInFlight * kBatch) ptx::wgmma_wait<kBatchesInFlight - 1>();
    uint32_t fragments[4 * kBatch];
#pragma unroll
    for (int k = 0; k < kBatch; ++k) {
      const uint4 both = codes[k / 2];
      const uint2 upper = ptx::dequantise<kCodes, kSide == kValues>((first + k) % 2 == 0 ? both.x : both.z);
      const uint2 lower = ptx::dequantise<kCodes, kSide == kValues>((first + k) % 2 == 0 ? both.y : both.w);
      uint32_t* a = fragments + 4 * k;
      a[0] = upper.x, a[kSide == kKeys ? 2 : 1] = upper.y, a[kSide == kKeys ? 1 : 2] = lower.x, a[3] = lower.y;
    }
    ptx::pin(fragments);
    if (first + kBatch < kFragments && (first + kBatch) % 2 == 0) load(first + kBatch);
    ptx::wgmma_fence();
#pragma unroll
    for (int k = 0; k < kBatch; ++k) issue(first + k, fragments + 4 * k);
    ptx::wgmma_commit();
  }
}

// With the operands swapped, a job's rows are the products' columns, and few need not pay for 64. Calls work(type of
// the cache, columns). The bits do not depend on that number.
template <class C, class Work>
__device__ __forceinline__ void with_product_form(const core::Problem& problem, int rows, Work work) {
  constexpr int kFewRows = 16;
  if constexpr (C::kSwapsScores) {
    if (rows <= kFewRows && problem.dims.kv_dtype == DType::kE4M3)
      return work(std::integral_constant<DType, DType::kE4M3>{}, std::integral_constant<int, kFewRows>{});
  }
  with_cache_type<C>(problem, [&](auto type) { work(type, std::integral_constant<int, kRows>{}); });
}

template <int kColumns>
__device__ __forceinline__ auto& first_columns(float (&sums)[kRows / 2]) {
  return reinterpret_cast<float(&)[kColumns / 2]>(sums);
}

// Swapped scores have a warp's 16 keys in their rows, and the softmax wants a warp's 16 queries there. A thread's four
// scores of keys k and k + 8 and queries q and q + 8 all go to one other thread. The XOR avoids bank conflicts.
class ScoreExchange {
 public:
  __device__ __forceinline__ void write(const float (&s)[32], uint32_t thread) {
    const uint32_t g = thread % kWarpSize / 4, c = thread % 4;
    const uint32_t own = ptx::shared_address(vectors_[0][thread / kWarpSize][g % 2] + 8 * c + (g / 2 ^ c ^ g % 2 * 4));
#pragma unroll
    for (int n = 0; n < 8; ++n) {
      const auto bits = [&](int i) { return __float_as_uint(s[n / 2 * 8 + 2 * i + n % 2]); };
      ptx::st_shared((own ^ n % 2 * 64) + n / 2 * sizeof vectors_[0], uint4{bits(0), bits(2), bits(1), bits(3)});
    }
  }

  __device__ __forceinline__ void read(float (&s)[32], uint32_t thread) const {
    const uint32_t lane = thread % kWarpSize;
    const uint32_t own = ptx::shared_address(vectors_[thread / kWarpSize][0][0] + (lane ^ lane / 8));
#pragma unroll
    for (int n = 0; n < 8; ++n) {
      const uint4 x = ptx::ld_shared((own ^ n % 2 * 64) + n * sizeof vectors_[0][0][0]);
      float* to = s + n / 2 * 8 + n % 2;
      to[0] = __uint_as_float(x.x), to[2] = __uint_as_float(x.y);
      to[4] = __uint_as_float(x.z), to[6] = __uint_as_float(x.w);
    }
  }

 private:
  uint4 vectors_[kGroupWarps][kGroupWarps][2][kWarpSize];  // by reader, writer and the keys' parity
};

}  // namespace rapt::gpu::latent
