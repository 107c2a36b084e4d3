// A consumer thread's share of the softmax: rows g and g + 8 of its warp's 16, and columns 2c and 2c + 1 of every 8.
//
// Most steps look for no maximum. They take exponentials against the references that the rows have, and only if a sum
// shows that a row has outgrown its reference is the step done again, from the scores, which are still there.
#pragma once

#include "cuda/parts/team.cuh"
#include "cuda/parts/tile/job.cuh"
#include "cuda/ptx/matrix.cuh"

namespace rapt::gpu::tile {

template <class C>
class Softmax {
 public:
  using Scores = float[C::kStepKeys / 2];
  using Probabilities = uint32_t[C::kStepKeys / 4];  // laid out as the next product's first operand

  __device__ Softmax(const AttentionParams& params, const core::Lookup& lookup, const Job& job)
      : params_(params), lookup_(lookup), job_(job) {}

  // What can be done for a step while its products are in flight.
  __device__ __forceinline__ void prepare(int index) {
    changes_unit_ = false;
    visible_[0] = visible_[1] = 0;
    if (index < plain_end_) return;
    const Segment& segment = job_.segment_of(index);
    changes_unit_ = index > 0 && index == job_.cached_steps && job_.segments[kCached].v_unit != segment.v_unit;
    plain_end_ = index >= segment.plain_steps.begin ? segment.plain_steps.end : 0;
    scale_[0] = scale_[1] = segment.linear_scale == 0 ? 1 : segment.linear_scale;
    const Place place = Place::own();
    const auto token = [&](int r) { return job_.row(params_.tiling, place.first_row + 8 * r).token; };
    if (score().temperature_length > 0 && segment.linear_scale != 0) {
#pragma unroll
      for (int r = 0; r < 2; ++r) scale_[r] *= core::temperature(score(), job_.item.request.position(token(r)));
    }
    if (index < plain_end_) return;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      visible_[r] = entries_within(core::keys_in_window(lookup_, job_.item.request, token(r)), segment.end,
                                   own_key(segment, index, place));
    }
  }

  // Of a step that has been prepared: whether every row sees every key.
  __device__ bool is_plain(int index) const { return index < plain_end_; }

  // rescale(factors) must apply to the two rows' outputs of all earlier steps.
  template <bool kIsFirst, class Rescale>
  __device__ __forceinline__ void step(Probabilities& p, Scores& s, int index, Rescale rescale) {
    if (index >= plain_end_) apply_rules(s, index);
    if (!kIsFirst && __builtin_expect(changes_unit_, false)) {
      const float factor = job_.segments[kCached].v_unit / job_.segments[kFresh].v_unit;
      rescale({factor, factor});
    }
    float sums[2];
    bool has_outgrown[2] = {true, true};
    if constexpr (!kIsFirst) {
      exponentiate(p, s, sums, scale_, offsets_);
#pragma unroll
      for (int r = 0; r < 2; ++r) has_outgrown[r] = !(sums[r] <= kLargestSum);
    }
    if (kIsFirst || __builtin_expect(__any_sync(kAllLanes, has_outgrown[0] || has_outgrown[1]), false)) {
      float factors[2];
      raise_and_exponentiate(p, s, sums, factors, has_outgrown);
      if constexpr (!kIsFirst) rescale(factors);
    }
#pragma unroll
    for (int r = 0; r < 2; ++r) states_[r].sum += sums[r];
  }

  __device__ core::SoftmaxState final_state(int r) const {
    return {states_[r].reference, sum_of_lanes<1, 2>(states_[r].sum) * kProbabilityUnbias<C::kType>};
  }

  // From the accumulators to values under `final_state`.
  __device__ float output_unit() const { return job_.segment_of(job_.steps - 1).v_unit * kProbabilityUnbias<C::kType>; }

 private:
  static constexpr float kLargestSum = 128 / kProbabilityUnbias<C::kType>;
  // Up to here, the rounding of the reference that a fused multiply-add leaves in the exponent does no harm.
  static constexpr float kHuge = 1024;

  // `entry` counts a row's scores in this thread.
  template <class Visit>
  static __device__ __forceinline__ void for_each(Scores& s, Visit visit) {
#pragma unroll
    for (int i = 0; i < C::kStepKeys / 2; ++i) visit(s[i], i / 2 % 2, i / 4 * 2 + i % 2);
  }

  __device__ const core::ScoreView& score() const { return params_.problem.score; }

  static __device__ int own_key(const Segment& segment, int index, Place place) {
    return segment.key_of_step_0 + index * C::kStepKeys + 2 * (place.thread % 4);
  }

