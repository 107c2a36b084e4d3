// How a loader warp of the latent kernel brings its 16 listed keys of every step. Its lanes find those of two steps at
// a time. A record's codes land where their channels belong, and become bfloat16 there.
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
      return;
    }
    // Records have less time to land, so the warp finds those a turn early, and prefetches them into L2.
#pragma unroll 1
    for (int found = C::kIsPacked && step > 0 ? step + 2 : step; found <= step + 2 * C::kIsPacked; found += 2) {
      const ListedRows rows = lists.find(first_place + (found + lane() / kPageRun) * kKvBlockKeys + lane() % kPageRun);
      if constexpr (C::kIsPacked) {
        own_ = next_, next_ = {rows.k, static_cast<int>(rows.k_tail - rows.k)};
        if (rows.k != nullptr) prefetch(params.problem.sparse.record, rows);
      } else {
        own_ = {rows.k, rows.k_tail};
      }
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
      copy_codes(record, half, to);
      if (half == kRight && record.codes == kMainChannels) return;
      copy<1>(half == kLeft ? to_tail : to + (kHalfPanels - 1) * kPanelBytes, own_.main + record.wide_offset,
              half == kRight || tail_chunks > 0);
    } else {
      copy<C::kPanels>(to, own_.main + half * C::kPanels * kPanelRowBytes, true);
      if (half == kLeft) copy<1>(to_tail, own_.tail, lane() % 8 < tail_chunks);
    }
  }

  // For the half that was last copied. A word has the scales of 128 channels at least, and a lane takes one.
  __device__ __forceinline__ void load_scales(const core::Record& record, int half) {
    const char* scales = shuffled(own_.main + own_.tail, lane() % kPageRun);
    scales_ = ptx::ld_if(scales != nullptr,
                         reinterpret_cast<const int*>(scales + scale_word_offset(record, own_channel(half))), 0);
  }

  // Once the lane's codes have landed.
  __device__ __forceinline__ void unpack_half(const core::Record& record, int half, uint32_t first_row) const {
    constexpr int kAtOnce = 2;
    const int channel = own_channel(half), parity = own_parity();
    const uint32_t own = own_place(first_row);
#pragma unroll 1
    for (int first = 0; first < kTurns; first += kAtOnce) {
      float scales[kAtOnce];
#pragma unroll
      for (int k = 0; k < kAtOnce; ++k)
        scales[k] = scale_in_word(record, __shfl_sync(kAllLanes, scales_, 2 * (first + k) + parity, kPageRun), channel);
      if (channel >= record.codes) continue;
      const auto place = [&](int k) { return in_turn(own, first + k); };
      uint4 codes = ptx::ld_shared(place(0));
#pragma unroll
      for (int k = 0; k < kAtOnce; ++k) {
        const uint4 x = codes;
        if (k + 1 < kAtOnce) codes = ptx::ld_shared(place(k + 1));
        ptx::st_shared(place(k), unpack_codes({x.x, x.y}, scales[k]));
        ptx::st_shared(place(k) ^ 16, unpack_codes({x.z, x.w}, scales[k]));
      }
    }
  }

 private:
  static constexpr int kTurns = kPageRun / 2;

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
  template <int kPanels>
  __device__ __forceinline__ void copy(uint32_t to, const char* own_row, bool is_wanted) const {
    const uint32_t all_rows = listed(), rows = is_wanted ? all_rows >> lane() / 8 : 0, own_to = own_chunk(to, lane());
#pragma unroll
    for (int row = 0; row < kPageRun; row += 4) {
      const char* from = chunk_source<16>(own_row, row, lane());
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel)
        copy_chunk<16, kPanelBytes>(own_to, row, panel, from, (rows & 1U << row) != 0);
    }
  }

  // Of records, a lane has 16 channels of every second key, so that eight lanes meet different banks.
  static __device__ int own_parity() { return lane() / 4 % 2; }
  static __device__ int own_channel(int half) {
    return half * kHalfChannels + lane() / 8 * kPanelChannels + lane() % 4 * 16;
  }
  static __device__ uint32_t own_place(uint32_t first_row) {
    return first_row + lane() / 8 * kPanelBytes + own_parity() * kPanelRowBytes + (lane() % 4 * 32 ^ own_parity() * 16);
  }
  static __device__ uint32_t in_turn(uint32_t own, int turn) {
    return (own ^ turn % 4 * 32) + 2 * turn * kPanelRowBytes;
  }

  __device__ __forceinline__ void copy_codes(const core::Record& record, int half, uint32_t first_row) const {
    const int channel = own_channel(half), parity = own_parity();
    const uint32_t own = own_place(first_row), rows = listed() >> parity;
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      const char* from = shuffled(own_.main, 2 * turn + parity) + channel;
      if (channel < record.codes) ptx::cp_async_16(in_turn(own, turn), from, (rows & 1U << 2 * turn) != 0);
    }
  }

  Row own_;
  Row next_;
  uint32_t scales_ = 0;
};

}  // namespace rapt::gpu::latent
