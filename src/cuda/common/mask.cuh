// Which keys the packed rows of a work item see, and how they score them.
#pragma once

#include "cuda/common/rows.cuh"

namespace rapt::gpu {

struct RowRule {
  core::RowScore score;
  core::KeyRange window;
  int token;

  static __device__ RowRule of(const core::Problem& problem, const core::WorkItem& item, int row, float k_scale) {
    const RowIndex index = RowIndex::of(item, row);
    return {core::RowScore::of(problem.score, item.request, index.token, index.head, k_scale),
            core::keys_in_window(item.request, index.token), index.token};
  }

  // Keys from `end` on are not part of the tile.
  __device__ bool sees(const core::Lookup& lookup, const core::WorkItem& item, int key, int end) const {
    const bool is_in_window = window.contains(key) && key < end;
    return is_in_window && (lookup.mask == nullptr || core::mask_allows(lookup, item.request, token, key));
  }
};

// In a product with queries as rows, a thread has two neighbouring keys of every eight from `own_key` on: its entries.
__device__ __forceinline__ int column_of(int entry) { return entry / 2 * 8 + entry % 2; }

// A bit for each entry that is within a window and before `end`.
__device__ __forceinline__ uint32_t entries_within(core::KeyRange window, int end, int own_key) {
  const auto before = [&](int key) {
    const int column = max(key - own_key, 0);
    return __funnelshift_lc(~0U, 0, column / 8 * 2 + min(column % 8, 2));
  };
  return before(min(window.end, end)) & ~before(window.begin);
}

// Clears the entries of a thread's two rows that the custom mask hides. Rolled: a lookup per score doubles a kernel.
template <int kKeys>
__device__ __forceinline__ void apply_mask(uint32_t (&visible)[2], const core::Lookup& lookup,
                                           const core::Request& request, const int (&tokens)[2], int own_key, int end) {
#pragma unroll 2
  for (int entry = 0; entry < kKeys / 4; ++entry) {
    const int key = min(own_key + column_of(entry), end - 1);
#pragma unroll
    for (int r = 0; r < 2; ++r) visible[r] &= ~(uint32_t{!core::mask_allows(lookup, request, tokens[r], key)} << entry);
    __syncwarp();  // or ptxas takes the caller's loop for divergent
  }
}

// The keys of an item that every row sees, so that tiles within them need no test.
template <bool kMayHaveBlocks = true>
__device__ __forceinline__ core::KeyRange unmasked_keys(const core::Lookup& lookup, const core::WorkItem& item) {
  const core::KeyRange common = core::keys_of_all<kMayHaveBlocks>(item.request, item.first_token, item.tokens);
  const int masked_from = lookup.mask_is_fresh_only ? item.request.cached_count : 0;
  return {common.begin, min(min(common.end, item.keys.end), lookup.mask != nullptr ? masked_from : INT32_MAX)};
}

}  // namespace rapt::gpu
