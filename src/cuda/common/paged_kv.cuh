// From a key's number to its rows of K and V, wherever the batch keeps them.
#pragma once

#include "cuda/common/faults.cuh"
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
      : params_(params),
        source_(source),
        item_(item),
        place_(place),
        is_outside_(!core::is_in_pool(place.page, source.pages)) {
    if (__builtin_expect(is_outside_, false))
      report(params.fault_slot, core::page_fault(lookup, item.request.index, place.page));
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

// A shorter way to the usual keys of an item: cached ones, in a pool whose page ids and strides fit 32 bits. Each
// thread follows keys of its own. A page id takes a trip to memory, so it is fetched a KV block ahead.
class PagedKv {
 public:
  using PageId = core::IndexArray::Fetched;

  struct Place {
    uint32_t page;
    int slot;  // negative unless the key is a usual one

    static __device__ Place unusual() { return {0, -1}; }
    __device__ bool is_usual() const { return slot >= 0; }
  };

  __device__ __forceinline__ PagedKv(const core::Lookup& lookup, const core::WorkItem& item)
      : ids_(lookup.page_ids),
        page_size_(lookup.page_size),
        first_row_(static_cast<int>(item.request.page_begin)),
        end_(min(item.keys.end, item.request.cached_count)) {
    ids_.data = ids_ ? ids_.address(item.request.page_begin) : nullptr;
  }

  __device__ __forceinline__ PageId fetch(int key) const {
    const int* words = ids_.address(int64_t{page_size_.quotient(key)} * ids_.stride);
    const bool is_listed = static_cast<bool>(ids_) & (key < end_);
    return {ptx::ld_if(is_listed, words, first_row_ + key), ptx::ld_if(is_listed & ids_.wide, words + 1, 0)};
  }

  __device__ __forceinline__ Place locate(const core::SourceView& cache, int key, PageId id) const {
    const bool is_usual =
        (key < end_) & (id.high == 0) & (static_cast<uint32_t>(id.low) < static_cast<uint32_t>(cache.pages));
    return {static_cast<uint32_t>(id.low), is_usual ? page_size_.remainder(key) : -1};
  }

  // `head` is the item's KV head in slot 0 of page 0.
  static __device__ __forceinline__ const char* row(const char* head, const core::RowsView& rows, Place place) {
    return head + uint64_t{place.page} * static_cast<uint32_t>(rows.page_stride) +
           uint64_t{static_cast<uint32_t>(place.slot)} * static_cast<uint32_t>(rows.slot_stride);
  }

 private:
  core::IndexArray ids_;  // the request's
  core::Divisor page_size_;
  int first_row_;  // of ragged keys
  int end_;
};

}  // namespace rapt::gpu
