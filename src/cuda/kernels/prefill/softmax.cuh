// A consumer thread's share of the softmax: rows g and g + 8 of its warp's 16, and columns 2c and 2c + 1 of every 8.
#pragma once

#include "cuda/kernels/prefill/shared.cuh"
#include "cuda/parts/row_rule.cuh"

namespace rapt::gpu::prefill {

template <class C>
class Softmax {
 public:
  using Scores = float[C::kStepKeys / 2];

  __device__ Softmax(const core::Problem& problem, const core::Lookup& lookup, const Job& job)
      : problem_(problem), lookup_(lookup), job_(job) {}

  // Turns the dot products of each step in turn into probabilities.
  __device__ __forceinline__ void step(Scores& s, int index) {
    must_rescale_ = false;
    if (index >= plain_end_) apply_rules(s, index);
    raise_references(s);

    float scale[2], offset[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      scale[r] = scale_[r];
      offset[r] = kProbabilityBias<C::kType> - core::finite_reference(states_[r].reference);
    }
    if (is_huge_) {
      for_each(
          s, [&](float& x, int r, int) { x = __fmul_rn(x, scale[r]) - core::finite_reference(states_[r].reference); });
      scale[0] = scale[1] = 1;
      offset[0] = offset[1] = kProbabilityBias<C::kType>;
    }
    for_each(s, [&](float& x, int r, int) {
      x = core::power_of_two(fmaf(x, scale[r], offset[r]));
      states_[r].sum += x;
    });
  }

  // Brings the output of all earlier steps to the terms of the last one.
  __device__ __forceinline__ void rescale(float (&o)[C::kVDim / 2]) const {
    if (!must_rescale_) return;
#pragma unroll
    for (int i = 0; i < C::kVDim / 2; ++i) o[i] *= factor_[i / 2 % 2];
  }

  __device__ __forceinline__ core::SoftmaxState final_state(int r) const {
    return {states_[r].reference, sum_of_lanes<1, 2>(states_[r].sum) * kProbabilityUnbias<C::kType>};
  }

  // From the accumulators to values under `final_state`.
  __device__ float output_unit() const { return v_unit(job_.source_of(job_.steps - 1)) * kProbabilityUnbias<C::kType>; }

 private:
  // References follow the maxima only when one has grown by this much, so that most steps rescale nothing.
  static constexpr float kSlack = 4;
  // Up to here, the rounding of the reference that a fused multiply-add leaves in the exponent does no harm.
  static constexpr float kHuge = 1024;

  template <class Visit>
  static __device__ __forceinline__ void for_each(Scores& s, Visit visit) {
#pragma unroll
    for (int i = 0; i < C::kStepKeys / 2; ++i) visit(s[i], i / 2 % 2, i / 4 * 8 + i % 2);
  }

  __device__ const core::SourceView& view(Source source) const {
    return source == kCached ? problem_.cached : problem_.fresh;
  }
  __device__ float v_unit(Source source) const { return accumulator_unit(view(source), job_.item); }

