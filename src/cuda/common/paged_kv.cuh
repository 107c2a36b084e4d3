// From a key's number to its rows of K and V, wherever the batch keeps them.
#pragma once

#include "cuda/common/faults.cuh"
#include "cuda/common/threads.cuh"
#include "cuda/ptx/barrier.cuh"
#include "cuda/ptx/copy.cuh"

namespace rapt::gpu {

// Nothing for a fresh key, or one past the item's last.
__device__ __forceinline__ core::IndexArray::Fetched fetch_page_id(const core::Lookup& lookup,
                                                                   const core::WorkItem& item, int key) {
  if (key >= min(item.keys.end, item.request.cached_count)) return {};
  return core::fetch_page_id(lookup, item.request.page_begin, key);
}

// Where any key of an item is read from. One whose page is outside the pool is reported, and is NaN with a value of
// zero. A hidden one is all zeros, since a probability of zero would not keep its NaN out of the result.
class KeyRows {
 public:
  __device__ __forceinline__ KeyRows(const AttentionParams& params, const core::Lookup& lookup,
                                     const core::WorkItem& item, const core::SourceView& source, core::KeyPlace place)
      : KeyRows(params, item, source, place) {
    if (__builtin_expect(is_outside_, false))
      report(params.fault_slot, core::page_fault(lookup, item.request.index, place.page));
  }

  // The same by a whole warp, whose lanes stay together.
  static __device__ __forceinline__ KeyRows of_warp(const AttentionParams& params, const core::Lookup& lookup,
                                                    const core::WorkItem& item, const core::SourceView& source,
                                                    core::KeyPlace place) {
    const KeyRows rows(params, item, source, place);
    if (const uint32_t lanes = __ballot_sync(kAllLanes, rows.is_outside_); lanes != 0) {
      const int64_t page = __shfl_sync(kAllLanes, place.page, __ffs(lanes) - 1);
      report(params.fault_slot, core::page_fault(lookup, item.request.index, page));
    }
    return rows;
  }

  // Also hides the key if the mask does.
  template <bool kMayHaveMask = true>
  static __device__ __forceinline__ KeyRows find(const AttentionParams& params, const core::Lookup& lookup,
                                                 const core::WorkItem& item, int key,
                                                 core::IndexArray::Fetched page_id) {
    const core::Problem& problem = params.problem;
    KeyRows rows(params, lookup, item, key < item.request.cached_count ? problem.cached : problem.fresh,
                 core::locate_key(lookup, item.request, key, page_id));
    if constexpr (kMayHaveMask) rows.hide_if(!item.sees(lookup, key));
    return rows;
  }

  static __device__ const char* zeros(const AttentionParams& params) { return params.nan_row + kNanRowBytes; }

  __device__ void hide_if(bool is_hidden) { is_hidden_ = is_hidden; }
  __device__ __forceinline__ const char* k() const { return row(source_.k, false); }
  __device__ __forceinline__ const char* k_tail() const { return row(source_.k_tail, false); }
  __device__ __forceinline__ const char* v() const { return row(source_.v, true); }
  __device__ __forceinline__ const char* k_or_v(bool is_value) const {
    return row(is_value ? source_.v : source_.k, is_value);
  }

 private:
  __device__ __forceinline__ KeyRows(const AttentionParams& params, const core::WorkItem& item,
                                     const core::SourceView& source, core::KeyPlace place)
      : params_(params),
        source_(source),
        item_(item),
        place_(place),
        is_outside_(!core::is_in_pool(place.page, source.pages)) {}

  __device__ __forceinline__ const char* row(const core::RowsView& rows, bool is_value) const {
    if (!is_outside_ && !is_hidden_) return rows.row(place_, item_.kv_head);
    return is_value || is_hidden_ ? zeros(params_) : params_.nan_row;
  }

  const AttentionParams& params_;
  const core::SourceView& source_;
  const core::WorkItem& item_;
  core::KeyPlace place_;
  bool is_outside_;
  bool is_hidden_ = false;
};

// Brings a row of K into L2. Safe on page ids that the previous kernel may yet write.
__device__ __forceinline__ void prefetch_key(const core::Problem& problem, const core::Lookup& lookup,
                                             const core::WorkItem& item, int key) {
  if (key >= min(item.keys.end, item.request.cached_count)) return;
  const core::KeyPlace place = core::locate_key(lookup, item.request.page_begin, key);
  if (!core::is_in_pool(place.page, problem.cached.pages)) return;
  ptx::prefetch_bytes(problem.cached.k.row(place, item.kv_head),
                      problem.main_dim * core::size_of(problem.dims.kv_dtype));
  ptx::prefetch_l2(problem.cached.k_tail.row(place, item.kv_head));
}

// Keys that another tile of rows will read should stay in L2, and others should leave first.
__device__ __forceinline__ bool is_only_reader(const core::Tiling& tiling, const core::WorkItem& item) {
  return item.tokens == item.request.q_count && tiling.head_tiles_per_kv_head == 1;
}

// A shorter way to the usual keys of an item: cached ones, in a pool whose rows are numbered. Each thread follows keys
// of its own. A page id takes a trip to memory, so it is fetched a KV block ahead.
class PagedKv {
 public:
  using PageId = core::IndexArray::Fetched;
  static constexpr uint32_t kNoRow = UINT32_MAX;

  // Their numbers, or kNoRow unless the key is a usual one.
  struct Rows {
    uint32_t k;
    uint32_t v;
  };

  PagedKv() = default;
  __device__ __forceinline__ PagedKv(const core::Lookup& lookup, const core::WorkItem& item)
      : ids_(lookup.page_ids ? lookup.page_ids.address(item.request.page_begin) : nullptr),
        id_stride_(lookup.page_ids.stride),
        id_words_(lookup.page_ids.wide ? 2 : 1),
        first_row_(static_cast<int>(item.request.page_begin)),
        end_(min(item.keys.end, item.request.cached_count)) {}

  __device__ __forceinline__ PageId fetch(const AttentionParams& params, int key) const {
    const int* words = ids_ + int64_t{page_size(params).quotient(key) * id_words_} * id_stride_;
    const bool is_listed = (ids_ != nullptr) & (key < end_);
    return {ptx::ld_if(is_listed, words, first_row_ + key), ptx::ld_if(is_listed & (id_words_ > 1), words + 1, 0)};
  }

  __device__ __forceinline__ Rows locate(const AttentionParams& params, int key, PageId id) const {
    const auto page = static_cast<uint32_t>(id.low), pages = static_cast<uint32_t>(params.problem.cached.pages);
    const bool is_usual = (key < end_) & (id.high == 0) & (page < pages);
    const int slot = page_size(params).remainder(key);
    const auto& [k, v] = params.cached_rows;
    return {is_usual ? k.number(page, slot) : kNoRow, is_usual ? v.number(page, slot) : kNoRow};
  }

 private:
  // No update changes it.
  static __device__ const core::Divisor& page_size(const AttentionParams& params) {
    return params.batch.lookup.page_size;
  }

  const int* ids_;  // the request's
  int id_stride_;
  int id_words_;
  int first_row_;  // of ragged keys
  int end_;
};

}  // namespace rapt::gpu
