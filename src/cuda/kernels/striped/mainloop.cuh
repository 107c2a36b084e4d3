// A math warp's share of one job of the striped kernel.
//
// In the products a thread has rows g and g + 8 of its warp's channels. In the softmax it has two keys of one row.
#pragma once

#include "cuda/kernels/striped/loader.cuh"
#include "cuda/kernels/striped/merge.cuh"

namespace rapt::gpu::striped {

template <DType kType, bool kHasOwnValues>
class Math {
 public:
  __device__ Math(const AttentionParams& params, Shared& shared)
      : params_(params),
        shared_(shared),
        job_(shared.jobs.first()),
        item_(job_.item),
        thread_(math_thread()),
        loader_(params, shared, thread_) {}

  // Once the loader has started.
  __device__ __forceinline__ void attend() {
    find_window();
    prepare_rules();
    wait_for_stage();
    read_queries();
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

  __device__ __forceinline__ void store() const { item_.splits > 1 ? store_partial() : store_result(); }

 private:
  static constexpr int kStepsAhead = kHasOwnValues ? 1 : kStages;
  static constexpr int kHeldBlocks = kStripeChannels / 16 - kParkedBlocks;
  static constexpr int kRowThreads = kMathThreads / kRows;
  static constexpr int kOwnVectors = kStripeChannels / 32;  // of each row

  __device__ const core::Lookup& lookup() const { return shared_.scheduler.assignment.lookup; }

  __device__ __forceinline__ void find_window() {
    const int token = params_.tiling.by_tile_heads.quotient(thread_ / kRowThreads);
    const core::KeyRange window = core::keys_in_window(lookup(), item_.request, item_.first_token + token);
    const int own_key = item_.keys.begin + 2 * (thread_ % kRowThreads);
    window_ = {window.begin - own_key, min(window.end, item_.keys.end) - own_key};
  }

  static __device__ void wait_for_stage() {
    ptx::cp_async_commit_and_wait<kStages - 1>();
    __syncwarp();
  }

  __device__ __forceinline__ uint4& query_block(int k) {
    return k < kHeldBlocks ? q_[k] : shared_.parked_queries[k - kHeldBlocks][thread_];
  }

  __device__ __forceinline__ void read_queries() {
    const uint32_t own_row = loader_.queries() + thread_ % kRows * kRowBytes;
#pragma unroll
    for (int k = 0; k < kStripeChannels / 16; ++k)
      query_block(k) = ptx::ldmatrix(own_row + (thread_ & 16) + 32 * k);
    const uint4 tail = ptx::ldmatrix(own_row + kTailOffset);
    q_tail_ = {tail.x, tail.y};
    __syncwarp();  // the scores take their place
  }

  __device__ __forceinline__ void take_step(int step) {
    const bool loads_more = step + kStepsAhead < job_.steps();
    share_scores(step);
    sync_math();
    if (kHasOwnValues && loads_more) loader_.copy_keys(step + kStepsAhead);
    compute_probabilities(step);
    if (kHasOwnValues) wait_for_stage();
    sync_math();
    add_values(step);
    __syncwarp();
    if (loads_more) kHasOwnValues ? loader_.copy_values(step + kStepsAhead) : loader_.copy_keys(step + kStepsAhead);
    wait_for_stage();
  }

  __device__ __forceinline__ void share_scores(int step) {
    const uint32_t lane = thread_ % kWarpSize;
    const uint32_t own_row = loader_.keys(step) + (lane % 8 + lane / 16 * 8) * kRowBytes;
    float* own_scores = &shared_.scores[thread_ / kWarpSize][lane / 4][lane % 4 * 2];
    // 16 keys at a time, for want of registers.
#pragma unroll
    for (int first = 0; first < kKvBlockKeys; first += 16) {
      float s[2][4] = {};
      const uint4 tails = ptx::ldmatrix(own_row + first * kRowBytes + kTailOffset);
      ptx::mma_sync<kType>(s[0], q_tail_, tails.x), ptx::mma_sync<kType>(s[1], q_tail_, tails.z);
#pragma unroll
      for (int k = 0; k < kStripeChannels / 16; ++k) {
        const uint4 keys = ptx::ldmatrix(own_row + (lane & 8) * 2 + first * kRowBytes + 32 * k);
        ptx::mma_sync<kType>(s[0], query_block(k), {keys.x, keys.y});
        ptx::mma_sync<kType>(s[1], query_block(k), {keys.z, keys.w});
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        *reinterpret_cast<float2*>(own_scores + i % 2 * 8 * kScorePitch + first + i / 2 * 8) = {
            s[i / 2][i % 2 * 2], s[i / 2][i % 2 * 2 + 1]};
      }
    }
  }

  // Scales and slopes may come from the previous kernel.
  __device__ __forceinline__ void prepare_rules() const {
    const core::Problem& problem = params_.problem;
    const int row = math_thread();
    const bool is_simple = params_.simple_scale > 0 && lookup().mask == nullptr;
    if (row == 0) shared_.is_simple = is_simple;
    if (!is_simple && row < kRows)
      shared_.rules[row] =
          RowRule::of(problem, lookup(), item_, row, problem.cached.k_scale.at(item_.request.index, item_.kv_head));
  }

  __device__ __forceinline__ void apply_rare_rules(float (&x)[2], int step) const {
    const uint32_t thread = math_thread();
    const RowRule& rule = shared_.rules[thread / kRowThreads];
#pragma unroll 1
    for (int k = 0; k < 2; ++k) {
      const int key = item_.keys.begin + step * kKvBlockKeys + 2 * (thread % kRowThreads) + k;
      const float dot = x[0];
      x[0] = x[1];
      x[1] = rule.sees(lookup(), item_, key, item_.keys.end)
                 ? rule.score.logit(dot, key, ptx::unhoisted(params_).problem.score.soft_cap)
                 : -core::kInfinity;
    }
  }

  __device__ __forceinline__ void compute_probabilities(int step) {
    const uint32_t row = thread_ / kRowThreads, pair = thread_ % kRowThreads;
    float x[2] = {};
#pragma unroll
    for (const auto& scores : shared_.scores) {
      const float2 share = reinterpret_cast<const float2*>(scores[row])[pair];
      x[0] += share.x, x[1] += share.y;
    }
    if (shared_.is_simple) {
#pragma unroll
      for (int k = 0; k < 2; ++k)
        x[k] = window_.contains(step * kKvBlockKeys + k) ? x[k] * params_.simple_scale : -core::kInfinity;
    } else {
      apply_rare_rules(x, step);
    }
    const float factor = state_.raise_to(max_of_lanes<1, kRowThreads / 2>(fmaxf(x[0], x[1])));
#pragma unroll
    for (float& p : x) state_.sum += p = biased_probability<kType>(p, core::finite_reference(state_.reference));
    shared_.probabilities[row][pair] = ptx::pack<kType>(x[0], x[1]);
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
    const uint4 p[] = {ptx::ldmatrix(own_p), ptx::ldmatrix(own_p + 32)};
#pragma unroll
    for (int k = 0; k < kStripeChannels / 8; ++k) {
      if (k == 4) ptx::compute_first(factors[0]);  // or ptxas spills in order to load all at once
      const uint4 values = ptx::ldmatrix_trans(loader_.values(step) + lane * kRowBytes + 16 * k);
      ptx::mma_sync<kType>(o_[k], p[0], {values.x, values.y});
      ptx::mma_sync<kType>(o_[k], p[1], {values.z, values.w});
    }
  }

  // visit(row) for those of the thread's two that the item has, and then what that returns for each of its vectors.
  template <class VisitRow>
  __device__ __forceinline__ void for_each_vector(VisitRow visit_row) const {
    const uint32_t thread = math_thread(), lane = thread % kWarpSize;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int row = lane / 4 + 8 * r;
      if (row >= item_.rows()) continue;
      const auto visit = visit_row(row);
#pragma unroll
      for (int nth = 0; nth < kOwnVectors; ++nth) {
        float sums[8];
#pragma unroll
        for (int k = 0; k < 8; ++k) sums[k] = o_[4 * nth + k / 2][2 * r + k % 2];
        visit(row * kRowVectors + 4 * (kOwnVectors * (thread / kWarpSize) + nth) + lane % 4, sums);
      }
    }
  }

