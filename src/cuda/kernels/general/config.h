// The general kernel's tile for head dims up to `dim`, for the host and the device.
#pragma once

#include "cuda/common/params.h"

namespace rapt::gpu::general {

inline constexpr int kWarpRows = 16;
inline constexpr int kNarrowChannels = 32;  // see narrow_rows.cuh
inline constexpr int kControlBytes = 4992;

RAPT_HOST_DEVICE int partial_channels(const core::Dims& dims) { return core::round_up(dims.v_dim, 4); }

struct Layout {
  int dim;

  // Above 256 channels, four warps share each block of rows, and take a quarter of the channels in both products.
  RAPT_HOST_DEVICE constexpr int column_warps() const { return dim > 256 ? 4 : 1; }
  RAPT_HOST_DEVICE constexpr int rows() const { return (dim > 256 ? 2 : 4) * kWarpRows; }
  RAPT_HOST_DEVICE constexpr int threads() const { return rows() / kWarpRows * column_warps() * kWarpSize; }
  // Every tile fits the 99 KB of the smallest GPUs that can run it.
  RAPT_HOST_DEVICE constexpr int kv_block_keys() const { return dim <= 128 ? 64 : (dim <= 256 ? 32 : 16); }
  RAPT_HOST_DEVICE constexpr int blocks_per_sm() const { return dim <= 128 ? 3 : 2; }

  // The padding keeps ldmatrix free of bank conflicts.
  RAPT_HOST_DEVICE constexpr int row_bytes() const { return 2 * dim + 16; }
  RAPT_HOST_DEVICE constexpr int tiles_bytes() const { return (rows() + 2 * kv_block_keys()) * row_bytes(); }
  RAPT_HOST_DEVICE constexpr int shared_scores() const {
    return column_warps() > 1 ? threads() * kv_block_keys() / 2 : 4;
  }
  RAPT_HOST_DEVICE constexpr int total_bytes() const { return kControlBytes + 4 * shared_scores() + tiles_bytes(); }
};

}  // namespace rapt::gpu::general
