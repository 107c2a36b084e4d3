// Merging finished partial results, which come as normalised outputs and logarithms.
#pragma once

#include "core/problem.h"
#include "core/softmax.h"

namespace rapt::core {

// [rows, parts, heads, ...]: a part takes the place of a page's slot.
struct PartialView {
  RowsView out;
  RowsView lse;
  int parts;

  RAPT_HOST_DEVICE float& lse_at(KeyPlace place, int head) const {
    return *reinterpret_cast<float*>(lse.row(place, head));
  }
};

struct MergeProblem {
  PartialView partials[kMaxPartials];
  PartialView result;
  int count;
  int rows;
  int heads;
  int dim;
  DType dtype;
  DType result_dtype;
  float lse_to_base2;
  const uint8_t* row_mask;
  int64_t row_mask_stride;

  RAPT_HOST_DEVICE bool is_wanted(int row) const { return row_mask == nullptr || row_mask[row * row_mask_stride] != 0; }

  // Calls visit(state, output row) for each part in order.
  template <class Visit>
  RAPT_HOST_DEVICE void for_each_part(int row, int head, Visit visit) const {
    for (int index = 0; index < count; ++index) {
      const PartialView& partial = partials[index];
      for (KeyPlace place{row, 0}; place.slot < partial.parts; ++place.slot) {
        // Libraries mark a row without keys by either infinity.
        const float lse = partial.lse_at(place, head);
        visit(SoftmaxState{lse == kInfinity ? -kInfinity : lse * lse_to_base2, 1}, partial.out.row(place, head));
      }
    }
  }

  RAPT_HOST_DEVICE SoftmaxState merged_state(int row, int head) const {
    SoftmaxState merged = SoftmaxState::empty();
    for_each_part(row, head, [&](SoftmaxState part, const char*) {
      merged.raise_to(part.reference);
      merged.absorb(part);
    });
    return merged;
  }

  // Reads all LSEs again, so an in-place merge must write its own after the last channel.
  RAPT_HOST_DEVICE void merge_channel(int row, int head, const SoftmaxState& merged, int channel) const {
    float sum = 0;
    for_each_part(row, head, [&](SoftmaxState part, const char* out) {
      // The output of an empty part may be anything.
      if (part.reference != -kInfinity) sum += part.weight_at(merged.reference) * load_number(out, dtype, channel);
    });
    store_number(result.out.row(row, head), result_dtype, channel, sum * merged.normaliser());
  }

  RAPT_HOST_DEVICE void store_lse(int row, int head, const SoftmaxState& merged) const {
    result.lse_at({row, 0}, head) = merged.log2_sum() / lse_to_base2;
  }
};

}  // namespace rapt::core
