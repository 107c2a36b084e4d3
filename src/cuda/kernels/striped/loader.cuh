// How the striped kernel's math warps bring Q, K and V. Each thread finds one key of a batch, for all warps; each warp
// copies its own channels of every row.
#pragma once

#include "cuda/common/paged_kv.cuh"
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

  __device__ __forceinline__ core::IndexArray::Fetched fetch_page_id(int first_step) const {
    return gpu::fetch_page_id(lookup(), item_, own_key(first_step));
  }

  __device__ __forceinline__ void prefetch_page_id(int first_step) const {
    const int key = own_key(first_step);
    if (key < min(item_.keys.end, item_.request.cached_count) && lookup().page_ids)
      ptx::prefetch_l2(lookup().page_ids.address(core::page_id_offset(lookup(), item_.request.page_begin, key)));
  }

  __device__ __forceinline__ void find_keys(int first_step, core::IndexArray::Fetched page_id) const {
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
    copy_main<kRows>(queries(), shared_.query_rows.main, item_.rows(), problem_.main_dim);
    if (lane_ < kRows) copy_tail(queries(), shared_.query_rows.tail, item_.rows());
  }

  __device__ __forceinline__ void copy_keys(uint32_t step) const {
    copy_main<kKvBlockKeys>(keys(step), shared_.key_rows.main + step % kBatchSteps * kKvBlockKeys, keys_from(step),
                            problem_.main_dim);
    copy_tail(keys(step), shared_.key_rows.tail + step % kBatchSteps * kKvBlockKeys, keys_from(step));
  }

  __device__ __forceinline__ void copy_values(uint32_t step) const {
    copy_main<kKvBlockKeys>(values(step), shared_.value_rows + step % kBatchSteps * kKvBlockKeys, keys_from(step),
                            problem_.dims.v_dim);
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
  __device__ uint32_t keys_from(uint32_t step) const { return item_.keys.size() - step * kKvBlockKeys; }
  __device__ int own_key(int first_step) const {
    return item_.keys.begin + first_step * kKvBlockKeys + static_cast<int>(math_thread());
  }

  static __device__ void prefetch(const char* row, int channels) { ptx::prefetch_bytes(row, 2 * channels); }

  // A lane takes the same chunk of consecutive rows. Rows from `count` on and channels from `dim` on become zeros.
  template <int kCount>
  __device__ __forceinline__ void copy_main(uint32_t to, const char* const* rows, uint32_t count, int dim) const {
    constexpr uint32_t kLanesPerRow = kStripeChannels * kChannelBytes / 16,
                       kOwnRows = kCount * kLanesPerRow / kWarpSize;
    const uint32_t first_row = lane_ / kLanesPerRow * kOwnRows, own_byte = lane_ % kLanesPerRow * 16;
    const uint32_t byte = warp_ * kStripeChannels * kChannelBytes + own_byte;
    const int own_count = byte < kChannelBytes * dim ? count - first_row : 0;
    struct alignas(16) Four {
      const char* rows[4];
    };
#pragma unroll
    for (uint32_t first = 0; first < kOwnRows; first += 4) {
      const Four four = *reinterpret_cast<const Four*>(rows + first_row + first);
#pragma unroll
      for (uint32_t k = 0; k < 4; ++k)
        ptx::cp_async_16(to + (first_row * kRowBytes + own_byte) + (first + k) * kRowBytes, four.rows[k] + byte,
                         static_cast<int>(first + k) < own_count);
    }
  }

  __device__ __forceinline__ void copy_tail(uint32_t to, const char* const* rows, uint32_t count) const {
    const uint32_t channel = warp_ * 16 / kChannelBytes;
    ptx::cp_async_16(to + lane_ * kRowBytes + kTailOffset, rows[lane_] + 16 * warp_,
                     channel < tail_dim() && lane_ < count);
  }

  const AttentionParams& params_;
  const core::Problem& problem_;
  Shared& shared_;
  const core::WorkItem& item_;
  uint32_t lane_;
  uint32_t warp_;
};

}  // namespace rapt::gpu::striped
