// A consumer thread's share of the softmax: rows g and g + 8 of its warp's 16, and columns 2c and 2c + 1 of every 8.
//
// Most steps look for no maximum. They take exponentials against the references that the rows have, and only if a sum
// shows that a row has outgrown its reference is the step done again, from the scores, which are still there.
// bfloat16 has the range to begin from its first key's logit, so most of its rows never look for one.
#pragma once

#include <cfloat>

#include "cuda/common/accumulators.cuh"
#include "cuda/common/job.cuh"
#include "cuda/common/long_sums.cuh"
#include "cuda/common/scheduler.cuh"
#include "cuda/ptx/matrix.cuh"
#include "cuda/ptx/wgmma.cuh"

namespace rapt::gpu::tile {

// By a whole warp. FP8 caches come with scales in tensors, which only the device can find to be positive.
template <class C>
__device__ __forceinline__ bool takes_simple_form(const AttentionParams& params, const SchedulerState& scheduler) {
  if (!C::kHasFp8Cache) return is_simple(params, scheduler);
  const core::Problem& problem = params.problem;
  bool may = params.has_scales_by_head && scheduler.assignment.lookup.mask == nullptr && !problem.trace;
  if (problem.cached.k_scale.per_head != nullptr || problem.q_scale.per_head != nullptr) ptx::griddepcontrol_wait();
#pragma unroll 1
  for (int head = lane_index(); head < problem.dims.q_heads; head += kWarpSize) {
    const int kv_head = head / problem.dims.group;
    may &= problem.score.scale * problem.cached.k_scale.at(0, kv_head) > 0;
    if (C::kHasFp8Queries) may &= core::scale_of_query(problem, 0, kv_head, head) > 0;
  }
  return __all_sync(kAllLanes, may);
}

template <class C, bool kIsSimple, int kEarlyPairs = 0>
class Softmax {
 public:
  using Scores = float[C::kKvBlockKeys / 2];
  using Probabilities = uint32_t[C::kKvBlockKeys / 4];  // laid out as the next product's first operand

  __device__ Softmax(const AttentionParams& params, const core::Lookup& lookup, const Job& job)
      : params_(params), lookup_(lookup), job_(job) {}

  // They lead from the two rows of Q to their real values.
  __device__ void take_query_units(float2 units) { query_units_ = ptx::pack<DType::kBFloat16>(units.x, units.y); }

  // Before a job's first step is prepared.
  __device__ __forceinline__ void start() {
    if constexpr (kIsSimple && !kHasOneScale) set_scales(linear_scale(0));
  }

  // What can be done for a step before its scores are there.
  __device__ __forceinline__ void prepare(int index) {
    changes_unit_ = is_narrow_ = false;
    visible_[0] = visible_[1] = ~0U;
    if (index < plain_end_) return;
    const Segment segment = job_.segment_of(index);
    plain_end_ = index >= segment.unmasked_steps.begin ? segment.unmasked_steps.end : 0;
    if constexpr (C::kRescalesAtCheckpoints) stop_at_checkpoints(index);
    const Place place = Place::own();
    if constexpr (!kIsSimple) prepare_scales(index, place);
    if (C::kHasLists || index < plain_end_) return;
    const auto window = core::Window::of(job_.item.request, job_.item.first_token);
    const bool has_blocks = job_.item.request.has_blocks();
    const auto token = [&](int r) { return params_.tiling.by_tile_heads.quotient(place.first_row + 8 * r); };
#pragma unroll
    for (int r = 0; r < 2; ++r)
      visible_[r] = entries_within(window.after(token(r)), segment.end, own_key(segment, index, place));
#pragma unroll 1
    for (int r = has_blocks ? 0 : 2; r < 2; ++r) {
      const core::KeyRange keys =
          core::with_blocks(job_.item.request, job_.item.first_token + token(r), window.after(token(r)));
      visible_[0] = visible_[1], visible_[1] = entries_within(keys, segment.end, own_key(segment, index, place));
    }
    if constexpr (kEarlyPairs > 0) is_narrow_ = __all_sync(kAllLanes, (visible_[0] | visible_[1]) >> kEarlyPairs == 0);
  }

