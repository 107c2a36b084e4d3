// How the striped kernel's math warps bring Q, K and V. Each thread finds one key of a batch, for all warps; each warp
// copies its own channels of every row.
#pragma once

#include "cuda/common/key_lists.cuh"
#include "cuda/kernels/striped/shared.cuh"

namespace rapt::gpu::striped {

template <class C, bool kIsSimple>
class Loader {
 public:
  __device__ Loader(const AttentionParams& params, Shared<C>& shared, uint32_t thread)
      : params_(params),
        problem_(params.problem),
        shared_(shared),
        item_(shared.jobs.first().item),
        lane_(thread % kWarpSize),
        warp_(thread / kWarpSize) {}

  // Requests the first keys, and Q: over codes by load_queries().
  template <class LoadQueries>
  __device__ __forceinline__ void start(LoadQueries load_queries) const {
    const auto page_id = fetch_page_id(0);
    // Behind the keys, Q would hold up the second step's. Before them, it holds up a lone step's.
    const bool has_more_steps = item_.keys.size() > kKvBlockKeys;
    if (!C::kHasCodes) find_queries();
    if (C::kHasCodes && has_more_steps) load_queries();
    find_keys(0, page_id);
    sync_math();
    copy_keys(0);
    if (!C::kHasCodes) copy_queries();
    if (C::kHasCodes && !has_more_steps) load_queries();
    ptx::cp_async_commit_group();
    if (C::kHasOwnValues) copy_values(0);
    if (!C::kHasOwnValues && has_more_steps) copy_keys(1);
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
    if (lane_ == 0) listed_word(first_step, kWarpSize * warp_) = listed;
  }

  // From the lowest bit on, whether a step's places from `first` to the next multiple of 32 have a key.
  __device__ uint32_t listed_from(uint32_t step, uint32_t first) const {
    return listed_word(step, first) >> first % kWarpSize;
  }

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
    if constexpr (C::kIsPacked) {
      copy_records(step, first);
    } else {
      const auto has_key = keys_of(step);
      copy_main<kKvBlockKeys>(keys(step), shared_.key_rows.main + first, has_key, problem_.main_dim);
      copy_tail(keys(step), shared_.key_rows.tail[first + lane_], has_key(lane_));
    }
  }

  __device__ __forceinline__ void copy_values(uint32_t step) const {
    copy_main<kKvBlockKeys>(values(step), shared_.value_rows + step % kBatchSteps * kKvBlockKeys, keys_of(step),
                            problem_.dims.v_dim);
  }

  // With V apart, K has one stage and V the other.
  __device__ uint32_t keys(uint32_t step) const { return stage(C::kHasOwnValues ? 0 : step % kStages); }
  __device__ uint32_t values(uint32_t step) const { return stage(C::kHasOwnValues ? 1 : step % kStages); }
  __device__ uint32_t queries() const { return ptx::shared_address(shared_.scores[warp_]); }

 private:
  static constexpr int kKvBlockKeys = C::kKvBlockKeys, kBatchSteps = C::kBatchSteps;
  static constexpr uint32_t kChannelBytes = core::size_of(C::kCache);

  struct alignas(16) FourRows {
    const char* rows[4];
  };

  __device__ uint32_t stage(uint32_t index) const {
    return ptx::shared_address(&shared_.stages[index][C::kIsPacked ? 0 : warp_]);
  }
  __device__ uint32_t& listed_word(uint32_t step, uint32_t place) const {
    return shared_.listed[(step * (kKvBlockKeys / kWarpSize) + place / kWarpSize) % (2 * kMathWarps)];
  }
  __device__ const core::Lookup& lookup() const { return shared_.scheduler.assignment.lookup; }
  __device__ const char* zeros() const { return KeyRows::zeros(params_); }
  __device__ int tail_dim() const { return problem_.dims.head_dim - problem_.main_dim; }
  __device__ Lists<> lists() const { return {params_, lookup(), item_}; }
  __device__ int own_key(int first_step) const {
    return item_.keys.begin + first_step * kKvBlockKeys + static_cast<int>(math_thread());
  }

