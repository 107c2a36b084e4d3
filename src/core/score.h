// From a dot product to a logit, and from a row's final state to its result.
#pragma once

#include "core/problem.h"
#include "core/softmax.h"

namespace rapt::core {

// Without a cap, ALiBi by row differs from ALiBi by position by a constant per row. Logits use the position, which
// keeps those that matter small and so exact, and the constant joins at the end.
RAPT_HOST_DEVICE bool alibi_counts_from_row(const ScoreView& score) { return score.alibi_by_row && score.soft_cap > 0; }

RAPT_HOST_DEVICE float temperature(const ScoreView& score, int position) {
  if (score.temperature_length <= 0 || position <= score.temperature_length) return 1;
  return logarithm2(static_cast<float>(position)) / logarithm2(static_cast<float>(score.temperature_length));
}

// Good to 4e-6. The GPU's own instruction is off by 5e-4, which a cap of 50 would turn into percents of a probability.
RAPT_HOST_DEVICE float hyperbolic_tangent(float x) {
  const float near_zero = x - x * x * x * (1.F / 3);
  const float elsewhere = 1 - 2 * reciprocal(power_of_two(2 * kLog2E * x) + 1);
  return fabsf(x) < 0.06F ? near_zero : elsewhere;
}

RAPT_HOST_DEVICE float scale_of_query(const Problem& problem, int request, int kv_head, int head) {
  return problem.q_scale.at(request, problem.q_scale_is_per_query_head ? head : kv_head);
}

// One query row's bias by distance.
struct RowBias {
  const char* row;
  int position;

  static RAPT_HOST_DEVICE RowBias of(const BiasView& bias, const Request& request, int token, int head) {
    return {bias.rows.row(request.q_begin + token, head), request.position(token)};
  }

  RAPT_HOST_DEVICE float at(const BiasView& bias, int key) const {
    return bias.covers(position - key) ? load_wide_number(row, bias.dtype, position - key) : 0;
  }
};

// The score rule of one query row against one source of keys.
struct RowScore {
  float dot_scale;
  float slope;
  int alibi_origin;
  float to_base2;  // with the temperature

  static RAPT_HOST_DEVICE RowScore of(const ScoreView& score, const Request& request, int token, int head,
                                      float k_scale) {
    const int position = request.position(token);
    return {score.scale * k_scale, score.alibi_slopes ? score.alibi_slopes[head] : 0,
            alibi_counts_from_row(score) ? token : position, kLog2E * temperature(score, position)};
  }

  // Where this holds, logit = dot * linear_factor().
  static RAPT_HOST_DEVICE bool is_linear(const ScoreView& score) { return is_linear_beyond_bias(score) && !score.bias; }
  static RAPT_HOST_DEVICE bool is_linear_beyond_bias(const ScoreView& score) {
    return score.soft_cap <= 0 && !score.alibi_slopes;
  }
  RAPT_HOST_DEVICE float linear_factor() const { return dot_scale * to_base2; }

  // The two halves of `logit`, for callers with a vector tanh to put between them.
  template <class Float>
  RAPT_HOST_DEVICE Float biased(Float dot, Float key_minus_origin) const {
    return dot * dot_scale + key_minus_origin * slope;
  }
  template <class Float, class Tanh>
  RAPT_HOST_DEVICE Float capped_base2(Float x, float soft_cap, Tanh tanh) const {
    return soft_cap > 0 ? tanh(x * (1 / soft_cap)) * (soft_cap * to_base2) : x * to_base2;
  }

  RAPT_HOST_DEVICE float logit(float dot, int key, float soft_cap, float bias = -0.F) const {
    return capped_base2(biased(dot, static_cast<float>(key - alibi_origin)) + bias, soft_cap,
                        [](float x) { return hyperbolic_tangent(x); });
  }
};

// RoPE's angle per position for channels `pair` and `pair + dim / 2`, in whole turns.
RAPT_HOST_DEVICE double rope_frequency(const ScoreView& score, int pair, int dim) {
  constexpr double kTurn = 6.283185307179586;
  return exp2(score.rope_log2_theta * -2 * pair / dim) / (score.rope_scale * kTurn);
}

// The angle as -0.5 to 0.5 turns. Whole turns go in double precision: in float, position 10^5 is off by 0.006 radians.
RAPT_HOST_DEVICE float rope_turns(double frequency, int position) {
  const double turns = frequency * position;
  return static_cast<float>(turns - rint(turns));
}

struct RowResult {
  float factor;  // for the accumulator
  float lse;     // as the caller wants it
};

// What joins a row after its keys, and so once however those were split.
struct RowEnding {
  float sink;       // as the caller gave it; -inf for none
  float shift;      // what the logits lack, in base 2
  float sum_extra;  // NaN for a faulty request, else 0

  static RAPT_HOST_DEVICE RowEnding of(const ScoreView& score, const Request& request, int token, int head) {
    RowEnding ending{score.sinks ? score.sinks[head] : -kInfinity, 0, request.fault ? kNaN : 0};
    if (score.alibi_by_row && !alibi_counts_from_row(score) && score.alibi_slopes) {
      const int position = request.position(token);
      ending.shift =
          score.alibi_slopes[head] * static_cast<float>(position - token) * kLog2E * temperature(score, position);
    }
    return ending;
  }

  // `state` covers all the row's keys.
  RAPT_HOST_DEVICE RowResult finish(const OutputView& out, SoftmaxState state) const {
    const SoftmaxState own{sink * kLog2E - shift, 1};
    const float factor = state.raise_to(own.reference);
    state.absorb(own);
    state.sum += sum_extra;
    const float lse = state.sum == 0 ? out.empty_lse : (state.log2_sum() + shift) * out.lse_factor;
    // A sink that is too large for base 2 outweighs every key, and is the LSE.
    const bool is_outweighed = own.reference == kInfinity;
    return {is_outweighed ? sum_extra : factor * state.normaliser(),
            is_outweighed ? sink * (kLog2E * out.lse_factor) + sum_extra : lse};
  }
};

// Whether `finish_row` leaves a sound request's rows with their normaliser, and has nothing to store.
RAPT_HOST_DEVICE bool rows_only_normalise(const Problem& problem) {
  return !problem.score.sinks && problem.out.lse == nullptr;
}

RAPT_HOST_DEVICE RowResult finish_row(const Problem& problem, const Request& request, int token, int head,
                                      SoftmaxState state) {
  return RowEnding::of(problem.score, request, token, head).finish(problem.out, state);
}

// The LSE, and with lists of keys the largest logit, which must then be the state's reference. `lse` has the sink.
RAPT_HOST_DEVICE void store_statistics(const Problem& problem, const Request& request, int token, int head,
                                       SoftmaxState state, float lse) {
  const OutputView& out = problem.out;
  const SparseView& sparse = problem.sparse;
  const int row = request.q_begin + token;
  const float of_keys = RowEnding{-kInfinity, 0, request.fault ? kNaN : 0}.finish(out, state).lse;
  if (out.lse != nullptr) out.lse_at(row, head) = sparse.lse_is_without_sinks ? of_keys : lse;
  if (sparse.max_logits != nullptr) {
    sparse.max_logits[row * sparse.max_row_stride + head * sparse.max_head_stride] =
        request.fault || is_nan(state.sum) ? kNaN : state.reference * out.lse_factor;
  }
}

}  // namespace rapt::core
