// A math warp's share of one job of the striped kernel.
//
// In the products a thread has rows g and g + 8 of its warp's channels. In the softmax it has two or four keys of one
// row.
#pragma once

#include "cuda/kernels/striped/loader.cuh"
#include "cuda/kernels/striped/products.cuh"
#include "cuda/kernels/striped/record_products.cuh"

namespace rapt::gpu::striped {

// Over FP8 the dot products have K's and Q's scales in them, so any of those allow the simple form.
template <class C, bool kIsSimple>
class Math {
 public:
  __device__ Math(const AttentionParams& params, Shared<C>& shared)
      : params_(params),
        shared_(shared),
        job_(shared.jobs.first()),
        item_(job_.item),
        thread_(math_thread()),
        loader_(params, shared, thread_) {}

  __device__ __forceinline__ void attend() {
    loader_.start([&] {
      if constexpr (C::kHasCodes) products_.load_queries(params_, item_, thread_);
    });
    find_window();
    if constexpr (!kIsSimple) prepare_rules();
    if constexpr (C::kIsFp8) products_.convert_queries(params_.problem.dims.dtype);
    wait_for_stage();
    if constexpr (C::kIsPacked) sync_math();
    if constexpr (!C::kHasCodes) products_.read_queries(loader_.queries(), thread_ % kWarpSize);
      // A batch of keys is found when the last load of the one before is out.
#pragma unroll 1
    for (int step = 0, batch_end = kBatchSteps;; batch_end = step + kStepsAhead + kBatchSteps) {
      const int steps = job_.steps();
      if (batch_end >= steps && item_.is_final) ptx::griddepcontrol_launch_dependents();
      loader_.prefetch_page_id(batch_end);
      const int end = batch_end < steps ? batch_end - kStepsAhead : steps;
#pragma unroll 1
      do {
        take_step(step);
      } while (++step < end);
      if (step == job_.steps()) break;
      const auto page_id = loader_.fetch_page_id(step + kStepsAhead);
      sync_math();
      loader_.find_keys(step + kStepsAhead, page_id);
    }
    state_.sum = sum_of_lanes<1, kRowThreads / 2>(state_.sum) * kProbabilityUnbias<kType>;
    shared_.states[thread_ / kRowThreads] = state_;
    sync_math();
  }

  __device__ __forceinline__ void store() const {
    const float unit = accumulator_unit(params_.problem.cached, item_) * kProbabilityUnbias<kType>;
    const int splits = uniform(item_.splits);
    if (splits > 1) {
      store_partial(0, unit);
      if (uniform(item_.rows()) > kRows / 2) store_partial(1, unit);
    }
    // As an else, this would come first in the code.
    if (ptx::unhoisted_value(splits) == 1) store_result(0, unit), store_result(1, unit);
  }

 private:
  using Products =
      std::conditional_t<C::kIsPacked, RecordProducts, std::conditional_t<C::kIsFp8, CodeProducts<C>, WideProducts<C>>>;
  static constexpr DType kType = C::kType;
  static constexpr bool kHasOwnValues = C::kHasOwnValues;
  static constexpr int kStepsAhead = kHasOwnValues ? 1 : kStages;
  static constexpr int kRowThreads = kMathThreads / kRows;
  static constexpr int kKvBlockKeys = C::kKvBlockKeys, kBatchSteps = C::kBatchSteps;
  static constexpr int kOwnKeys = kKvBlockKeys / kRowThreads;
  static constexpr int kOwnVectors = kStripeChannels / 32;  // of each row

  struct alignas(4 * kOwnKeys) OwnScores {
    float of[kOwnKeys];
  };
  struct alignas(2 * kOwnKeys) OwnProbabilities {
    uint32_t pairs[kOwnKeys / 2];
  };

  __device__ const core::Lookup& lookup() const { return shared_.scheduler.assignment.lookup; }

  __device__ __forceinline__ void find_window() {
    const int token = params_.tiling.by_tile_heads.quotient(thread_ / kRowThreads);
    const core::KeyRange window = core::keys_in_window(item_.request, item_.first_token + token);
    const int own_key = item_.keys.begin + kOwnKeys * (thread_ % kRowThreads);
    window_ = {window.begin - own_key, min(window.end, item_.keys.end) - own_key};
  }

