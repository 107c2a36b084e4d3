// How a loader warp of the latent kernel brings its 16 listed keys of every step. Its lanes find those of two steps at
// a time.
#pragma once

#include "cuda/common/key_lists.cuh"
#include "cuda/kernels/latent/run_chunks.cuh"
#include "cuda/kernels/latent/shared.cuh"
#include "cuda/kernels/latent/unpack.cuh"

namespace rapt::gpu::latent {

// A lone warp takes some ten clocks for an instruction here, and a slot stands empty until its copies are out. So the
// lanes exchange their rows before they wait for one.
template <class C>
class ListedKeys {
 public:
  // For each step in turn. `first_place` is the warp's in step 0.
  __device__ __forceinline__ void move_to(const Lists<>& lists, int first_place, int step) {
    // The warp finds two steps' rows at once. The entries of records come a step before that; others lack the
    // registers.
    const int place = first_place + ((step + 1 & ~1) + lane() / kPageRun) * kKvBlockKeys + lane() % kPageRun;
    if (C::kIsPacked && (step % 2 != 0 || step == 0)) entry_ = lists.fetch(place);
    if (step % 2 == 0) {
      const ListedRows rows =
          C::kIsPacked ? lists.rows(place, lists.pick(place, entry_, lists.lengths())) : lists.find(place);
      main_ = rows.k, tail_ = rows.k_tail;
    }
    first_lane_ = step % 2 * kPageRun;
    listed_ = __ballot_sync(kAllLanes, main_ != nullptr) >> first_lane_;
    mains_ = {main_, first_lane_};
    if (C::kIsPacked) scales_ = shuffled(tail_, first_lane_ + lane() % kPageRun);
  }

  // In the lower half, a bit for each of the warp's places that has a key.
  __device__ uint32_t listed() const { return listed_; }

  // With the left half, the tail too. Places are those of the warp's first row.
  template <Half kHalf>
  __device__ __forceinline__ void copy_half(const core::Problem& problem, uint32_t to, uint32_t to_tail) const {
    const int tail_chunks = (problem.dims.head_dim - kMainChannels) / C::kPerChannel / 8;
    if constexpr (C::kIsPacked) {
      const core::Record& record = problem.sparse.record;
      const bool is_all_codes = kHalf == kLeft || record.codes == kMainChannels;
      copy<1>(to, mains_, kHalf * kHalfChannels, true);
      if (is_all_codes | (lane() % 8 < 4))
        copy<1>(to + 2 * kPanelBytes, mains_, kHalf * kHalfChannels + kPanelRowBytes, true);
      const RecordShare share(to, kHalf, lane() % kPageRun, lane() / kPageRun);
      ptx::cp_async<4>(share.scales(record), scales_ + scale_word_offset(record, share.channel()),
                       (listed_ >> lane() % kPageRun & 1) != 0);
      if (kHalf == kLeft) copy<1>(to_tail, mains_, core::kRecordTailOffset, tail_chunks > 0);
      if (!is_all_codes) copy<1>(to + (kHalfPanels - 1) * kPanelBytes, mains_, kMainChannels - kPanelChannels, true);
    } else {
      copy<C::kPanels>(to, mains_, kHalf * C::kPanels * kPanelRowBytes, true);
      if (kHalf == kRight) return;
      const RunChunks tails(tail_, first_lane_);  // for which there were no registers
      copy<1>(to_tail, tails, 0, lane() % 8 < tail_chunks);
    }
  }

 private:
  static __device__ uint32_t lane() { return ptx::thread_index() % kWarpSize; }

  static __device__ __forceinline__ const char* shuffled(const char* row, int from) {
    return reinterpret_cast<const char*>(__shfl_sync(kAllLanes, reinterpret_cast<uint64_t>(row), from));
  }

  // Zeros, unless the lane's chunks are wanted and the row has a key.
  template <int kPanels>
  __device__ __forceinline__ void copy(uint32_t to, const RunChunks& from, int offset, bool is_wanted) const {
    from.copy<kPanels>(to, offset, is_wanted ? listed_ : 0);
  }

  const char* main_ = nullptr;  // null without a key
  const char* tail_ = nullptr;  // or a record's scales
  core::ListEntry entry_;
  // The rest is of the present step.
  int first_lane_;
  RunChunks mains_;
  const char* scales_;
  uint32_t listed_;
};

}  // namespace rapt::gpu::latent
