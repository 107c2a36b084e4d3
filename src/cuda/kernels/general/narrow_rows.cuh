// Rows of a few 16-bit channels that are not aligned for cp.async. They are small enough to wait in registers instead,
// so that a step's K and V still load under the step before.
#pragma once

#include "cuda/common/threads.cuh"
#include "cuda/kernels/general/config.h"

namespace rapt::gpu::general {

// Each half of a warp brings a row for each of its lanes, and a lane two channels of each. L1 takes a clock for each
// line that a load touches, so a load of more rows would be slower.
class NarrowRows {
 public:
  static constexpr int kRows = kWarpSize / 2;

  // `dim` is at least 2. Lanes past its end load the last two channels, and drop them.
  __device__ explicit NarrowRows(int dim) {
    const int channel = 2 * (lane_index() % kRows);
    own_byte_ = 2 * min(channel, dim - 2);
    selector_ = channel + 1 < dim ? 0x5410 : (channel < dim ? 0x3254 : 0x3232);
  }

  __device__ __forceinline__ void request(const char* own_row) {
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      const auto* from = reinterpret_cast<const uint16_t*>(
          __shfl_sync(kAllLanes, reinterpret_cast<uint64_t>(own_row), row, kRows) + own_byte_);
      channels_[row][0] = __ldca(from), channels_[row][1] = __ldca(from + 1);
    }
  }

  // Padded with zeros to kNarrowChannels.
  __device__ __forceinline__ void store(char* first_row, int row_bytes) const {
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      reinterpret_cast<uint32_t*>(first_row + row * row_bytes)[lane_index() % kRows] =
          __byte_perm(channels_[row][0], channels_[row][1], selector_);
    }
  }

 private:
  uint32_t channels_[kRows][2] = {};  // if a path left them unset, ptxas would keep them alive throughout
  uint32_t own_byte_;
  uint32_t selector_;
};

}  // namespace rapt::gpu::general
