// The packed rows of a work item: their tokens and heads, and the scale at which their sums are kept.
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

  // Quicker, since an item with fewer heads than a tile has a single token. Surplus rows get surplus places.
  static __device__ RowIndex of(const core::Tiling& tiling, const core::WorkItem& item, int row) {
    const int token = tiling.by_tile_heads.quotient(row);
    return {item.first_token + token, item.first_head + row - token * tiling.tile_heads};
  }

  __device__ char* in(const core::RowsView& rows, const core::WorkItem& item) const {
    return rows.row(item.request.q_begin + token, head);
  }
};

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