  __device__ bool is_listed(int step, int k) const {
    return (loader_.listed_from(step, kOwnKeys * (thread_ % kRowThreads)) >> k & 1) != 0;
  }

  static __device__ void wait_for_stage() {
    ptx::cp_async_commit_and_wait<kStages - 1>();
    __syncwarp();
  }

  __device__ __forceinline__ void take_step(int step) {
    const bool loads_more = step + kStepsAhead < job_.steps();
    share_scores(step);
    sync_math();
    if (kHasOwnValues && loads_more) loader_.copy_keys(step + kStepsAhead);
    compute_probabilities(step);
    if (C::kIsPacked && loads_more) loader_.copy_keys(step + kStepsAhead);  // the barriers hand records over
    if (kHasOwnValues || C::kIsPacked) wait_for_stage();
    sync_math();
    add_values(step);
    if constexpr (C::kIsPacked) return;
    __syncwarp();
    if (loads_more) kHasOwnValues ? loader_.copy_values(step + kStepsAhead) : loader_.copy_keys(step + kStepsAhead);
    wait_for_stage();
  }

  __device__ __forceinline__ void share_scores(int step) {
    const uint32_t lane = thread_ % kWarpSize;
    float* own_scores = &shared_.scores[thread_ / kWarpSize][lane / 4][lane % 4 * 2];
    const auto share = [&](int first_key, const float(&s)[2][4]) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        *reinterpret_cast<float2*>(own_scores + i % 2 * 8 * C::kScorePitch + first_key + i / 2 * 8) = {
            s[i / 2][i % 2 * 2], s[i / 2][i % 2 * 2 + 1]};
      }
    };
    if constexpr (C::kIsPacked) {
      products_.score(params_.problem.sparse.record, loader_.keys(step), thread_, share);
    } else {
#pragma unroll
      for (int first = 0; first < kKvBlockKeys; first += 16) {
        float s[2][4] = {};
        products_.score(s, loader_.keys(step), first, thread_);
        share(first, s);
      }
    }
  }

  __device__ __forceinline__ void prepare_rules() const {
    const core::Problem& problem = params_.problem;
    const int row = math_thread();
    if (row < kRows)
      shared_.rules[row] = RowRule::of(problem, item_, row,
                                       C::kIsFp8 ? 1 : problem.cached.k_scale.at(item_.request.index, item_.kv_head));
  }

  __device__ __forceinline__ void apply_rare_rules(float (&x)[kOwnKeys], int step) const {
    const uint32_t thread = math_thread();
    const core::ScoreView& score = ptx::unhoisted(params_).problem.score;
    const RowRule& rule = shared_.rules[thread / kRowThreads];
#pragma unroll 1
    for (int k = 0; k < kOwnKeys; ++k) {
      const int key = item_.keys.begin + step * kKvBlockKeys + kOwnKeys * (thread % kRowThreads) + k;
      const float dot = x[0];
#pragma unroll
      for (int later = 1; later < kOwnKeys; ++later) x[later - 1] = x[later];
      // The same bits as in the simple form, which a trace must not change.
      const float logit = core::RowScore::is_linear(score) ? dot * rule.score.linear_factor()
                                                           : rule.score.logit(dot, key, score.soft_cap);
      x[kOwnKeys - 1] = (C::kHasLists ? is_listed(step, k) : rule.sees(lookup(), item_, key, item_.keys.end))
                            ? logit
                            : -core::kInfinity;
    }
  }

  __device__ __forceinline__ void compute_probabilities(int step) {
    const uint32_t row = thread_ / kRowThreads, nth = thread_ % kRowThreads;
    float x[kOwnKeys] = {};
#pragma unroll
    for (const auto& scores : shared_.scores) {
      const OwnScores share = reinterpret_cast<const OwnScores*>(scores[row])[nth];
#pragma unroll
      for (int k = 0; k < kOwnKeys; ++k) x[k] += share.of[k];
    }
    if constexpr (kIsSimple) {
#pragma unroll
      for (int k = 0; k < kOwnKeys; ++k)
        x[k] = (C::kHasLists ? is_listed(step, k) : window_.contains(step * kKvBlockKeys + k))
                   ? x[k] * (C::kIsFp8 ? params_.linear_scale : params_.simple_scale)
                   : -core::kInfinity;
    } else {
      apply_rare_rules(x, step);
    }
    float largest = x[0];
#pragma unroll
    for (int k = 1; k < kOwnKeys; ++k) largest = fmaxf(largest, x[k]);
    const float factor = state_.raise_to(max_of_lanes<1, kRowThreads / 2>(largest));
#pragma unroll
    for (float& p : x) state_.sum += p = biased_probability<kType>(p, core::finite_reference(state_.reference));
    OwnProbabilities own;
#pragma unroll
    for (int k = 0; k < kOwnKeys; k += 2) own.pairs[k / 2] = ptx::pack<kType>(x[k], x[k + 1]);
    reinterpret_cast<OwnProbabilities*>(shared_.probabilities[row])[nth] = own;
    shared_.step_factors[row] = factor;
  }

  __device__ __forceinline__ void add_values(int step) {
    const uint32_t lane = thread_ % kWarpSize;
    const float factors[] = {shared_.step_factors[lane / 4], shared_.step_factors[lane / 4 + 8]};
    if (__any_sync(kAllLanes, factors[0] != 1 || factors[1] != 1)) {
#pragma unroll
      for (int i = 0; i < kStripeChannels / 2; ++i) o_[i / 4][i % 4] *= factors[i / 2 % 2];
    }
    const uint32_t own_p = ptx::shared_address(&shared_.probabilities[lane % 16][lane / 16 * 4]);
    uint4 p[kKvBlockKeys / 16];
#pragma unroll
    for (int k = 0; k < kKvBlockKeys / 16; ++k) p[k] = ptx::ldmatrix(own_p + 32 * k);
    products_.add_values(o_, p, loader_.values(step) + lane * kRowBytes);
  }

  __device__ __forceinline__ float output(int r, int nth, int k) const { return Products::output(o_, r, nth, k); }
  __device__ int row_of(int r) const { return thread_ % kWarpSize / 4 + 8 * r; }

  __device__ __forceinline__ void store_partial(int r, float unit) const {
    const auto own = [&](int nth, int k) { return output(r, nth, k); };
    const int excess = latent::excess_of_stretch<kSlotShape.stretch_vectors>(own);
    if (const int row = row_of(r); row < item_.rows()) {
      Slots<typename C::Lanes>(params_, item_)
          .store_stretch(row, thread_ / kWarpSize, shared_.states[row], unit, excess, own);
    }
    __syncwarp();
  }

  __device__ __forceinline__ void store_result(int r, float unit) const {
    const core::Problem& problem = params_.problem;
    const int row = row_of(r), first_vector = 4 * kOwnVectors * (thread_ / kWarpSize) + thread_ % 4;
    if (row >= item_.rows()) return;
    const RowIndex index = RowIndex::of(params_.tiling, item_, row);
    const float factor = finish_row<C::kHasLists>(problem, item_, index, shared_.states[row], first_vector == 0) * unit;
#pragma unroll
    for (int nth = 0; nth < kOwnVectors; ++nth) {
      float sums[8];
#pragma unroll
      for (int k = 0; k < 8; ++k) sums[k] = output(r, nth, k);
      with_output_type<C::kOutType>(problem, [&](auto type) {
        latent::store_vector<type, typename C::Lanes>(problem, index.in(problem.out.rows, item_),
                                                      first_vector + 4 * nth, sums, factor);
      });
    }
  }

  const AttentionParams& params_;
  Shared<C>& shared_;
  const Job& job_;
  const core::WorkItem& item_;
  uint32_t thread_;
  Loader<C, kIsSimple> loader_;
  core::KeyRange window_;  // counted from the thread's first key
  Products products_;
  Output o_ = {};
  core::SoftmaxState state_ = core::SoftmaxState::empty();
};

}  // namespace rapt::gpu::striped
