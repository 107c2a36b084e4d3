// How the striped kernel's math warps bring Q, K and V. Each thread finds one key of a batch, for all warps; each warp
// copies its own channels of every row.
#pragma once

#include "cuda/common/key_lists.cuh"
#include "cuda/common/records.cuh"
#include "cuda/kernels/striped/shared.cuh"

namespace rapt::gpu::striped {

template <class C, bool kIsSimple>
class Loader {
 public:
  __device__ Loader(const AttentionParams& params, Shared& shared, uint32_t thread)
      : params_(params),
        problem_(params.problem),
        shared_(shared),
        item_(shared.jobs.first().item),
        lane_(thread % kWarpSize),
        warp_(thread / kWarpSize) {}

  // Requests the first keys, and Q: over FP8 by load_queries().
  template <class LoadQueries>
  __device__ __forceinline__ void start(LoadQueries load_queries) const {
    const auto page_id = fetch_page_id(0);
    C::kIsFp8 ? load_queries() : find_queries();
    find_keys(0, page_id);
    sync_math();
    copy_keys(0);
    if (!C::kIsFp8) copy_queries();
    ptx::cp_async_commit_group();
    if (C::kHasOwnValues) {
      copy_values(0);
    } else if (item_.keys.size() > kKvBlockKeys) {
      copy_keys(1);
    }
  }

  // Or with lists, the entry.
  __device__ __forceinline__ core::IndexArray::Fetched fetch_page_id(int first_step) const {
    return C::kHasLists ? lists().fetch(own_key(first_step)) : gpu::fetch_page_id(lookup(), item_, own_key(first_step));
  }

  __device__ __forceinline__ void prefetch_page_id(int first_step) const {
    const int key = own_key(first_step);
    if (C::kHasLists) return lists().prefetch(key);
    if (key < min(item_.keys.end, item_.request.cached_count) && lookup().page_ids)
      ptx::prefetch_l2(lookup().page_ids.address(core::page_id_offset(lookup(), item_.request.page_begin, key)));
  }

  __device__ __forceinline__ void find_keys(int first_step, core::IndexArray::Fetched page_id) const {
    if constexpr (C::kHasLists) return find_listed_keys(first_step, page_id);
    const int key = own_key(first_step);
    const char *main = zeros(), *tail = zeros(), *value = zeros();
    if (key < item_.keys.end) {
      const auto rows = KeyRows::find<!kIsSimple>(params_, lookup(), item_, key, page_id);
      main = rows.k(), tail = rows.k_tail(), value = rows.v();
    }
    const uint32_t thread = math_thread();
    shared_.key_rows.main[thread] = main, shared_.key_rows.tail[thread] = tail;
    if (C::kHasOwnValues) shared_.value_rows[thread] = value;
  }

  __device__ __forceinline__ void find_listed_keys(int first_step, core::ListEntry entry) const {
    const int place = own_key(first_step);
    const ListedRows rows = lists().rows(place, lists().pick(place, entry, lists().lengths()));
    const uint32_t thread = math_thread(), listed = __ballot_sync(kAllLanes, rows.k != nullptr);
    shared_.key_rows.main[thread] = rows.k, shared_.key_rows.tail[thread] = rows.k_tail;
    if (lane_ == 0) listed_in(first_step + warp_) = listed;
  }

  __device__ uint32_t& listed_in(uint32_t step) const { return shared_.listed[step % (2 * kBatchSteps)]; }

  // By the threads that are least likely to have a key.
  __device__ __forceinline__ void find_queries() const {
    const int row = kMathThreads - 1 - math_thread();
    if (row >= kRows) return;
    const char *main = zeros(), *tail = zeros();
    if (row < item_.rows()) {
      const RowIndex index = RowIndex::of(params_.tiling, item_, row);
      main = index.in(problem_.q, item_), tail = index.in(problem_.q_tail, item_);
      prefetch(main, problem_.main_dim), prefetch(tail, tail_dim());
    }
    shared_.query_rows.main[row] = main, shared_.query_rows.tail[row] = tail;
  }

  __device__ __forceinline__ void copy_queries() const {
    const auto is_wanted = [rows = item_.rows()](int row) { return row < rows; };
    copy_main<kRows>(queries(), shared_.query_rows.main, is_wanted, problem_.main_dim);
    if (lane_ < kRows) copy_tail(queries(), shared_.query_rows.tail[lane_], is_wanted(lane_));
  }

  __device__ __forceinline__ void copy_keys(uint32_t step) const {
    const uint32_t first = step % kBatchSteps * kKvBlockKeys;
    const auto has_key = keys_of(step);
    if constexpr (C::kIsPacked) return copy_records(keys(step), first, has_key);
    copy_main<kKvBlockKeys>(keys(step), shared_.key_rows.main + first, has_key, problem_.main_dim);
    copy_tail(keys(step), shared_.key_rows.tail[first + lane_], has_key(lane_));
  }

  __device__ __forceinline__ void copy_values(uint32_t step) const {
    copy_main<kKvBlockKeys>(values(step), shared_.value_rows + step % kBatchSteps * kKvBlockKeys, keys_of(step),
                            problem_.dims.v_dim);
  }