  // Whether every row sees every key, with a linear score. Exact for the step last prepared; a later one may be plain
  // although this says no.
  __device__ bool is_plain(int index) const { return index < plain_end_; }

  __device__ __forceinline__ void apply_rules(Scores& s, int index) {
    if (is_plain(index)) return;
    if constexpr (!kIsSimple) apply_rare_rules(s, index);
    if constexpr (C::kHasLists) return;
    for_each(s, [&](float& x, int r, int entry) { x = (visible_[r] >> entry & 1) != 0 ? x : -core::kInfinity; });
  }

  // After the rules, for the places of a step of 64 whose bits are set.
  __device__ __forceinline__ void keep_only(Scores& s, uint2 listed) const {
    const uint32_t own = ptx::thread_index() % 4 * 2, bits[] = {listed.x >> own, listed.y >> own};
    for_each(s, [&](float& x, int, int entry) {
      x = (bits[column_of(entry) / 32] & 1U << column_of(entry) % 32) != 0 ? x : -core::kInfinity;
    });
  }

  // The first kEarlyPairs probabilities, after the rules. `p` is still being read until free_probabilities() returns.
  template <class Free>
  __device__ __forceinline__ void start_step(Probabilities& p, const Scores& s, bool is_first,
                                             Free free_probabilities) {
    if constexpr (kEarlyPairs == 0) {
      free_probabilities();
    } else {
      if (kGuessesReference && is_first) guess_references(s);
      uint32_t early[kEarlyPairs];
      if (kGuessesReference || !is_first) {
        exponentiate<0, kEarlyPairs>(early, s, early_sums_, {scale(0), scale(1)}, offsets_);
        ptx::pin(early), ptx::pin(early_sums_);
      } else {
        ptx::clear(early);
      }
      free_probabilities();
#pragma unroll
      for (int i = 0; i < kEarlyPairs; ++i) p[i] = early[i];
    }
  }

  // rescale(factors), which comes once at most, must apply to the two rows' outputs of all earlier steps.
  template <class Rescale>
  __device__ __forceinline__ void step(Probabilities& p, Scores& s, bool is_first, Rescale rescale) {
    if (kGuessesReference && kEarlyPairs == 0 && is_first) guess_references(s);
    if constexpr (C::kHasLists) for_each(s, [&](float x, int r, int) { largest_[r] = fmaxf(largest_[r], x); });
    float sums[2] = {early_sums_[0], early_sums_[1]};
    bool has_outgrown[2] = {true, true};
    if (kGuessesReference || !is_first) {
      if (kEarlyPairs > 0 && is_narrow_) {
#pragma unroll
        for (int i = kEarlyPairs; i < kPairs; ++i) p[i] = 0;
      } else {
        exponentiate<kEarlyPairs, kPairs>(p, s, sums, {scale(0), scale(1)}, offsets_);
      }
#pragma unroll
      for (int r = 0; r < 2; ++r) has_outgrown[r] = !(sums[r] <= kLargestSum);
      if (is_first) {
        // Inside a chunk the guess does not count, as a row has none if its tile begins earlier.
        const bool may_guess = !job_.item.begins_inside_chunk;
#pragma unroll
        for (int r = 0; r < 2; ++r) has_outgrown[r] |= !any_in_row(may_guess & (sums[r] >= 1 / kLargestSum));
      }
    }
    if ((!kGuessesReference && is_first) || __any_sync(kAllLanes, has_outgrown[0] || has_outgrown[1])) {
      float factors[2];
      raise_and_exponentiate(p, s, sums, factors, has_outgrown, is_first);
      if (!kIsSimple && changes_unit_) {
#pragma unroll
        for (float& factor : factors) factor *= unit_of(kCached) / unit_of(kFresh);
      }
      if (!is_first) rescale(factors);
    }
#pragma unroll
    for (int r = 0; r < 2; ++r) states_[r].sum += sums[r];
  }

