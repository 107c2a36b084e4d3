// From the places of an item's lists to rows of K and V. Each thread follows places of its own.
#pragma once

#include "core/key_lists.h"
#include "cuda/common/paged_kv.cuh"

namespace rapt::gpu {

// Null for a place without a key, whose copies must then give zeros: a row of those in memory would be one line of L2
// for all SMs. A key outside the pool is as in KeyRows.
struct ListedRows {
  const char* k = nullptr;
  const char* k_tail = nullptr;
  const char* v = nullptr;
};

template <bool kMayHaveSecond = true>
class Lists : public core::ItemLists<kMayHaveSecond> {
 public:
  __device__ Lists(const AttentionParams& params, const core::Lookup& lookup, const core::WorkItem& item)
      : core::ItemLists<kMayHaveSecond>(params.problem, lookup, item), params_(params), item_(item) {}

  // By a whole warp.
  __device__ __forceinline__ ListedRows rows(int place, const core::Pick& pick) const {
    ListedRows found;
    this->in_list_of(place, [&](int which, int) {
      const core::SourceView& view = this->source(which);
      const auto row = [&](const core::RowsView& rows) { return rows.row(pick.place(), item_.kv_head); };
      if (pick.is_in(view)) found = {row(view.k), row(view.k_tail), row(view.v)};
    });
    const bool is_outside = found.k == nullptr && pick.is_seen();
    if (__builtin_expect(!__any_sync(kAllLanes, is_outside), true)) return found;
    report_by_warp(params_.fault_slot, is_outside ? this->fault_of(place, pick) : core::Fault{});
    return is_outside ? ListedRows{params_.nan_row, params_.nan_row, KeyRows::zeros(params_)} : found;
  }

  // All three steps at once.
  __device__ __forceinline__ ListedRows find(int place) const {
    return rows(place, this->pick(place, this->fetch(place), this->lengths()));
  }

  // Into L2. Safe before griddepcontrol_wait.
  __device__ __forceinline__ void prefetch(int place) const {
    this->visit_entry(place,
                      [](const core::IndexArray& entries, int64_t at) { ptx::prefetch_l2(entries.address(at)); });
  }

  // The nth line of the item's entries, if those are int32.
  __device__ __forceinline__ void prefetch_line(int nth) const {
    prefetch(item_.keys.begin + nth * static_cast<int>(ptx::kLineBytes / sizeof(int)));
  }

 private:
  const AttentionParams& params_;
  const core::WorkItem& item_;
};

// By a warp, before it knows the plan, so that a short call's entries come in the same trip to memory as that. The
// blocks share out the first lines.
__device__ __forceinline__ void prefetch_short_lists(const core::Problem& problem) {
  constexpr uint32_t kLineEntries = ptx::kLineBytes / sizeof(int);
  const core::ListView& list = problem.sparse.lists[0];
  const uint32_t row_lines = core::ceil_div<uint32_t>(list.indices.size, kLineEntries);
  const uint64_t lines = uint64_t{row_lines} * problem.q_rows;
  const uint32_t line = lane_index() * gridDim.x + blockIdx.x;
  if (line >= lines) return;
  ptx::prefetch_l2(list.indices.address(line / row_lines * list.row_stride +
                                        int64_t{line % row_lines * kLineEntries} * list.indices.stride));
}

// The nth key of a block's first item, or the nth line of its entries. Safe before griddepcontrol_wait.
template <bool kHasLists>
__device__ __forceinline__ void prefetch_first_keys(const AttentionParams& params, const core::Lookup& lookup,
                                                    const core::WorkItem& item, int nth) {
  if constexpr (kHasLists) return Lists(params, lookup, item).prefetch_line(nth);
  prefetch_key(params.problem, lookup, item, item.keys.begin + nth);
}

// By a scheduler, after griddepcontrol_wait. A block's first item is under way by then, and keeps its empty steps.
__device__ __forceinline__ void trim_to_lists(const AttentionParams& params, const core::Lookup& lookup,
                                              core::WorkItem& item) {
  item.keys.end = core::ItemLists(params.problem, lookup, item).end();
}

}  // namespace rapt::gpu
