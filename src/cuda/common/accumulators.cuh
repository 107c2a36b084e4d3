// A thread's share of a warpgroup's output: rows g and g + 8 of its warp's 16, and channels 2c and 2c + 1 of every 8.
#pragma once

#include "cuda/common/threads.cuh"
#include "cuda/common/tile.h"
#include "cuda/ptx/matrix.cuh"
#include "cuda/ptx/wgmma.cuh"

namespace rapt::gpu::tile {

// Just before its use. Otherwise the compiler keeps every descriptor in registers, and each product waits for its own.
__device__ __forceinline__ ptx::Operand made_uniform(ptx::Operand operand) {
  return {__shfl_sync(kAllLanes, operand.low, 0)};
}

__device__ __forceinline__ ptx::Operand operand(const void* tile, uint32_t offset, uint32_t panel_bytes = 16) {
  return made_uniform(ptx::Operand::at(ptx::shared_address(tile), panel_bytes) + offset);
}

// Where ldmatrix or stmatrix finds a lane's row of a tile's first 16 channels. The next ones of a panel are 32 bytes
// on, by XOR.
__device__ __forceinline__ uint32_t fragment_address(const char* tile, uint32_t row, uint32_t thread) {
  return ptx::shared_address(tile) + row * kPanelRowBytes + 16 * (thread / 16 % 2 ^ row % 8);
}

__device__ __forceinline__ uint32_t fragment_address(const char* tile, uint32_t thread) {
  return fragment_address(tile, thread / kWarpSize * 16 + thread % 16, thread);
}

// Each product of a row takes 32 of its bytes.
inline constexpr int kPanelProducts = kPanelRowBytes / 32;

__device__ constexpr uint32_t product_offset(int product, int panel_bytes) {
  return product / kPanelProducts * panel_bytes + product % kPanelProducts * 32;
}

// The same from a lane's fragment_address.
__device__ constexpr uint32_t fragment_after(uint32_t first, int product, int panel_bytes) {
  return (first ^ product % kPanelProducts * 32) + product / kPanelProducts * panel_bytes;
}

// As the first operands of a row's first products.
template <int kCount>
__device__ __forceinline__ void load_fragments(uint32_t (&to)[kCount], uint32_t first, int panel_bytes) {
#pragma unroll
  for (int j = 0; j < kCount / 4; ++j) {
    const uint4 x = ptx::ldmatrix(fragment_after(first, j, panel_bytes));
    to[4 * j] = x.x, to[4 * j + 1] = x.y, to[4 * j + 2] = x.z, to[4 * j + 3] = x.w;
  }
  ptx::pin(to);
}

template <int kCount>
__device__ __forceinline__ void rescale(float (&o)[kCount], const float (&factors)[2]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) o[i] *= factors[i / 2 % 2];
}

// A row's four lanes swap their pairs of channels until each has 8 in a row, for one 16-byte store.
__device__ __forceinline__ void transpose_in_quad(uint32_t (&pairs)[4]) {
#pragma unroll
  for (int bit = 1; bit <= 2; bit *= 2) {
    const bool is_upper = (ptx::thread_index() & bit) != 0;
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      if ((k & bit) != 0) continue;
      const uint32_t low = pairs[k], high = pairs[k + bit];
      const uint32_t received = __shfl_xor_sync(kAllLanes, is_upper ? low : high, bit);
      pairs[k] = is_upper ? received : low;
      pairs[k + bit] = is_upper ? high : received;
    }
  }
}

// A row's share of channels 8 * first to 8 * first + 31, as far as it has those.
template <DType kType, int kCount>
__device__ __forceinline__ void pack_pairs(uint32_t (&pairs)[4], const float (&o)[kCount], int r, int first,
                                           float factor) {
#pragma unroll
  for (int k = 0; k < 4; ++k) {
    const int i = 4 * (first + k) + 2 * r;
    pairs[k] = i < kCount ? ptx::pack<kType>(o[i] * factor, o[i + 1] * factor) : 0;
  }
}

// By a whole warp. A lane stores every fourth vector of 8 channels from `to` on, as far as `vectors` reaches.
template <DType kType, int kCount>
__device__ __forceinline__ void store_row(const float (&o)[kCount], int r, float factor, uint4* to, int vectors) {
#pragma unroll
  for (int first = 0; first < kCount / 4; first += 4) {
    uint32_t pairs[4];
    pack_pairs<kType>(pairs, o, r, first, factor);
    transpose_in_quad(pairs);
    if (first < vectors) __stwb(to + first, {pairs[0], pairs[1], pairs[2], pairs[3]});
  }
}

}  // namespace rapt::gpu::tile
