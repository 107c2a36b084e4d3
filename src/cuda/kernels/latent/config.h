// The latent kernel's tiles and parameters, for the host and the device.
#pragma once

#include <cuda.h>

#include "cuda/common/tile.h"

namespace rapt::gpu::latent {

using namespace tile;

// A row of Q or K is two halves, which in K may also be V, and a tail. Channels that a row lacks are zeros.
inline constexpr int kHalfPanels = 4;
inline constexpr int kHalfChannels = kHalfPanels * kPanelChannels;
inline constexpr int kMainChannels = 2 * kHalfChannels;
inline constexpr int kTailChannels = kPanelChannels;

inline constexpr int kRows = kGroupRows;
inline constexpr int kKvBlockKeys = 64;
inline constexpr int kPageRun = 16;  // the keys of one loader warp, and of one TMA copy
inline constexpr int kPanelBytes = kKvBlockKeys * kPanelRowBytes;

inline constexpr int kMathThreads = 3 * kGroupThreads;
inline constexpr int kThreads = kGroupThreads + kMathThreads;
inline constexpr int kSharedBytes = 227 << 10;

// A split's partial result is its rows' vectors of 8 channels in float16, and then a record for each stretch of
// `stretch_vectors`: the row's state, and the unit in which that stretch counts. A row's vectors are as threads hold
// them: see RowLanes in split_kv.cuh.
inline constexpr int kRowVectors = kMainChannels / 8;
struct SlotShape {
  int rows;
  int stretch_vectors;

  RAPT_HOST_DEVICE constexpr int floats() const { return 4 * rows * (kRowVectors + kRowVectors / stretch_vectors); }
};
// A stretch is what one warp has of a row.
RAPT_HOST_DEVICE constexpr SlotShape slot_shape(bool has_fp8_cache) {
  return {kRows, kRowVectors / (has_fp8_cache ? 2 * kGroupWarps : 2)};
}

// A map's box is one panel. Q's are clipped. K's and V's have the axes (channel, slot, head, page), and a box of
// kPageRun keys.
struct TensorMaps {
  CUtensorMap q;
  CUtensorMap q_tail;
  CUtensorMap main;
  CUtensorMap tail;
  CUtensorMap values;        // if V is apart
  bool has_keys;             // if not, threads copy the cached rows
  bool streams_cached_rows;  // and those are paged, fill both halves, and are copied as they are
};

}  // namespace rapt::gpu::latent
