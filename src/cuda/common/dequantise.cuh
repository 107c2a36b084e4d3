// In the swizzled tiles of the wgmma kernels, rows of FP8 codes and of bfloat16 queries become float16 where they are.
#pragma once

#include "cuda/common/accumulators.cuh"
#include "cuda/common/query_scaling.cuh"
#include "cuda/ptx/copy.cuh"

namespace rapt::gpu::tile {

// By one lane, for a row whose codes fill its first panels. From its end, so that it overwrites only what it has read.
template <DType kCodes, int kChannels, int kPanelBytes, int kChunksAhead>
__device__ __forceinline__ void dequantise_row(uint32_t first_panel, uint32_t row) {
  const uint32_t first = first_panel + row * kPanelRowBytes + row % 8 * 16;
  const auto place_of = [&](int chunk) { return (first ^ chunk % 8 * 16) + chunk / 8 * kPanelBytes; };
  constexpr int kLast = kChannels / 16 - 1;
  uint4 codes[kChunksAhead];
#pragma unroll
  for (int k = 0; k < kChunksAhead; ++k) codes[k] = ptx::ld_shared(place_of(kLast - k));
#pragma unroll
  for (int chunk = kLast; chunk >= 0; --chunk) {
    uint4& own = codes[(kLast - chunk) % kChunksAhead];
    ptx::st_shared(place_of(2 * chunk), ptx::dequantise_to<DType::kFloat16, kCodes>({own.x, own.y}));
    ptx::st_shared(place_of(2 * chunk + 1), ptx::dequantise_to<DType::kFloat16, kCodes>({own.z, own.w}));
    if (chunk >= kChunksAhead) own = ptx::ld_shared(place_of(chunk - kChunksAhead));
  }
}

// Calls work(type) with the cache's kind of FP8 as a constant.
template <class C, class Work>
__device__ __forceinline__ void with_cache_type(const core::Problem& problem, Work work) {
  if (C::kHasFp8Queries || problem.dims.kv_dtype == DType::kE4M3) {
    work(std::integral_constant<DType, DType::kE4M3>{});
  } else {
    work(std::integral_constant<DType, DType::kE5M2>{});
  }
}

// For a warp's 16 rows of bfloat16 queries. It reads them twice, since they would not fit the registers. `own` is from
// fragment_address.
template <int kPanelBytes>
class QueryConverter {
 public:
  __device__ __forceinline__ void look_at(uint32_t own, int panels) {
    for_each_fragment(own, panels, [&](uint4 x, uint32_t) { upper_.look_at(x.x, x.z), lower_.look_at(x.y, x.w); });
  }

  __device__ __forceinline__ void settle() { upper_.settle(), lower_.settle(); }

  __device__ __forceinline__ void convert(uint32_t own, int panels) const {
    for_each_fragment(own, panels, [&](uint4 x, uint32_t address) {
      const uint32_t pairs[] = {upper_.converted(x.x), lower_.converted(x.y), upper_.converted(x.z),
                                lower_.converted(x.w)};
      ptx::stmatrix(address, pairs);
    });
  }

  __device__ float2 units() const { return {upper_.unit(), lower_.unit()}; }

 private:
  template <class Visit>
  static __device__ __forceinline__ void for_each_fragment(uint32_t own, int panels, Visit visit) {
#pragma unroll 1
    for (; panels > 0; --panels, own += kPanelBytes) {
      uint4 pairs[4];
#pragma unroll
      for (int j = 0; j < 4; ++j) pairs[j] = ptx::ldmatrix(own ^ j * 32);
#pragma unroll
      for (int j = 0; j < 4; ++j) visit(pairs[j], own ^ j * 32);
    }
  }

  QueryScaling upper_;
  QueryScaling lower_;
};

}  // namespace rapt::gpu::tile