  // The rest of a plain step after the first, without a branch. If this returns false, a row has outgrown its
  // reference, and `step` is still due.
  __device__ __forceinline__ bool try_plain_step(Probabilities& p, const Scores& s) {
    if constexpr (kEarlyPairs > 0) {
      // Without a branch after them, ptxas would drop start_step's copies, and then serialise the products.
      const uint32_t zero = static_cast<uint32_t>(params_.problem.dims.group) >> 31;
#pragma unroll
      for (int i = 0; i < kEarlyPairs; ++i) p[i] |= zero;
    }
    float sums[2] = {early_sums_[0], early_sums_[1]};
    exponentiate<kEarlyPairs, kPairs>(p, s, sums, {scale(0), scale(1)}, offsets_);
    if (!__all_sync(kAllLanes, (sums[0] <= kLargestSum) & (sums[1] <= kLargestSum))) return false;
#pragma unroll
    for (int r = 0; r < 2; ++r) states_[r].sum += sums[r];
    return true;
  }

  // With lists, after the last step: a row's largest logit becomes its reference. Returns the factor for its output.
  __device__ __forceinline__ float settle(int r) {
    const float logit = max_of_lanes<1, 2>(largest_[r]) * scale(r);
    if (!(logit > -core::kInfinity)) return 1;
    const float factor = states_[r].weight_at(logit);
    states_[r] = {logit, states_[r].sum * factor};
    return factor;
  }

  __device__ core::SoftmaxState final_state(int r) const {
    const float sum = sum_of_lanes<1, 2>(states_[r].sum) * kProbabilityUnbias<C::kType>;
    return {sum == 0 ? -core::kInfinity : states_[r].reference, sum};
  }

  // From the accumulators to values under `final_state`.
  __device__ float output_unit() const {
    if constexpr (kHasOneScale) return params_.problem.cached.v_scale.value * kProbabilityUnbias<C::kType>;
    // Where the unit never changes, a scale of 0 gives what it does in the simple form.
    const Source last = source_of(job_.steps() - 1);
    const float v_scale = view_of(last).v_scale.at(job_.item.request.index, job_.item.kv_head);
    return (kIsSimple || unit_of(last) == unit_of(kCached) ? v_scale : unit_of(last)) * kProbabilityUnbias<C::kType>;
  }

 private:
  static constexpr bool kHasOneScale = kIsSimple && !C::kHasFp8Cache;
  static constexpr bool kMayHaveBias = C::kTakesBias && !kIsSimple;
  static constexpr int kPairs = C::kKvBlockKeys / 4;
  static constexpr bool kGuessesReference = C::kType == DType::kBFloat16;
  static constexpr float kLargestSum = (kGuessesReference ? 0x1p20F : 0x1p7F) / kProbabilityUnbias<C::kType>;
  // Up to here, the rounding of the reference that a fused multiply-add leaves in the exponent does no harm.
  static constexpr float kHuge = 1024;

  // `entry` counts a row's scores in this thread.
  template <class Visit>
  static __device__ __forceinline__ void for_each(Scores& s, Visit visit) {
#pragma unroll
    for (int i = 0; i < C::kKvBlockKeys / 2; ++i) visit(s[i], i / 2 % 2, i / 4 * 2 + i % 2);
  }

  // The simple form has registers for what is hoisted, and an indexed constant takes long to load.
  __device__ const AttentionParams& params() const { return kIsSimple ? params_ : ptx::unhoisted(params_); }
  __device__ const core::ScoreView& score() const { return params().problem.score; }

