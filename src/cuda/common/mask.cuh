// The score and visibility rules of one packed row of an item.
#pragma once

#include "core/score.h"
#include "cuda/common/params.h"

namespace rapt::gpu {

struct RowIndex {
  int token;  // of the request
  int head;

  // Rows past the item's last repeat it, so that a tile's padding needs no case of its own.
  static __device__ RowIndex of(const core::WorkItem& item, int row) {
    const auto clamped = static_cast<uint32_t>(min(row, item.rows() - 1));
    const auto token = static_cast<int>(item.tokens == 1 ? 0 : clamped / item.heads);
    return {item.first_token + token, item.first_head + static_cast<int>(clamped) - token * item.heads};
  }

  // Quicker, since an item with fewer heads than a slice has a single token. Rows past its last get places past its
  // last.
  static __device__ RowIndex of(const core::Tiling& tiling, const core::WorkItem& item, int row) {
    const int token = tiling.by_tile_heads.quotient(row);
    return {item.first_token + token, item.first_head + row - token * tiling.tile_heads};
  }

  __device__ char* in(const core::RowsView& rows, const core::WorkItem& item) const {
    return rows.row(item.request.q_begin + token, head);
  }
};

struct RowRule {
  core::RowScore score;
  core::KeyRange window;
  int token;

  static __device__ RowRule of(const core::Problem& problem, const core::Lookup& lookup, const core::WorkItem& item,
                               int row, float k_scale) {
    const RowIndex index = RowIndex::of(item, row);
    return {core::RowScore::of(problem.score, item.request, index.token, index.head, k_scale),
            core::keys_in_window(lookup, item.request, index.token), index.token};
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
  }
}

// The keys of an item that every row sees, so that tiles within them need no test.
__device__ __forceinline__ core::KeyRange unmasked_keys(const core::Lookup& lookup, const core::WorkItem& item) {
  const core::KeyRange common = core::keys_of_all(lookup, item.request, item.first_token, item.tokens);
  const int masked_from = lookup.mask_is_fresh_only ? item.request.cached_count : 0;
  return {common.begin, min(min(common.end, item.keys.end), lookup.mask != nullptr ? masked_from : INT32_MAX)};
}

// Keys that another tile of rows will read should stay in L2, and others should leave first.
__device__ __forceinline__ bool is_only_reader(const core::Tiling& tiling, const core::WorkItem& item) {
  return item.tokens == item.request.q_count && tiling.head_tiles_per_kv_head == 1;
}

// With two sources of keys, accumulators count in units of the current one's V scale, so that must not be quite zero.
__device__ __forceinline__ float accumulator_unit(const core::SourceView& source, const core::WorkItem& item) {
  const float v_scale = source.v_scale.at(item.request.index, item.kv_head);
  return fabsf(v_scale) < 0x1p-60F ? 0x1p-60F : v_scale;
}

// float16 loses precision below 2^-14, which the keys of a long row with one dominant logit would all be.
// So probabilities are computed 2^bias times too large, which leaves room for a reference 7 below the maximum.
template <DType kType>
inline constexpr float kProbabilityBias = kType == DType::kFloat16 ? 8 : 0;

template <DType kType>
inline constexpr float kProbabilityUnbias = kType == DType::kFloat16 ? 0x1p-8F : 1;

template <DType kType>
__device__ __forceinline__ float biased_probability(float logit, float reference) {
  const float exponent = logit - reference;
  return core::power_of_two(kType == DType::kFloat16 ? exponent + kProbabilityBias<kType> : exponent);
}

}  // namespace rapt::gpu
