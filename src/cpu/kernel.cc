// The online softmax of one pass. Per block of keys: S = Q K^T, S becomes P in place, and the sums gain P V.
//
// This file is compiled once per instruction set, and the linker keeps any one copy of an inline function. So all that
// is defined here is in a namespace of the build's own, and all that is shared is inlined, by `flatten`. A test looks
// for strays in the object files.
#include "cpu/kernel.h"

#include "core/score.h"
#include "cpu/load.h"
#include "cpu/matmul.h"
#include "cpu/simd.h"

namespace rapt::cpu {
namespace RAPT_ISA {
namespace {

using core::KeyRange;
using core::kInfinity;

// Up to here, transposing K costs more than summing across lanes, and the pass is bound by memory.
constexpr int kFewRows = 12;

struct Row {
  core::RowScore score;
  KeyRange window;
  int token;
  core::RowBias bias;
};

class PassRunner {
 public:
  PassRunner(const Pass& pass, const Workspace& workspace, const Sums& sums)
      : pass_(pass),
        loader_(pass),
        has_gaps_(pass.lookup.mask != nullptr || pass.problem.dims.listed_keys > 0),
        row_count_(pass.item.rows()),
        has_few_rows_(row_count_ <= kFewRows && !pass.is_batch_invariant),
        dim_(padded(pass.problem.dims.head_dim)),
        v_dim_(padded(pass.problem.dims.v_dim)),
        q_{workspace.q, dim_},
        k_{workspace.k_rows, dim_},
        k_transposed_{workspace.k_or_v, kBlockKeys},
        v_{workspace.k_or_v, v_dim_},
        scores_{workspace.scores, kBlockKeys},
        values_{sums.values, v_dim_},
        states_(sums.states) {}

  void run() {
    start_rows();
    for (int first = pass_.keys.begin; first < pass_.keys.end; first += kBlockKeys) {
      const KeyRange block{first, core::lesser(first + kBlockKeys, pass_.keys.end)};
      loader_.locate_block(first + kBlockKeys);
      if (has_few_rows_) {
        score_few_rows(block);
      } else {
        score_many_rows(block);
      }
      for_each_strip(block, [&](int first_row, int rows, KeyRange keys) {
        for (int row = first_row; row < first_row + rows; ++row) weigh(row, keys, make_logits(row, keys));
      });
      // With few rows, short turns of loading and arithmetic keep the prefetches flowing.
      const int turn = has_few_rows_ ? 16 : kBlockKeys;
      for (int key = block.begin; key < block.end; key += turn) {
        add_values({key, core::lesser(key + turn, block.end)}, scores_.from(0, key - block.begin));
      }
    }
  }

 private:
  void start_rows() {
    const core::WorkItem& item = pass_.item;
    const float k_scale = pass_.source.k_scale.at(item.request.index, item.kv_head);
    for (int row = 0; row < row_count_; ++row) {
      const int token = item.first_token + row / item.heads;
      const int head = item.first_head + row % item.heads;
      const float q_scale = core::scale_of_query(pass_.problem, item.request.index, item.kv_head, head);
      rows_[row] = {core::RowScore::of(pass_.problem.score, item.request, token, head, q_scale * k_scale),
                    pass_.problem.dims.listed_keys > 0 ? item.keys : core::keys_in_window(item.request, token), token,
                    core::RowBias::of(pass_.problem.score.bias, item.request, token, head)};
      loader_.query(token, head, q_.from(row));
      states_[row] = core::SoftmaxState::empty();
    }
    std::memset(values_.data, 0, sizeof(float) * row_count_ * v_dim_);
  }

  // Calls visit(first row, rows, keys) for the strips that may see some of `keys`, less those past the strip's bounds.
  template <class Visit>
  void for_each_strip(KeyRange keys, Visit visit) const {
    for (int first = 0; first < row_count_; first += kStripRows) {
      const int rows = core::lesser(kStripRows, row_count_ - first);
      const int end = core::lesser(keys.end, rows_[first + rows - 1].window.end);
      if (end > core::greater(keys.begin, rows_[first].window.begin)) visit(first, rows, KeyRange{keys.begin, end});
    }
  }

  // A vector's worth of keys. Loading keys prefetches their values, and loading values the next block's keys.
  void load_keys(int first, int end) const {
    const int count = core::lesser(kLanes, end - first);
    loader_.keys({first, first + count}, k_);
    loader_.prefetch_values({first, first + count});
    if (count < kLanes) std::memset(k_.row(count), 0, sizeof(float) * (kLanes - count) * dim_);
  }

  void score_few_rows(KeyRange block) const {
    for (int column = 0; column < block.size(); column += kLanes) {
      load_keys(block.begin + column, block.end);
      for (int row = 0; row < row_count_; ++row) store(scores_.row(row) + column, dot_with_rows(q_.row(row), k_, dim_));
    }
  }

  void score_many_rows(KeyRange block) const {
    for (int column = 0; column < block.size(); column += kLanes) {
      load_keys(block.begin + column, block.end);
      transpose_rows(k_, k_transposed_.from(0, column), dim_);
    }
    for_each_strip(block, [&](int first_row, int rows, KeyRange keys) {
      multiply_strip<Write::kAssign>(q_.from(first_row), k_transposed_, scores_.from(first_row), rows,
                                     pass_.problem.dims.head_dim, keys.size());
    });
  }

