// How records become the bfloat16 tiles of the latent kernel, in place. The output warpgroups do that, each for its
// half: they have time between their products, and a loader warp alone would take two steps for one.
#pragma once

#include "cuda/common/records.cuh"
#include "cuda/kernels/latent/config.h"

namespace rapt::gpu::latent {

// A thread's share of a half: 128 channels of one key, which fill a row of two panels. Their codes land in the first,
// and the word with their scales in the place of their last chunk.
class RecordShare {
 public:
  static constexpr int kChannels = 2 * kPanelChannels;

  __device__ RecordShare(uint32_t tile, int half, uint32_t key, uint32_t nth)
      : row_(tile + nth * 2 * kPanelBytes + key * kPanelRowBytes + key % 8 * 16),
        channel_(half * kHalfChannels + nth * kChannels) {}

  __device__ int channel() const { return channel_; }
  __device__ uint32_t scales(const core::Record& record) const { return place(2 * code_chunks(record) - 1); }

  // From the last chunk to the first, so that none is overwritten before it is read.
  __device__ __forceinline__ void unpack(const core::Record& record) const {
    const uint32_t word = ptx::ld_shared_4(scales(record));
    int first = code_chunks(record) - 2;
    uint4 codes[2] = {{}, ptx::ld_shared(row_ ^ (first + 1) * 16)};
#pragma unroll 1
    do {
      const float scale = scale_in_word(record, word, channel_ + 16 * first);
      const uint32_t to = place(2 * first);
#pragma unroll
      for (int k = 1; k >= 0; --k) {
        codes[1 - k] = ptx::ld_shared(row_ ^ (first + k - 1) % kRowChunks * 16);
        ptx::keep_order();  // or ptxas would load only when it must wait
        ptx::st_shared(to ^ 32 * k, unpack_codes({codes[k].x, codes[k].y}, scale));
        ptx::st_shared(to ^ 32 * k ^ 16, unpack_codes({codes[k].z, codes[k].w}, scale));
      }
    } while ((first -= 2) >= 0);
  }

 private:
  static constexpr uint32_t kRowChunks = kPanelRowBytes / 16;

  __device__ int code_chunks(const core::Record& record) const { return min(record.codes - channel_, kChannels) >> 4; }
  __device__ uint32_t place(uint32_t chunk) const {
    return (row_ ^ chunk % kRowChunks * 16) + chunk / kRowChunks * kPanelBytes;
  }

  uint32_t row_;
  int channel_;
};

}  // namespace rapt::gpu::latent
