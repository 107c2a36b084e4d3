// 16-bit queries for the swapped scores of codes.cuh: as float16, with their channels in the order of the codes.
#pragma once

#include "cuda/common/query_scaling.cuh"
#include "cuda/kernels/latent/config.h"
#include "cuda/ptx/copy.cuh"

namespace rapt::gpu::latent {

// In place, by a warpgroup. Eight lanes share a row, so that a tile of few rows still keeps every warp busy.
template <int kPanels>
__device__ __forceinline__ void convert_queries(const char* tile, int rows, bool is_bfloat16, float* units,
                                                uint32_t thread) {
  constexpr int kRowLanes = 8;
  const uint32_t chunk = thread % kRowLanes;
#pragma unroll 1
  for (uint32_t row = thread / kRowLanes; row - thread / kRowLanes < rows; row += kGroupThreads / kRowLanes) {
    const uint32_t first = ptx::shared_address(tile) + row * kPanelRowBytes + row % 8 * 16;
    uint4 pairs[kPanels];
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel)
      pairs[panel] = ptx::ld_shared((first ^ chunk * 16) + panel * kPanelBytes);
    float unit = 1;
    if (is_bfloat16) {
      QueryScaling scaling;
#pragma unroll
      for (const uint4& x : pairs) scaling.look_at(x.x, x.y), scaling.look_at(x.z, x.w);
      scaling.settle<kRowLanes>();
#pragma unroll
      for (uint4& x : pairs)
        x = {scaling.converted(x.x), scaling.converted(x.y), scaling.converted(x.z), scaling.converted(x.w)};
      unit = scaling.unit();
    }
    if (chunk == 0) units[row] = unit;
    __syncwarp();
    // Of 16 channels, the even pairs come first.
    const uint32_t to = (first ^ chunk / 2 * 32) + chunk % 2 * 8;
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      ptx::st_shared(to + panel * kPanelBytes, uint2{pairs[panel].x, pairs[panel].z});
      ptx::st_shared((to ^ 16) + panel * kPanelBytes, uint2{pairs[panel].y, pairs[panel].w});
    }
  }
}

}  // namespace rapt::gpu::latent