  __device__ __forceinline__ void store_partial() const {
    const AttentionParams& params = ptx::unhoisted(params_);
    uint4* vectors = partial_vectors(params, item_, item_.split);
    shared_.splits.is_marked(item_).wait(0);
    if (const int row = math_thread(); row < item_.rows()) {
      const core::SoftmaxState state = shared_.states[row];
      ptx::store_polled(partial_states(params, item_, row) + item_.split, {state.reference, state.sum});
    }
    for_each_vector([&](int row) {
      return [&, factor = shared_.states[row].normaliser() * kProbabilityUnbias<kType>](uint32_t vector,
                                                                                        const float(&sums)[8]) {
        const auto pair = [&](int k) { return ptx::pack<kType>(sums[2 * k] * factor, sums[2 * k + 1] * factor); };
        ptx::store_polled(vectors + vector, {pair(0), pair(1), pair(2), pair(3)});
      };
    });
  }

  __device__ __forceinline__ void store_result() const {
    const AttentionParams& params = ptx::unhoisted(params_);
    const float unit = accumulator_unit(params.problem.cached, item_) * kProbabilityUnbias<kType>;
    for_each_vector([&](int row) {
      const auto to = latent::Destination::of(params, item_, row);
      const float factor = to.finish(params.problem, item_, shared_.states[row], (math_thread() & ~28) == 0);
      return [&, to, factor](uint32_t vector, const float(&sums)[8]) {
        latent::store_vector<kType>(params.problem, to.pairs, vector, sums, factor * unit);
      };
    });
  }

  const AttentionParams& params_;
  Shared& shared_;
  const Job& job_;
  const core::WorkItem& item_;
  uint32_t thread_;
  Loader<kHasOwnValues> loader_;
  core::KeyRange window_;  // counted from the thread's first key
  uint4 q_[kHeldBlocks];
  uint2 q_tail_;
  float o_[kStripeChannels / 8][4] = {};
  core::SoftmaxState state_ = core::SoftmaxState::empty();
};

}  // namespace rapt::gpu::striped