  // A row that sees one key so gives it a weight of exactly 1. If the first is hidden, 0 is as good a guess as any.
  __device__ __forceinline__ void guess_references(const Scores& s) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const float logit = __shfl_sync(kAllLanes, s[2 * r] * scale(r), 0, 4);
      states_[r].reference = fabsf(logit) <= kHuge ? logit : 0;
      offsets_[r] = kProbabilityBias<C::kType> - states_[r].reference;
    }
  }

  // In the step that is being prepared: its rows seem to have outgrown their references.
  __device__ void force_rescale() { offsets_[0] = offsets_[1] = core::kNaN; }

  __device__ __forceinline__ void stop_at_checkpoints(int index) {
    using Steps = Checkpoints<C::kKvBlockKeys>;
    plain_end_ = min(plain_end_, Steps::next(index, job_.steps()));
    if (Steps::is_one(params_.tiling, index, job_.steps())) force_rescale();
  }

  static __device__ bool any_in_row(bool holds) {
    return (__ballot_sync(kAllLanes, holds) >> (ptx::thread_index() & 28) & 0xF) != 0;
  }

  static __device__ int own_key(const Segment& segment, int index, Place place) {
    return segment.key_of_step_0 + index * C::kKvBlockKeys + 2 * (place.thread % 4);
  }

  // In the simple form both sources have the same scales, and those of Q and K serve every request.
  __device__ Source source_of(int index) const { return kIsSimple || C::kHasLists ? kCached : job_.source_of(index); }
  __device__ int scaled_request() const { return kIsSimple ? 0 : job_.item.request.index; }

  __device__ const core::SourceView& view_of(Source source) const {
    const core::Problem& problem = params().problem;
    return source == kCached ? problem.cached : problem.fresh;
  }
  __device__ float unit_of(Source source) const { return accumulator_unit(view_of(source), job_.item); }
  __device__ float k_scale(int index) const {
    return view_of(source_of(index)).k_scale.at(scaled_request(), job_.item.kv_head);
  }

  // From a row of Q as it is multiplied to its real values.
  __device__ float query_unit(int r) const {
    if constexpr (!C::kHasFp8Cache) return 1;
    if constexpr (C::kHasFp8Queries) {
      const int last_head = job_.item.first_head + job_.item.heads - 1;  // a tile may have more
      const int head = min(job_.row(params_.tiling, Place::own().first_row + 8 * r).head, last_head);
      return core::scale_of_query(params().problem, scaled_request(), job_.item.kv_head, head);
    }
    const float2 units = ptx::unpack<DType::kBFloat16>(query_units_);
    return r == 0 ? units.x : units.y;
  }

  // Of all the item's heads, so that a row's arithmetic does not depend on its place in the tile.
  __device__ bool has_positive_query_scales() const {
    const core::WorkItem& item = job_.item;
    bool are_positive = true;
#pragma unroll 1
    for (int head = ptx::thread_index() % kWarpSize; head < item.heads; head += kWarpSize)
      are_positive &=
          core::scale_of_query(params().problem, item.request.index, item.kv_head, item.first_head + head) > 0;
    return __all_sync(kAllLanes, are_positive);
  }

  // A scale that the unit made 0 would turn a hidden key's score into NaN.
  __device__ __forceinline__ void set_scales(float linear) {
#pragma unroll
    for (int r = 0; r < 2; ++r) scale_[r] = C::kHasFp8Cache ? fmaxf(linear * query_unit(r), FLT_MIN) : linear;
  }

  // To base 2, before the temperature; 0 if the score is not linear, or its scale not positive.
  __device__ float linear_scale(int index) const {
    if (C::kHasFp8Queries && !kIsSimple && !has_positive_query_scales()) return 0;
    if (!core::RowScore::is_linear_beyond_bias(score()) || (kMayHaveBias && index >= first_biased_step(index)))
      return 0;
    return fmaxf(score().scale * k_scale(index) * core::kLog2E, 0);
  }

  // Among those of a step's source. With batch invariance, a row's arithmetic must not depend on its tile.
  __device__ int first_biased_step(int index) const {
    if (!score().bias) return INT32_MAX;
    if (params().tiling.has_chunks()) return 0;
    const int first_key = job_.item.request.position(job_.item.first_token) - score().bias.distances + 1;
    return static_cast<int>(static_cast<uint32_t>(max(first_key - job_.segment_of(index).key_of_step_0, 0)) /
                            C::kKvBlockKeys);
  }

  // A row's 16-bit entries for one step are some lines that no other row reads, so those of the next are prefetched.
  __device__ __forceinline__ void add_bias(Scores& s, const RowIndex (&rows)[2], int first_key) const {
    constexpr int kEntries = C::kKvBlockKeys / 4, kAtOnce = C::kHasSpareRegisters ? 8 : 4;
    const core::BiasView& bias = score().bias;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const auto [row, position] = core::RowBias::of(bias, job_.item.request, rows[r].token, rows[r].head);
      const int distance = position - first_key;
      const uint16_t* codes = reinterpret_cast<const uint16_t*>(row) + distance;
      const int ahead = C::kKvBlockKeys + ptx::thread_index() % 4 * (C::kKvBlockKeys / 3 - 2);
      if (bias.covers(distance - ahead)) ptx::prefetch_l2(codes - ahead);
#pragma unroll
      for (int first = 0; first < kEntries; first += kAtOnce) {
        uint32_t own[kAtOnce];
#pragma unroll
        for (int k = 0; k < kAtOnce; ++k)
          own[k] = bias.covers(distance - column_of(first + k)) ? __ldca(codes - column_of(first + k)) : 0;
#pragma unroll
        for (int k = 0; k < kAtOnce; ++k) {
          s[(first + k) / 2 * 4 + 2 * r + k % 2] += bias.dtype == DType::kFloat16
                                                        ? ptx::unpack<DType::kFloat16>(own[k]).x
                                                        : ptx::unpack<DType::kBFloat16>(own[k]).x;
        }
      }
    }
  }

  // From what `apply_rules` leaves to a logit.
  __device__ float scale(int r) const { return kHasOneScale ? params_.simple_scale : scale_[r]; }

  __device__ __forceinline__ void prepare_scales(int index, Place place) {
    changes_unit_ = !C::kHasLists && index > 0 && index == job_.cached_steps && unit_of(kCached) != unit_of(kFresh);
    if (changes_unit_) force_rescale();
    const float linear = linear_scale(index);
    set_scales(linear);
    if (linear == 0) scale_[0] = scale_[1] = 1, plain_end_ = 0;
    if constexpr (kMayHaveBias) plain_end_ = min(plain_end_, first_biased_step(index));
    if (score().temperature_length <= 0 || linear == 0) return;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int token = job_.row(params_.tiling, place.first_row + 8 * r).token;
      scale_[r] *= core::temperature(score(), job_.item.request.position(token));
    }
  }

  __device__ __forceinline__ void apply_rare_rules(Scores& s, int index) {
    const bool is_linear = linear_scale(index) != 0;
    if (is_linear && lookup_.mask == nullptr) return;
    if (C::kHasFp8Cache && !is_linear) rescale(s, {query_unit(0), query_unit(1)});
    const Segment& segment = job_.segment_of(index);
    const core::Request& request = job_.item.request;
    const Place place = Place::own();
    const int first_key = own_key(segment, index, place);
    const RowIndex rows[] = {RowIndex::of(job_.item, place.first_row), RowIndex::of(job_.item, place.first_row + 8)};
    if (!is_linear) {
      const auto row_score = [&](RowIndex row) {
        return core::RowScore::of(score(), request, row.token, row.head, k_scale(index));
      };
      const core::RowScore scores[] = {row_score(rows[0]), row_score(rows[1])};
      const float first_offsets[] = {static_cast<float>(first_key - scores[0].alibi_origin),
                                     static_cast<float>(first_key - scores[1].alibi_origin)};
      for_each(s, [&](float& x, int r, int entry) { x = scores[r].biased(x, first_offsets[r] + column_of(entry)); });
      if constexpr (kMayHaveBias) {
        if (score().bias) add_bias(s, rows, first_key);
      }
      const auto transform = [&](float cap) {
        for_each(s, [&](float& x, int r, int entry) {
          x = scores[r].capped_base2(x, cap, [](float y) { return core::hyperbolic_tangent(y); });
          if (r == 1 && entry % 8 == 7) ptx::pin(s), ptx::keep_order();  // or ptxas would run out of registers
        });
      };
      // Decided once here, and not once per score.
      if (const float cap = score().soft_cap; cap > 0) {
        transform(cap);
      } else {
        transform(0);
      }
    }
    if (C::kHasLists || lookup_.mask == nullptr) return;
    apply_mask<C::kKvBlockKeys>(visible_, lookup_, request, {rows[0].token, rows[1].token}, first_key, segment.end);
  }

  template <int kFirst, int kEnd>
  static __device__ __forceinline__ void exponentiate(uint32_t* p, const Scores& s, float (&sums)[2],
                                                      const float (&scales)[2], const float (&offsets)[2]) {
#pragma unroll
    for (int i = kFirst; i < kEnd; ++i) {
      const float low = core::power_of_two(fmaf(s[2 * i], scales[i % 2], offsets[i % 2]));
      const float high = core::power_of_two(fmaf(s[2 * i + 1], scales[i % 2], offsets[i % 2]));
      sums[i % 2] = (i < 2 ? low : sums[i % 2] + low) + high;
      p[i] = ptx::pack<C::kType>(low, high);
    }
  }

  // Each row decides for itself, so its bits do not depend on its neighbours, which may be padding.
  __device__ __forceinline__ void raise_and_exponentiate(Probabilities& p, Scores& s, float (&sums)[2],
                                                         float (&factors)[2], const bool (&has_outgrown)[2],
                                                         bool is_first) {
    float largest[4] = {s[0], s[1], s[2], s[3]};
#pragma unroll
    for (int i = 4; i < C::kKvBlockKeys / 2; ++i) largest[i % 4] = fmaxf(largest[i % 4], s[i]);
    float scales[2], offsets[2], references[2];
    bool is_huge[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const float logit = max_of_lanes<1, 2>(fmaxf(largest[2 * r], largest[2 * r + 1]) * scale(r));
      const bool raises = any_in_row(has_outgrown[r]);
      if (is_first && raises) states_[r] = core::SoftmaxState::empty();
      factors[r] = states_[r].raise_to(raises ? logit : -core::kInfinity);
      references[r] = core::finite_reference(states_[r].reference);
      is_huge[r] = fabsf(references[r]) > kHuge;
      scales[r] = is_huge[r] ? 1 : scale(r);
      offsets[r] = kProbabilityBias<C::kType> - (is_huge[r] ? 0 : references[r]);
      // NaN brings the next step here again.
      offsets_[r] = is_huge[r] || states_[r].reference == -core::kInfinity ? core::kNaN : offsets[r];
    }
    if (__builtin_expect(is_huge[0] || is_huge[1], false)) {
      for_each(s, [&](float& x, int r, int) { x = is_huge[r] ? __fmul_rn(x, scale(r)) - references[r] : x; });
    }
    exponentiate<0, kPairs>(p, s, sums, scales, offsets);
  }

  const AttentionParams& params_;
  const core::Lookup& lookup_;
  const Job& job_;
  int plain_end_ = 0;    // before this step, every row sees every key with the present linear score
  uint32_t visible_[2];  // by entry, in a step that is not plain
  float scale_[2] = {};
  uint32_t query_units_ = 0x3F803F80;  // powers of two, as a bfloat16 pair
  float offsets_[2] = {};
  float early_sums_[2] = {};
  float largest_[2] = {-core::kInfinity, -core::kInfinity};  // of the thread's scores, with lists
  bool changes_unit_ = false;
  bool is_narrow_ = false;  // the warp sees none of the step's later keys
  core::SoftmaxState states_[2] = {};
};

}  // namespace rapt::gpu::tile
