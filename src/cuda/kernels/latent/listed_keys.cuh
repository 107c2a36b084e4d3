// How a loader warp of the latent kernel brings its 16 listed keys of every step. Its lanes find those of two steps at
// a time.
#pragma once

#include "cuda/common/key_lists.cuh"
#include "cuda/common/kv_tile.cuh"
#include "cuda/kernels/latent/shared.cuh"
#include "cuda/kernels/latent/unpack.cuh"

namespace rapt::gpu::latent {

template <class C>
class ListedKeys {
 public:
  // For each step in turn. `first_place` is the warp's in step 0.
  __device__ __forceinline__ void move_to(const Lists<>& lists, int first_place, int step) {
    if (step % 2 != 0) {
      main_ = shuffled(main_, lane() | kPageRun), tail_ = shuffled(tail_, lane() | kPageRun);
      return;
    }
    const ListedRows rows = lists.find(first_place + (step + lane() / kPageRun) * kKvBlockKeys + lane() % kPageRun);
    main_ = rows.k, tail_ = rows.k_tail;
  }

  // In the lower half, a bit for each of the warp's places that has a key.
  __device__ uint32_t listed() const { return __ballot_sync(kAllLanes, main_ != nullptr); }

  // With the left half, the tail too. Places are those of the warp's first row.
  __device__ __forceinline__ void copy_half(const core::Problem& problem, int half, uint32_t to,
                                            uint32_t to_tail) const {
    const int tail_chunks = (problem.dims.head_dim - kMainChannels) / C::kPerChannel / 8;
    if constexpr (C::kIsPacked) {
      const core::Record& record = problem.sparse.record;
      const char* scales = shuffled(tail_, lane() % kPageRun);
      const int codes = record.codes - half * kHalfChannels - lane() % 8 * 16;
      copy<2, 2>(to, main_ + half * kHalfChannels, true, [&](int nth) { return nth == 0 || codes > kPanelRowBytes; });
      const RecordShare share(to, half, lane() % kPageRun, lane() / kPageRun);
      ptx::cp_async<4>(share.scales(record), scales + scale_word_offset(record, share.channel()), scales != nullptr);
      if (half == kRight && record.codes == kMainChannels) return;
      copy<1>(half == kLeft ? to_tail : to + (kHalfPanels - 1) * kPanelBytes, main_ + record.wide_offset,
              half == kRight || tail_chunks > 0);
    } else {
      copy<C::kPanels>(to, main_ + half * C::kPanels * kPanelRowBytes, true);
      if (half == kLeft) copy<1>(to_tail, tail_, lane() % 8 < tail_chunks);
    }
  }

 private:
  static __device__ int lane() { return ptx::thread_index() % kWarpSize; }

  static __device__ __forceinline__ const char* shuffled(const char* row, int from) {
    return reinterpret_cast<const char*>(__shfl_sync(kAllLanes, reinterpret_cast<uint64_t>(row), from));
  }

  // Zeros, unless the lane's chunks are wanted and the row has a key. A panel that fails `writes` is left alone.
  template <int kPanels, int kPanelsApart = 1, class... Writes>
  __device__ __forceinline__ void copy(uint32_t to, const char* own_row, bool is_wanted, Writes... writes) const {
    const uint32_t all_rows = listed(), rows = is_wanted ? all_rows >> lane() / 8 : 0, own_to = own_chunk(to, lane());
    const char* from[kPageRun / 4];
#pragma unroll
    for (int row = 0; row < kPageRun; row += 4) from[row / 4] = chunk_source<16>(own_row, row, lane());
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      if (!(writes(panel) && ...)) continue;
#pragma unroll
      for (int row = 0; row < kPageRun; row += 4)
        copy_chunk<16, kPanelsApart * kPanelBytes>(own_to, row, panel, from[row / 4], (rows & 1U << row) != 0);
    }
  }

  const char* main_ = nullptr;  // null without a key
  const char* tail_ = nullptr;  // or a record's scales
};

}  // namespace rapt::gpu::latent
