// The prefill kernel's tiles and parameters, for the host and the device.
#pragma once

#include <cuda.h>

#include "cuda/common/tile.h"

namespace rapt::gpu::prefill {

using namespace tile;

inline constexpr int kPageRun = 16;  // the keys of one TMA copy from a page
inline constexpr int kControlBytes = 3072;
// Up to here the output leaves by TMA copies, from a second stage of Q.
inline constexpr int kLargestStagedDim = 128;

struct Layout {
  DType queries;  // all as in the instantiation's key
  int dim;
  int v_dim;
  DType cache;

  RAPT_HOST_DEVICE constexpr bool has_fp8_scores() const { return queries == DType::kE4M3; }

  // At dim 64 the softmax takes as long as both products, and a third warpgroup fills the gaps. At 72,
  // whose rows TMA copies slowly, it means fewer copies.
  RAPT_HOST_DEVICE constexpr int groups() const { return dim <= 80 ? 3 : 2; }
  // A warpgroup of them, if the block has room.
  RAPT_HOST_DEVICE constexpr bool has_dequantisers() const { return cache == DType::kE4M3 && groups() == 2; }
  // The most that registers and shared memory hold.
  RAPT_HOST_DEVICE constexpr int kv_block_keys() const { return dim == 256 ? 80 : (groups() == 3 ? 96 : 128); }
  // FP8 scores leave less time for values to be copied and dequantised, and room for a third stage.
  RAPT_HOST_DEVICE constexpr int stages() const { return dim == 64 ? 4 : (has_fp8_scores() ? 3 : 2); }
  RAPT_HOST_DEVICE constexpr int q_stages() const { return dim <= kLargestStagedDim ? 2 : 1; }

  RAPT_HOST_DEVICE constexpr int rows() const { return groups() * kGroupRows; }
  RAPT_HOST_DEVICE constexpr int threads() const { return (1 + groups() + has_dequantisers()) * kGroupThreads; }
  // Of Q and K, in whole panels.
  RAPT_HOST_DEVICE constexpr int row_bytes() const {
    return core::round_up(has_fp8_scores() ? dim : 2 * dim, kPanelRowBytes);
  }
  RAPT_HOST_DEVICE constexpr int v_row_bytes() const { return core::round_up(2 * v_dim, kPanelRowBytes); }
  // A second stage takes the output too.
  RAPT_HOST_DEVICE constexpr int q_bytes() const { return rows() * (q_stages() > 1 ? v_row_bytes() : row_bytes()); }
  RAPT_HOST_DEVICE constexpr int total_bytes() const {
    return q_stages() * q_bytes() + stages() * kv_block_keys() * (row_bytes() + v_row_bytes()) + kControlBytes;
  }

  // A partial result is each thread's accumulators and then its two states, a float4 at a time.
  RAPT_HOST_DEVICE constexpr int partial_vectors() const { return v_dim / 8 + 1; }
  constexpr int partial_floats() const { return 4 * partial_vectors() * groups() * kGroupThreads; }
};

// A map's box is one panel. Paged K and V have the axes (channel, slot, head, page), and a box of kPageRun keys.
// The others are clipped, as common/tile.h describes.
struct TensorMaps {
  CUtensorMap q;
  CUtensorMap out;
  CUtensorMap keys[2][2];    // by source and side
  bool has_keys[2];          // if not, threads copy that source's rows
  bool streams_cached_rows;  // and if those can be numbered and copied as they are, without waiting for the copies
};

}  // namespace rapt::gpu::prefill