  // Once they have landed. A lane takes a key.
  __device__ __forceinline__ void unpack_records(uint32_t step) const {
    const core::Record& record = problem_.sparse.record;
    if (first_channel() >= record.codes) return;
    const uint32_t row = keys(step) + lane_ * kRowBytes, word = ptx::ld_shared_8(row).x;
    uint4 codes[kStripeChannels / 16];
#pragma unroll
    for (int k = 0; k < kStripeChannels / 16; ++k) codes[k] = ptx::ld_shared(row + kStripeChannels + 16 * k);
#pragma unroll
    for (int k = 0; k < kStripeChannels / 16; ++k) {
      const float scale = scale_in_word(record, word, first_channel() + k / 2 * 32);
      ptx::st_shared(row + 32 * k, unpack_codes({codes[k].x, codes[k].y}, scale));
      ptx::st_shared(row + 32 * k + 16, unpack_codes({codes[k].z, codes[k].w}, scale));
    }
    __syncwarp();
  }

  // With V apart, K has one stage and V the other.
  __device__ uint32_t keys(uint32_t step) const { return stage(C::kHasOwnValues ? 0 : step % kStages); }
  __device__ uint32_t values(uint32_t step) const { return stage(C::kHasOwnValues ? 1 : step % kStages); }
  __device__ uint32_t queries() const { return ptx::shared_address(shared_.scores[warp_]); }

 private:
  static constexpr uint32_t kChannelBytes = core::size_of(C::kCache);

  __device__ uint32_t stage(uint32_t index) const { return ptx::shared_address(shared_.stages[index][warp_]); }
  __device__ const core::Lookup& lookup() const { return shared_.scheduler.assignment.lookup; }
  __device__ const char* zeros() const { return KeyRows::zeros(params_); }
  __device__ int tail_dim() const { return problem_.dims.head_dim - problem_.main_dim; }
  __device__ Lists<> lists() const { return {params_, lookup(), item_}; }
  __device__ int first_channel() const { return warp_ * kStripeChannels; }
  __device__ int own_key(int first_step) const {
    return item_.keys.begin + first_step * kKvBlockKeys + static_cast<int>(math_thread());
  }

  static __device__ void prefetch(const char* row, int channels) { ptx::prefetch_bytes(row, 2 * channels); }

  // Tells which of a step's rows have a key.
  __device__ __forceinline__ auto keys_of(uint32_t step) const {
    if constexpr (C::kHasLists) {
      return [listed = listed_in(step)](int row) { return (listed >> row & 1) != 0; };
    } else {
      return [count = item_.keys.size() - static_cast<int>(step) * kKvBlockKeys](int row) { return row < count; };
    }
  }

  // So many bytes from `first_byte` of each row. A lane takes the same chunk of consecutive rows. Those that are not
  // wanted, and bytes from `end_byte` on, become zeros.
  template <int kCount, uint32_t kBytes, class IsWanted>
  __device__ __forceinline__ void copy_stripe(uint32_t to, const char* const* rows, IsWanted is_wanted,
                                              uint32_t first_byte, uint32_t end_byte = UINT32_MAX) const {
    constexpr uint32_t kLanesPerRow = kBytes / 16, kOwnRows = kCount * kLanesPerRow / kWarpSize;
    const uint32_t first_row = lane_ / kLanesPerRow * kOwnRows, own_byte = lane_ % kLanesPerRow * 16;
    const uint32_t byte = first_byte + own_byte;
    struct alignas(16) Four {
      const char* rows[4];
    };
#pragma unroll
    for (uint32_t first = 0; first < kOwnRows; first += 4) {
      const Four four = *reinterpret_cast<const Four*>(rows + first_row + first);
#pragma unroll
      for (uint32_t k = 0; k < 4; ++k)
        ptx::cp_async_16(to + (first_row * kRowBytes + own_byte) + (first + k) * kRowBytes, four.rows[k] + byte,
                         (byte < end_byte) & is_wanted(first_row + first + k));
    }
  }

  template <int kCount, class IsWanted>
  __device__ __forceinline__ void copy_main(uint32_t to, const char* const* rows, IsWanted is_wanted, int dim) const {
    copy_stripe<kCount, kStripeChannels * kChannelBytes>(to, rows, is_wanted, first_channel() * kChannelBytes,
                                                         dim * kChannelBytes);
  }

  // Of the lane's row.
  __device__ __forceinline__ void copy_tail(uint32_t to, const char* tail, bool is_wanted) const {
    const uint32_t channel = warp_ * 16 / kChannelBytes;
    ptx::cp_async_16(to + lane_ * kRowBytes + kTailOffset, tail + 16 * warp_, channel < tail_dim() && is_wanted);
  }

  // Codes land in the second half of their channels' place, and the word with their scales at its start.
  template <class HasKey>
  __device__ __forceinline__ void copy_records(uint32_t to, uint32_t first, HasKey has_key) const {
    const core::Record& record = problem_.sparse.record;
    const char* const* rows = shared_.key_rows.main + first;
    if (first_channel() < record.codes) {
      copy_stripe<kKvBlockKeys, kStripeChannels>(to + kStripeChannels, rows, has_key, first_channel());
      const char* scales = shared_.key_rows.tail[first + lane_];
      ptx::cp_async<4>(to + lane_ * kRowBytes, scales + scale_word_offset(record, first_channel()), has_key(lane_));
    } else {
      copy_stripe<kKvBlockKeys, 2 * kStripeChannels>(to, rows, has_key, record.wide_offset);
    }
    copy_tail(to, rows[lane_] + record.wide_offset, has_key(lane_));
  }

  const AttentionParams& params_;
  const core::Problem& problem_;
  Shared& shared_;
  const core::WorkItem& item_;
  uint32_t lane_;
  uint32_t warp_;
};

}  // namespace rapt::gpu::striped