  static __device__ void prefetch(const char* row, int channels) { ptx::prefetch_bytes(row, 2 * channels); }

  // Tells which of a step's rows have a key.
  __device__ __forceinline__ auto keys_of(uint32_t step) const {
    if constexpr (C::kHasLists) {
      return [listed = listed_from(step, 0)](int row) { return (listed >> row & 1) != 0; };
    } else {
      return [count = item_.keys.size() - static_cast<int>(step) * kKvBlockKeys](int row) { return row < count; };
    }
  }

  // A lane takes the same chunk of consecutive rows. Those that are not wanted, and channels from `dim` on, become
  // zeros.
  template <int kCount, class IsWanted>
  __device__ __forceinline__ void copy_main(uint32_t to, const char* const* rows, IsWanted is_wanted, int dim) const {
    constexpr uint32_t kLanesPerRow = kStripeChannels * kChannelBytes / 16,
                       kOwnRows = kCount * kLanesPerRow / kWarpSize;
    const uint32_t first_row = lane_ / kLanesPerRow * kOwnRows, own_byte = lane_ % kLanesPerRow * 16;
    const uint32_t byte = warp_ * kStripeChannels * kChannelBytes + own_byte;
#pragma unroll
    for (uint32_t first = 0; first < kOwnRows; first += 4) {
      const FourRows four = *reinterpret_cast<const FourRows*>(rows + first_row + first);
#pragma unroll
      for (uint32_t k = 0; k < 4; ++k)
        ptx::cp_async_16(to + (first_row * kRowBytes + own_byte) + (first + k) * kRowBytes, four.rows[k] + byte,
                         (byte < kChannelBytes * dim) & is_wanted(first_row + first + k));
    }
  }

  // Of the lane's row.
  __device__ __forceinline__ void copy_tail(uint32_t to, const char* tail, bool is_wanted) const {
    const uint32_t channel = warp_ * 16 / kChannelBytes;
    ptx::cp_async_16(to + lane_ * kRowBytes + kTailOffset, tail + 16 * warp_, channel < tail_dim() && is_wanted);
  }

  // A warp copies whole records, so that its requests are for whole sectors.
  __device__ __forceinline__ void copy_records(uint32_t step, uint32_t first) const {
    constexpr int kOwnKeys = kKvBlockKeys / kMathWarps, kKeyLanes = kWarpSize / kOwnKeys;
    const core::Record& record = problem_.sparse.record;
    const uint32_t first_key = warp_ * kOwnKeys, listed = listed_from(step, first_key);
    const uint32_t stage = keys(step) + first_key * sizeof(StagedRecord);
    const char* const* rows = shared_.key_rows.main + first + first_key;
    const uint32_t key = lane_ / kKeyLanes, nth = lane_ % kKeyLanes, own = stage + key * sizeof(StagedRecord);
    const char* wide = rows[key] + record.wide_offset + 16 * nth;
    const char* scales = shared_.key_rows.tail[first + first_key + key] + 4 * nth;
    const FourRows fours[] = {*reinterpret_cast<const FourRows*>(rows), *reinterpret_cast<const FourRows*>(rows + 4)};
    const bool has_key = (listed >> key & 1) != 0;
    ptx::cp_async<4>(own + offsetof(StagedRecord, scales) + 4 * nth, scales,
                     has_key & (4 * nth < record.scale_bytes()));
#pragma unroll
    for (int byte = 0; byte < sizeof(StagedRecord::wide); byte += 16 * kKeyLanes) {
      ptx::cp_async_16(own + offsetof(StagedRecord, wide) + 16 * nth + byte, wide + byte,
                       has_key & (record.wide_offset > 0));
    }
#pragma unroll
    for (int k = 0; k < kOwnKeys; ++k) {
      ptx::cp_async_16(stage + 16 * lane_ + k * sizeof(StagedRecord), fours[k / 4].rows[k % 4] + 16 * lane_,
                       (listed >> k & 1) != 0);
    }
  }

  const AttentionParams& params_;
  const core::Problem& problem_;
  Shared<C>& shared_;
  const core::WorkItem& item_;
  uint32_t lane_;
  uint32_t warp_;
};

}  // namespace rapt::gpu::striped
