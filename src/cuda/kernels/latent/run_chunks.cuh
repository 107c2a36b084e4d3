// A loader warp's copies of its 16 rows of a step, where TMA cannot bring them.
#pragma once

#include "cuda/common/kv_tile.cuh"
#include "cuda/kernels/latent/config.h"

namespace rapt::gpu::latent {

// Where the lane's chunk of every fourth row begins. One exchange then serves all panels.
class RunChunks {
 public:
  RunChunks() = default;

  // The lanes from `first_lane` on have found a row each.
  __device__ __forceinline__ RunChunks(const char* own_row, int first_lane) {
#pragma unroll
    for (int row = 0; row < kPageRun; row += 4) from_[row / 4] = chunk_source<16>(own_row, first_lane + row, lane());
  }

  // From `offset` bytes into the rows, to the place of the first. Rows without a bit in `wanted` become zeros.
  template <int kPanels>
  __device__ __forceinline__ void copy(uint32_t to, int offset, uint32_t wanted) const {
    // A signed shift keeps all ones a constant.
    const uint32_t own = static_cast<int>(wanted) >> lane() / 8, own_to = own_chunk(to, lane());
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
#pragma unroll
      for (int row = 0; row < kPageRun; row += 4)
        copy_chunk<16, kPanelBytes>(own_to, row, panel, from_[row / 4] + offset, (own & 1U << row) != 0);
    }
  }

 private:
  static __device__ uint32_t lane() { return ptx::thread_index() % kWarpSize; }

  const char* from_[kPageRun / 4];
};

}  // namespace rapt::gpu::latent
