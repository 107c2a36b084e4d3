// How a loader warp of the latent kernel brings its 16 listed keys of every step. Its lanes find those of two steps at
// a time. A record's codes land in the first of the two panels that their channels fill, and become bfloat16 there.
#pragma once

#include "cuda/common/key_lists.cuh"
#include "cuda/common/kv_tile.cuh"
#include "cuda/common/records.cuh"
#include "cuda/kernels/latent/shared.cuh"

namespace rapt::gpu::latent {

template <class C>
class ListedKeys {
 public:
  // For each step in turn. `first_place` is the warp's in step 0.
  __device__ __forceinline__ void move_to(const AttentionParams& params, const Lists<>& lists, int first_place,
                                          int step) {
    if (step % 2 != 0) {
      own_ = {shuffled(own_.main, lane() | kPageRun), shuffled(own_.tail, lane() | kPageRun)};
    } else if (!C::kIsPacked || step == 0) {
      find(params, lists, first_place, step);
    }
  }

  // The keys of this step and the next. Records have less time to land, so they are found earlier, and prefetched.
  __device__ __forceinline__ void find(const AttentionParams& params, const Lists<>& lists, int first_place, int step) {
    const ListedRows rows = lists.find(first_place + (step + lane() / kPageRun) * kKvBlockKeys + lane() % kPageRun);
    if constexpr (C::kIsPacked) {
      own_ = {rows.k, static_cast<int>(rows.k_tail - rows.k)};
      if (rows.k != nullptr && (step > 0 || lane() >= kPageRun)) prefetch(params.problem.sparse.record, rows);
    } else {
      own_ = {rows.k, rows.k_tail};
    }
  }

  // In the lower half, a bit for each of the warp's places that has a key.
  __device__ uint32_t listed() const { return __ballot_sync(kAllLanes, own_.main != nullptr); }

  // With the left half, the tail too. Places are those of the warp's first row.
  __device__ __forceinline__ void copy_half(const core::Problem& problem, int half, uint32_t to,
                                            uint32_t to_tail) const {
    const int tail_chunks = (problem.dims.head_dim - kMainChannels) / C::kPerChannel / 8;
    if constexpr (C::kIsPacked) {
      const core::Record& record = problem.sparse.record;
      copy<kHalfPanels / 2, 2>(to, own_.main + half * kHalfChannels, true);
      if (half == kRight && record.codes == kMainChannels) return;
      copy<1>(half == kLeft ? to_tail : to + (kHalfPanels - 1) * kPanelBytes, own_.main + record.wide_offset,
              half == kRight || tail_chunks > 0);
    } else {
      copy<C::kPanels>(to, own_.main + half * C::kPanels * kPanelRowBytes, true);
      if (half == kLeft) copy<1>(to_tail, own_.tail, lane() % 8 < tail_chunks);
    }
  }

  // Of each half, a lane unpacks 128 channels of one key. A word has their scales.
  __device__ __forceinline__ void load_scales(const core::Record& record) {
    const char* scales = shuffled(own_.main + own_.tail, lane() % kPageRun);
#pragma unroll
    for (int half = kLeft; half <= kRight; ++half) {
      const auto* word = reinterpret_cast<const int*>(scales + scale_word_offset(record, own_channel(half)));
      scales_[half] = ptx::ld_if(scales != nullptr, word, 0);
    }
  }

  // Once the warp's codes have landed. From the last to the first, so that none is overwritten before it is read.
  __device__ __forceinline__ void unpack_half(const core::Record& record, int half, uint32_t first_row) const {
    constexpr uint32_t kChunks = kPanelRowBytes / 16;
    const uint32_t row = lane() % kPageRun, word = half == kLeft ? scales_[kLeft] : scales_[kRight];
    const uint32_t own = first_row + lane() / kPageRun * 2 * kPanelBytes + row * kPanelRowBytes + row % 8 * 16;
    const auto place = [&](uint32_t chunk) { return (own ^ chunk % kChunks * 16) + chunk / kChunks * kPanelBytes; };
    uint4 codes[] = {ptx::ld_shared(place(kChunks - 2)), ptx::ld_shared(place(kChunks - 1))};
#pragma unroll 1
    for (int first = kChunks - 2; first >= 0; first -= 2) {
      const int channel = own_channel(half) + 16 * first;
      const float scale = scale_in_word(record, word, channel);
      const uint32_t to = place(2 * first), next = own ^ (first + kChunks - 2) % kChunks * 16;
#pragma unroll
      for (int k = 1; k >= 0; --k) {
        const uint4 low = unpack_codes({codes[k].x, codes[k].y}, scale),
                    high = unpack_codes({codes[k].z, codes[k].w}, scale);
        codes[k] = ptx::ld_shared(next ^ 16 * k);
        if (channel < record.codes) ptx::st_shared(to ^ 32 * k, low), ptx::st_shared(to ^ 32 * k ^ 16, high);
      }
    }
  }

 private:
  struct Row {
    const char* main = nullptr;                                    // null without a key
    std::conditional_t<C::kIsPacked, int, const char*> tail = {};  // or how far on a record's scales are
  };

  static __device__ int lane() { return ptx::thread_index() % kWarpSize; }

  template <class Value>
  static __device__ __forceinline__ Value shuffled(Value value, int from) {
    using Bits = std::conditional_t<sizeof value == 8, uint64_t, uint32_t>;
    return core::bits_as<Value>(__shfl_sync(kAllLanes, core::bits_as<Bits>(value), from));
  }

  static __device__ __forceinline__ void prefetch(const core::Record& record, const ListedRows& rows) {
    const int bytes = record.wide_offset > 0 ? record.wide_offset + 2 * core::kRecordWideChannels : record.codes;
    ptx::prefetch_bytes(rows.k, bytes), ptx::prefetch_l2(rows.k + bytes - 1), ptx::prefetch_l2(rows.k_tail);
  }

  // Zeros, unless the lane's chunks are wanted and the row has a key.
  template <int kPanels, int kPanelsApart = 1>
  __device__ __forceinline__ void copy(uint32_t to, const char* own_row, bool is_wanted) const {
    const uint32_t all_rows = listed(), rows = is_wanted ? all_rows >> lane() / 8 : 0, own_to = own_chunk(to, lane());
#pragma unroll
    for (int row = 0; row < kPageRun; row += 4) {
      const char* from = chunk_source<16>(own_row, row, lane());
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel)
        copy_chunk<16, kPanelsApart * kPanelBytes>(own_to, row, panel, from, (rows & 1U << row) != 0);
    }
  }

  static __device__ int own_channel(int half) { return half * kHalfChannels + lane() / kPageRun * 2 * kPanelChannels; }

  Row own_;
  uint32_t scales_[2] = {};
};

}  // namespace rapt::gpu::latent
