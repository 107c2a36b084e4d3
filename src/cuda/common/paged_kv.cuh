// From a key's number to its rows of K and V, wherever the batch keeps them.
#pragma once

#include "cuda/common/faults.cuh"
#include "cuda/ptx/barrier.cuh"

namespace rapt::gpu {

// The usual keys of an item: cached ones, in a pool whose page ids and strides fit 32 bits. Each thread follows keys of
// its own. A page id takes a trip to memory, so it is fetched a KV block ahead.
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

struct KeyRows {
  const char* k;
  const char* v;
};

// Of any key of the item. One whose page is outside the pool is reported, and is NaN with a value of zero.
__device__ __forceinline__ KeyRows find_any_key(const AttentionParams& params, const core::Lookup& lookup,
                                                const core::WorkItem& item, int key) {
  const core::Request& request = item.request;
  const bool is_cached = key < request.cached_count;
  const core::SourceView& source = is_cached ? params.problem.cached : params.problem.fresh;
  const auto id = is_cached ? core::fetch_page_id(lookup, request.page_begin, key) : core::IndexArray::Fetched{};
  const core::KeyPlace place = core::locate_key(lookup, request, key, id);
  if (core::is_in_pool(place.page, source.pages))
    return {source.k.row(place, item.kv_head), source.v.row(place, item.kv_head)};
  report(params.fault_slot, core::page_fault(lookup, request.index, place.page));
  return {params.nan_row, params.nan_row + kNanRowBytes};
}

}  // namespace rapt::gpu