  __device__ __forceinline__ void apply_rules(Scores& s, int index) {
    if (__builtin_expect(job_.segment_of(index).linear_scale == 0 || lookup_.mask != nullptr, false))
      apply_rare_rules(s, index);
    for_each(s, [&](float& x, int r, int entry) { x = (visible_[r] >> entry & 1) != 0 ? x : -core::kInfinity; });
  }

  __device__ __forceinline__ void apply_rare_rules(Scores& s, int index) {
    const Segment& segment = job_.segment_of(index);
    const core::Request& request = job_.item.request;
    const Place place = Place::own();
    const int first_key = own_key(segment, index, place);
    const RowIndex rows[] = {RowIndex::of(job_.item, place.first_row), RowIndex::of(job_.item, place.first_row + 8)};
    if (segment.linear_scale == 0) {
      const auto row_score = [&](RowIndex row) {
        return core::RowScore::of(score(), request, row.token, row.head, segment.k_scale);
      };
      const core::RowScore scores[] = {row_score(rows[0]), row_score(rows[1])};
      const auto transform = [&](float cap) {
        for_each(s, [&](float& x, int r, int entry) { x = scores[r].logit(x, first_key + column_of(entry), cap); });
      };
      // Decided once here, and not once per score.
      if (const float cap = score().soft_cap; cap > 0) {
        transform(cap);
      } else {
        transform(0);
      }
    }
    if (lookup_.mask == nullptr) return;
    apply_mask<C::kStepKeys>(visible_, lookup_, request, {rows[0].token, rows[1].token}, first_key, segment.end);
  }

  static __device__ __forceinline__ void exponentiate(Probabilities& p, const Scores& s, float (&sums)[2],
                                                      const float (&scales)[2], const float (&offsets)[2]) {
#pragma unroll
    for (int i = 0; i < C::kStepKeys / 4; ++i) {
      const float low = core::power_of_two(fmaf(s[2 * i], scales[i % 2], offsets[i % 2]));
      const float high = core::power_of_two(fmaf(s[2 * i + 1], scales[i % 2], offsets[i % 2]));
      sums[i % 2] = (i < 2 ? low : sums[i % 2] + low) + high;
      p[i] = ptx::pack<C::kType>(low, high);
    }
  }

  // Each row decides for itself, so its bits do not depend on its neighbours, which may be padding.
  __device__ __forceinline__ void raise_and_exponentiate(Probabilities& p, Scores& s, float (&sums)[2],
                                                         float (&factors)[2], const bool (&has_outgrown)[2]) {
    float largest[4] = {s[0], s[1], s[2], s[3]};
#pragma unroll
    for (int i = 4; i < C::kStepKeys / 2; ++i) largest[i % 4] = fmaxf(largest[i % 4], s[i]);
    float scales[2], offsets[2], references[2];
    bool is_huge[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const float logit = max_of_lanes<1, 2>(fmaxf(largest[2 * r], largest[2 * r + 1]) * scale_[r]);
      const bool raises = (__ballot_sync(kAllLanes, has_outgrown[r]) >> (lane_index() & ~3) & 0xF) != 0;
      factors[r] = states_[r].raise_to(raises ? logit : -core::kInfinity);
      references[r] = core::finite_reference(states_[r].reference);
      is_huge[r] = fabsf(references[r]) > kHuge;
      scales[r] = is_huge[r] ? 1 : scale_[r];
      offsets[r] = kProbabilityBias<C::kType> - (is_huge[r] ? 0 : references[r]);
      // NaN brings the next step here again.
      offsets_[r] = is_huge[r] || states_[r].reference == -core::kInfinity ? core::kNaN : offsets[r];
    }
    if (__builtin_expect(is_huge[0] || is_huge[1], false)) {
      for_each(s, [&](float& x, int r, int) { x = is_huge[r] ? __fmul_rn(x, scale_[r]) - references[r] : x; });
    }
    exponentiate(p, s, sums, scales, offsets);
  }

  const AttentionParams& params_;
  const core::Lookup& lookup_;
  const Job& job_;
  int plain_end_ = 0;    // before this step, every row sees every key with the present linear score
  uint32_t visible_[2];  // by entry, in a step that is not plain
  float scale_[2] = {};  // from what `apply_rules` leaves to a logit
  float offsets_[2] = {};
  bool changes_unit_ = false;
  core::SoftmaxState states_[2] = {core::SoftmaxState::empty(), core::SoftmaxState::empty()};
};

}  // namespace rapt::gpu::tile