  bool sees(const Row& row, int key) const {
    return row.window.contains(key) && loader_.has_key(key) &&
           (pass_.lookup.mask == nullptr || core::mask_allows(pass_.lookup, pass_.item.request, row.token, key));
  }

  // Turns a row of S into logits, -inf where hidden, and returns the largest that is not NaN.
  float make_logits(int index, KeyRange keys) const {
    const Row row = rows_[index];
    const float soft_cap = pass_.problem.score.soft_cap;
    const core::BiasView& bias = pass_.problem.score.bias;
    const bool is_linear = core::RowScore::is_linear(pass_.problem.score);
    const KeyRange seen{row.window.begin, core::lesser(row.window.end, keys.end)};
    float* scores = scores_.row(index);
    Floats largest = splat(-kInfinity);
    for (int column = 0; column < keys.size(); column += kLanes) {
      const int first_key = keys.begin + column;
      Floats logits = load(scores + column);
      if (is_linear) {
        logits *= row.score.linear_factor();
      } else {
        const Floats distances = __builtin_convertvector(lane_numbers() + (first_key - row.score.alibi_origin), Floats);
        logits = row.score.biased(logits, distances);
        for (int lane = 0; bias && lane < kLanes; ++lane) logits[lane] += row.bias.at(bias, first_key + lane);
        logits = row.score.capped_base2(logits, soft_cap, [](Floats x) { return tanh(x); });
      }
      if (has_gaps_ || !seen.covers(first_key, kLanes)) {
        std::uint32_t visible = 0;
        const int end = core::lesser(first_key + kLanes, seen.end);
        for (int key = first_key; key < end; ++key) visible |= std::uint32_t{sees(row, key)} << (key - first_key);
        logits = (visible & (Words{} + 1) << lane_numbers()) != 0 ? logits : splat(-kInfinity);
      }
      largest = larger(logits, largest);
      store(scores + column, logits);
    }
    return largest_lane(largest);
  }

  // Turns a row of logits into P.
  void weigh(int row, KeyRange keys, float largest) const {
    core::SoftmaxState state = states_[row];
    if (largest > state.reference) {
      const float factor = state.raise_to(largest);
      float* values = values_.row(row);
      for (int column = 0; column < v_dim_; column += kLanes) store(values + column, load(values + column) * factor);
    }
    const float reference = core::finite_reference(state.reference);
    float* scores = scores_.row(row);
    Floats sum{};
    for (int column = 0; column < keys.size(); column += kLanes) {
      const Floats weights = power_of_two(load(scores + column) - reference);
      sum += weights;
      store(scores + column, weights);
    }
    state.sum += sum_of_lanes(sum);
    states_[row] = state;
  }

  void add_values(KeyRange keys, Matrix weights) const {
    loader_.values(keys, v_);
    loader_.prefetch_keys({keys.begin + kBlockKeys, keys.end + kBlockKeys});
    const core::WorkItem& item = pass_.item;
    // Or what lies before the windows would choose between the two orders below.
    const int unseen = core::clamped(rows_[0].window.begin - keys.begin, 0, keys.size());
    std::memset(v_.data, 0, sizeof(float) * unseen * v_dim_);
    const KeyRange common = core::keys_of_all(item.request, item.first_token, item.tokens);
    const bool hides_none = !has_gaps_ && common.covers(keys.begin, keys.size());
    if (hides_none || values_are_finite(keys.size())) {
      for_each_strip(keys, [&](int first_row, int rows, KeyRange seen) {
        multiply_strip<Write::kAdd>(weights.from(first_row), v_, values_.from(first_row), rows, seen.size(), v_dim_);
      });
      return;
    }
    // A weight of zero does not hide NaN or infinity.
    for (int row = 0; row < row_count_; ++row) {
      for (int nth = 0; nth < keys.size(); ++nth) {
        if (!sees(rows_[row], keys.begin + nth)) continue;
        multiply_strip<Write::kAdd>(weights.from(row, nth), v_.from(nth), values_.from(row), 1, 1, v_dim_);
      }
    }
  }

  bool values_are_finite(int count) const {
    Ints strays{};
    for (int index = 0; index < count * v_dim_; index += kLanes) strays |= load(v_.data + index) * 0 != 0;
    return sum_of_lanes(__builtin_convertvector(strays, Floats)) == 0;
  }

  const Pass& pass_;
  Loader loader_;
  bool has_gaps_;  // in what a row sees of its window
  int row_count_;
  bool has_few_rows_;  // and so sums in another order
  int dim_;
  int v_dim_;
  Matrix q_;
  Matrix k_;
  Matrix k_transposed_;
  Matrix v_;
  Matrix scores_;
  Matrix values_;
  core::SoftmaxState* states_;
  std::array<Row, kTileRows> rows_;
};

[[gnu::flatten]] void attend_entry(const Pass& pass, const Workspace& workspace, const Sums& sums) {
  PassRunner(pass, workspace, sums).run();
}

}  // namespace
}  // namespace RAPT_ISA

const Kernel RAPT_KERNEL = {RAPT_ISA_NAME, RAPT_ISA::attend_entry, RAPT_ISA::widen};

}  // namespace rapt::cpu
