// The decode program's shared memory, for the host and the device: control block, merge buffer, queries, ring.
#pragma once

#include "cuda/params.h"

namespace rapt::gpu::decode {

inline constexpr int kWarpRows = 8;  // packed query rows per math warp: the N of mma.sync
inline constexpr int kMaxMathWarps = 8;
inline constexpr int kMaxStages = 24;
inline constexpr int kMaxThreads = 384;
inline constexpr int kControlBytes = 1152;

// A stage holds the K rows of one step, then its V rows. Each row's 16-byte chunks are swizzled.
struct Layout {
  int dim;
  int row_bytes;

  // 8 KB stages where the rows allow: small enough to keep every math warp fed, large enough to pay for a barrier.
  RAPT_SHARED constexpr int step_keys() const { return row_bytes <= 128 ? 32 : 16; }
  RAPT_SHARED constexpr int values_offset() const { return step_keys() * row_bytes; }
  RAPT_SHARED constexpr int stage_bytes() const { return 2 * values_offset(); }

  // Each math warp leaves its rows' states, and after all those its accumulators.
  RAPT_SHARED constexpr int accumulators_offset(int math_warps) const {
    return kControlBytes + math_warps * kWarpRows * 8;
  }
  RAPT_SHARED constexpr int queries_offset(int math_warps) const {
    return accumulators_offset(math_warps) + math_warps * kWarpRows * dim * 4;
  }
  // The padding keeps the loads of Q's fragments free of bank conflicts.
  RAPT_SHARED constexpr int query_row_bytes() const { return 2 * dim + (row_bytes == dim ? 32 : 16); }
  RAPT_SHARED constexpr int ring_offset(int math_warps) const {
    return queries_offset(math_warps) + math_warps * kWarpRows * query_row_bytes();
  }
  constexpr int total_bytes(int math_warps, int stages) const {
    return ring_offset(math_warps) + stages * stage_bytes();
  }

  // Any eight consecutive rows put a given chunk in eight different groups of banks.
  RAPT_SHARED constexpr uint32_t chunk_offset(int row, int chunk) const {
    return row * row_bytes + 16 * (chunk ^ (row_bytes >= 128 ? row % 8 : row / 2 % 4));
  }

  // From the address of (row, chunk) to that of (row + rows, chunk + chunks), with one XOR at most. The two rows, and
  // the two chunks, must have no bit in common, and the stage must start at a multiple of 128.
  RAPT_SHARED constexpr uint32_t moved(uint32_t address, int rows, int chunks) const {
    const uint32_t offset = chunk_offset(rows, chunks);
    return (address ^ (offset & 0x70)) + (offset & ~0x7FU);
  }
};

}  // namespace rapt::gpu::decode
