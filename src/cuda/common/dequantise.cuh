// In the swizzled tiles of the wgmma kernels, rows of FP8 codes and of bfloat16 queries become float16 where they are.
#pragma once

#include "cuda/common/accumulators.cuh"
#include "cuda/common/query_scaling.cuh"
#include "cuda/ptx/copy.cuh"

namespace rapt::gpu::tile {

// By kWarps warps, for a tile whose codes fill its first panels. A warp takes four rows at a time, chosen to avoid bank
// conflicts, and each from its end, so that it overwrites only what it has read.
template <DType kCodes, int kRows, int kPanels, int kWarps, int kLoadsAhead>
__device__ __forceinline__ void dequantise_tile(uint32_t tile, uint32_t thread) {
  constexpr int kPanelBytes = kRows * kPanelRowBytes, kCount = kRows / (4 * kWarps) * kPanels;
  const auto first_row = [](uint32_t turn) { return turn / 2 * 8 + turn % 2 * 2; };
  const uint32_t row = first_row(thread / kWarpSize) + thread / 8 % 2 * 4 + thread / 16 % 2, chunk = thread % 8;
  const uint32_t first = tile + row * kPanelRowBytes + row % 8 * 16;
  const auto moved = [&](uint32_t address, int n) {
    const int rows = first_row(n / kPanels * kWarps);
    return (address ^ rows % 8 * 16) + rows * kPanelRowBytes;
  };
  const auto panel_of = [](int n) { return kPanels - 1 - n % kPanels; };
  const auto load = [&](int n) {
    return ptx::ld_shared_8(moved(first ^ chunk * 8 ^ panel_of(n) % 2 * 64, n) + panel_of(n) / 2 * kPanelBytes);
  };
  uint2 codes[kLoadsAhead];
#pragma unroll
  for (int n = 0; n < kLoadsAhead; ++n) codes[n] = load(n);
#pragma unroll
  for (int n = 0; n < kCount; ++n) {
    const uint4 values = ptx::dequantise_to<DType::kFloat16, kCodes>(codes[n % kLoadsAhead]);
    if (n + kLoadsAhead < kCount) codes[n % kLoadsAhead] = load(n + kLoadsAhead);
    __syncwarp();
    ptx::st_shared(moved(first ^ chunk * 16, n) + panel_of(n) * kPanelBytes, values);
    if (kLoadsAhead == 2) ptx::keep_order();  // or ptxas would work further ahead, and spill
  }
}

// Calls work(type) with the cache's kind of FP8 as a constant, which means nothing if it has 16 bits.
template <class C, class Work>
__device__ __forceinline__ void with_cache_type(const core::Problem& problem, Work work) {
  if (!C::kHasFp8Cache || C::kHasFp8Queries || problem.dims.kv_dtype == DType::kE4M3) {
    work(std::integral_constant<DType, DType::kE4M3>{});
  } else {
    work(std::integral_constant<DType, DType::kE5M2>{});
  }
}

// For a warp's 16 rows of bfloat16 queries, where `own` is from fragment_address. Returns a thread's two rows' units.
template <int kPanels, int kPanelBytes>
__device__ __forceinline__ float2 convert_queries(uint32_t own) {
  uint4 fragments[4 * kPanels];
#pragma unroll
  for (int n = 0; n < 4 * kPanels; ++n) fragments[n] = ptx::ldmatrix(fragment_after(own, n, kPanelBytes));
  QueryScaling upper, lower;
#pragma unroll
  for (const uint4& x : fragments) upper.look_at(x.x, x.z), lower.look_at(x.y, x.w);
  upper.settle(), lower.settle();
#pragma unroll
  for (int n = 0; n < 4 * kPanels; ++n) {
    const uint4 x = fragments[n];
    const uint32_t pairs[] = {upper.converted(x.x), lower.converted(x.y), upper.converted(x.z), lower.converted(x.w)};
    ptx::stmatrix(fragment_after(own, n, kPanelBytes), pairs);
  }
  return {upper.unit(), lower.unit()};
}

}  // namespace rapt::gpu::tile
