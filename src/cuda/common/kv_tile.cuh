// Keys that TMA cannot bring, into the swizzled panels of a wgmma kernel: by one warp, four rows to an instruction. A
// lane has chunk lane % 8 of row lane / 8, in every panel. An FP8 chunk lands in the first half of its place.
#pragma once

#include "cuda/common/paged_kv.cuh"
#include "cuda/common/threads.cuh"
#include "cuda/common/tile.h"
#include "cuda/ptx/matrix.cuh"

namespace rapt::gpu::tile {

// `first_row` is the address of a row whose number is a multiple of 8.
__device__ __forceinline__ uint32_t own_chunk(uint32_t first_row, int lane) {
  return first_row + lane / 8 * kPanelRowBytes + 16 * (lane % 8 ^ lane / 8);
}

// From the rows that the lanes have found, one each, to this lane's first chunk of the four from `row` on.
template <int kChunkBytes>
__device__ __forceinline__ const char* chunk_source(const char* own_row, int row, int lane) {
  const uint64_t address = __shfl_sync(kAllLanes, reinterpret_cast<uint64_t>(own_row), row + lane / 8);
  return reinterpret_cast<const char*>(address) + lane % 8 * kChunkBytes;
}

// `to` is from own_chunk, and `row` counts from there. A chunk that is not valid becomes zeros.
template <int kChunkBytes, int kPanelBytes, class... Policy>
__device__ __forceinline__ void copy_chunk(uint32_t to, int row, int panel, const char* from, bool is_valid,
                                           Policy... policy) {
  ptx::cp_async<kChunkBytes>((to ^ (row & 4) << 4) + row * kPanelRowBytes + panel * kPanelBytes,
                             from + panel * 8 * kChunkBytes, is_valid, policy...);
}

// In place, 16 rows of a panel at a time, once the FP8 chunks have landed. They are `stride` bytes apart.
template <DType kType>
__device__ __forceinline__ void dequantise_rows(DType cache, char* first_row, int runs, int stride, int lane) {
  constexpr int kChunks = 16 * kPanelRowBytes / 16 / kWarpSize;
  auto* chunks = reinterpret_cast<uint4*>(first_row) + lane;
#pragma unroll 1
  for (; runs > 0; --runs, chunks += stride / 16) {
    uint2 codes[kChunks];
#pragma unroll
    for (int k = 0; k < kChunks; ++k) codes[k] = *reinterpret_cast<const uint2*>(chunks + k * kWarpSize);
    if (cache == DType::kE4M3) {
#pragma unroll
      for (int k = 0; k < kChunks; ++k) chunks[k * kWarpSize] = ptx::dequantise_to<kType, DType::kE4M3>(codes[k]);
    } else {
#pragma unroll
      for (int k = 0; k < kChunks; ++k) chunks[k * kWarpSize] = ptx::dequantise_to<kType, DType::kE5M2>(codes[k]);
    }
  }
}

}  // namespace rapt::gpu::tile