  // Everything that a step in the middle of a plain row does without.
  __device__ __forceinline__ void apply_rules(Scores& s, int index) {
    const core::Item& item = job_.item;
    const core::Request& request = item.request;
    const Source source = job_.source_of(index);
    if (index > 0 && index == job_.cached_steps) {
      factor_[0] = factor_[1] = v_unit(kCached) / v_unit(kFresh);
      must_rescale_ = true;
    }
    const Place place = Place::own();
    const auto row = [&](int r) { return RowIndex::of(item, place.first_row + 8 * r); };
    const int first_key = job_.first_key_of<C>(index);
    const int own_key = first_key + 2 * (place.thread % 4);
    const int end = job_.keys[source].end;
    const float k_scale = view(source).k_scale.at(item.request_index, item.kv_head);
    const auto row_score = [&](int r) {
      return core::RowScore::of(problem_.score, request, row(r).token, row(r).head, k_scale);
    };

    // A scale that is not positive would turn the order of the dot products round.
    if (core::RowScore::is_linear(problem_.score) && problem_.score.scale * k_scale > 0) {
      scale_[0] = scale_[1] = problem_.score.scale * k_scale * core::kLog2E;
      if (problem_.score.temperature_length > 0)
        scale_[0] = row_score(0).linear_factor(), scale_[1] = row_score(1).linear_factor();
      const core::KeyRange plain = unmasked_keys(lookup_, item);
      if (first_key >= plain.begin) plain_end_ = index + (min(plain.end, end) - first_key) / C::kStepKeys;
      if (index < plain_end_) return;
    } else {
      scale_[0] = scale_[1] = 1;
      const core::RowScore scores[] = {row_score(0), row_score(1)};
      const auto transform = [&](float cap) {
        for_each(s, [&](float& x, int r, int column) { x = scores[r].logit(x, own_key + column, cap); });
      };
      // Decided once here, and not once per score.
      if (const float cap = problem_.score.soft_cap; cap > 0) {
        transform(cap);
      } else {
        transform(0);
      }
    }

    int tokens[2], low[2], high[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      tokens[r] = row(r).token;
      const core::KeyRange window = core::keys_in_window(lookup_, request, tokens[r]);
      low[r] = window.begin - own_key;
      high[r] = min(window.end, end) - own_key;
    }
    const auto hide_where = [&](auto is_hidden) {
      for_each(s, [&](float& x, int r, int column) { x = is_hidden(r, column) ? -core::kInfinity : x; });
    };
    if (__any_sync(kAllLanes, min(high[0], high[1]) < C::kStepKeys - 6)) {
      hide_where([&](int r, int column) { return column >= high[r]; });
    }
    if (__any_sync(kAllLanes, max(low[0], low[1]) > 0)) hide_where([&](int r, int column) { return column < low[r]; });
    if (lookup_.mask == nullptr || (lookup_.mask_is_fresh_only && source == kCached)) return;

    uint32_t allowed[2] = {};
#pragma unroll 2
    for (int bit = 0; bit < C::kStepKeys / 4; ++bit) {
      const int key = min(own_key + bit / 2 * 8 + bit % 2, end - 1);
#pragma unroll
      for (int r = 0; r < 2; ++r) allowed[r] |= uint32_t{core::mask_allows(lookup_, request, tokens[r], key)} << bit;
    }
    hide_where([&](int r, int column) { return (allowed[r] >> (column / 8 * 2 + column % 2) & 1) == 0; });
  }

  __device__ __forceinline__ void raise_references(Scores& s) {
    float largest[4] = {s[0], s[1], s[2], s[3]};
#pragma unroll
    for (int i = 4; i < C::kStepKeys / 2; ++i) largest[i % 4] = fmaxf(largest[i % 4], s[i]);
    const float logit[2] = {fmaxf(largest[0], largest[1]) * scale_[0], fmaxf(largest[2], largest[3]) * scale_[1]};
    const auto has_outgrown = [&](int r) { return logit[r] > states_[r].reference + kSlack; };
    if (!__any_sync(kAllLanes, has_outgrown(0) || has_outgrown(1))) return;
    bool is_huge = false;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      factor_[r] = states_[r].raise_to(max_of_lanes<1, 2>(logit[r])) * (must_rescale_ ? factor_[r] : 1);
      is_huge |= fabsf(core::finite_reference(states_[r].reference)) > kHuge;
    }
    is_huge_ = __any_sync(kAllLanes, is_huge);
    must_rescale_ = true;
  }

  const core::Problem& problem_;
  const core::Lookup& lookup_;
  const Job& job_;
  int plain_end_ = 0;  // before this step, every row sees every key with the present linear score
  float scale_[2];     // from what `apply_rules` leaves to a logit
  float factor_[2] = {1, 1};
  bool must_rescale_ = false;
  bool is_huge_ = false;
  core::SoftmaxState states_[2] = {core::SoftmaxState::empty(), core::SoftmaxState::empty()};
};

}  // namespace rapt::gpu::prefill
