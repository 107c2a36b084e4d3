// A warp's products and softmax in the general kernel. A thread has rows g and g + 8 of its warp's 16.
// Narrow rows fill kNarrowChannels of the tiles, from `first_byte` on.
#pragma once

#include "cuda/common/mask.cuh"
#include "cuda/kernels/general/shared.cuh"
#include "cuda/ptx/matrix.cuh"

namespace rapt::gpu::general {

template <class C>
class Math {
 public:
  using Scores = float[C::kKeys / 8][4];
  using Probabilities = uint4[C::kKeys / 16];

  __device__ Math(const core::Problem& problem, Shared<C>& shared)
      : problem_(problem), shared_(shared), item_(shared.scheduler.walk.item) {}

  static __device__ int first_row() { return threadIdx.x / kWarpSize * kWarpRows % C::kRows; }
  static __device__ int first_channel() { return threadIdx.x / kWarpSize * kWarpRows / C::kRows * C::kWarpChannels; }
  __device__ bool has_rows() const { return first_row() < item_.rows(); }

  __device__ void enter_source(const core::SourceView& source) {
    const float k_scale = source.k_scale.at(item_.request.index, item_.kv_head);
    const float unit = accumulator_unit(source, item_);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int row = first_row() + lane_index() / 4 + 8 * r, head = RowIndex::of(item_, row).head;
      const float q_scale = core::scale_of_query(problem_, item_.request.index, item_.kv_head, head);
      rules_[r] = RowRule::of(problem_, item_, row, q_scale * k_scale);
      rescale(r, v_unit_ / unit);
    }
    v_unit_ = unit;
  }

  template <int kChannels = C::kWarpChannels>
  __device__ void multiply_keys(Scores& s, int first_byte = 0) const {
    const int lane = lane_index();
    const uint32_t q = ptx::shared_address(shared_.tiles.q) + (first_row() + lane % 16) * C::kRowBytes + lane / 16 * 16;
    const uint32_t k = ptx::shared_address(shared_.tiles.k) + first_byte + (lane % 8 + lane / 16 * 8) * C::kRowBytes +
                       lane / 8 % 2 * 16;
    const int end = 2 * min(problem_.dims.head_dim, first_channel() + kChannels);
#pragma unroll(C::kColumnWarps > 1 ? 3 : 2)
    for (int byte = 2 * first_channel(); byte < end; byte += 32) {
      const uint4 queries = ptx::ldmatrix(q + byte);
#pragma unroll
      for (int block = 0; block < C::kKeys / 16; ++block) {
        const uint4 keys = ptx::ldmatrix(k + 16 * block * C::kRowBytes + byte);
        ptx::mma_sync<C::kType>(s[2 * block], queries, {keys.x, keys.y});
        ptx::mma_sync<C::kType>(s[2 * block + 1], queries, {keys.z, keys.w});
      }
    }
  }

  __device__ void share_scores(const Scores& s) const {
#pragma unroll
    for (int block = 0; block < C::kKeys / 8; ++block) {
      shared_.scores[block * C::kThreads + threadIdx.x] = {s[block][0], s[block][1], s[block][2], s[block][3]};
    }
  }

  // Every warp adds the shares in the same order, so all get the same probabilities.
  __device__ void gather_scores(Scores& s) const {
    constexpr int kColumnThreads = C::kThreads / C::kColumnWarps;
#pragma unroll
    for (int block = 0; block < C::kKeys / 8; ++block) {
      float4 sum = {};
#pragma unroll
      for (int column = 0; column < C::kColumnWarps; ++column) {
        const float4 x = shared_.scores[block * C::kThreads + column * kColumnThreads + threadIdx.x % kColumnThreads];
        sum = {sum.x + x.x, sum.y + x.y, sum.z + x.z, sum.w + x.w};
      }
      s[block][0] = sum.x, s[block][1] = sum.y, s[block][2] = sum.z, s[block][3] = sum.w;
    }
  }

  // With lists, `keys` are the step's.
  template <int kChannels = C::kWarpChannels>
  __device__ void compute_probabilities(Probabilities& p, Scores& s, Step step, const FoundKey* keys = nullptr) {
    apply_rules<kChannels == kNarrowChannels>(s, step, keys);
    float largest[2] = {-core::kInfinity, -core::kInfinity};
    for_each_score(s, [&](float score, int r, int) { largest[r] = fmaxf(largest[r], score); });
#pragma unroll
    for (int r = 0; r < 2; ++r) rescale<kChannels>(r, states_[r].raise_to(max_of_lanes<1, 2>(largest[r])));
    for_each_score(s, [&](float& score, int r, int) {
      score = biased_probability<C::kType>(score, core::finite_reference(states_[r].reference));
      states_[r].sum += score;
    });
#pragma unroll
    for (int block = 0; block < C::kKeys / 16; ++block) {
      const auto pair = [&](int half, int r) {
        return ptx::pack<C::kType>(s[2 * block + half][2 * r], s[2 * block + half][2 * r + 1]);
      };
      p[block] = {pair(0, 0), pair(0, 1), pair(1, 0), pair(1, 1)};
    }
  }

  template <int kChannels = C::kWarpChannels>
  __device__ void multiply_values(const Probabilities& p, int first_byte = 0) {
    const int lane = lane_index();
    const uint32_t v = ptx::shared_address(shared_.tiles.v) + first_byte + lane % 16 * C::kRowBytes + lane / 16 * 16 +
                       2 * first_channel();
    const int channels = problem_.dims.v_dim - first_channel();
#pragma unroll
    for (int column = 0; column < kChannels / 16; ++column) {
      // Channels past the end cost less than a branch each, and are never stored.
      if (column % (C::kColumnWarps > 1 ? 9 : 2) == 0 && 16 * column >= channels) break;
#pragma unroll
      for (int block = 0; block < C::kKeys / 16; ++block) {
        const uint4 values = ptx::ldmatrix_trans(v + 16 * block * C::kRowBytes + 32 * column);
        ptx::mma_sync<C::kType>(o_[2 * column], p[block], {values.x, values.y});
        ptx::mma_sync<C::kType>(o_[2 * column + 1], p[block], {values.z, values.w});
      }
    }
  }

  // In place of the tiles.
  __device__ void store() const {
    const int lane = lane_index(), c = lane % 4;
    // With a branch between them, the compiler would copy these shuffles into both of its sides.
    const float sums[] = {sum_of_lanes<1, 2>(states_[0].sum), sum_of_lanes<1, 2>(states_[1].sum)};
    const core::SoftmaxState state{c == 0 ? states_[0].reference : states_[1].reference,
                                   (c == 0 ? sums[0] : sums[1]) * kProbabilityUnbias<C::kType>};
    if (c < 2 && first_channel() == 0) shared_.states[first_row() + lane / 4 + 8 * c] = state;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int row = first_row() + lane / 4 + 8 * r;
#pragma unroll
      for (int block = 0; block < C::kWarpChannels / 8; ++block) {
        float* to = &shared_.accumulators[row][first_channel() + 8 * block + 2 * c];
        *reinterpret_cast<float2*>(to) = {o_[block][2 * r], o_[block][2 * r + 1]};
      }
    }
  }

  // From what has been stored to values.
  __device__ float output_unit() const { return v_unit_ * kProbabilityUnbias<C::kType>; }

 private:
  __device__ const core::Lookup& lookup() const { return shared_.scheduler.assignment.lookup; }

  template <int kChannels = C::kWarpChannels>
  __device__ void rescale(int r, float factor) {
#pragma unroll
    for (int block = 0; block < kChannels / 8; ++block) o_[block][2 * r] *= factor, o_[block][2 * r + 1] *= factor;
  }

  template <class Visit>
  static __device__ void for_each_score(Scores& s, Visit visit) {
#pragma unroll
    for (int block = 0; block < C::kKeys / 8; ++block) {
#pragma unroll
      for (int i = 0; i < 4; ++i) visit(s[block][i], i / 2, 8 * block + i % 2);
    }
  }

  template <bool kIsSimple>
  __device__ void apply_rules(Scores& s, Step step, const FoundKey* keys) const {
    const int own_key = step.begin + 2 * (lane_index() % 4);
    if (kIsSimple || __builtin_expect(core::RowScore::is_linear(problem_.score), true)) {
      for_each_score(s, [&](float& score, int r, int) { score *= rules_[r].score.linear_factor(); });
    } else {
      const auto bias_of = [&](int r) {
        const RowIndex row = RowIndex::of(item_, first_row() + lane_index() / 4 + 8 * r);
        return core::RowBias::of(problem_.score.bias, item_.request, row.token, row.head);
      };
      const core::RowBias biases[] = {bias_of(0), bias_of(1)};
      for_each_score(s, [&](float& score, int r, int key) {
        const float bias = C::kHasLists ? 0 : biases[r].at(problem_.score.bias, own_key + key);
        score = rules_[r].score.logit(score, own_key + key, problem_.score.soft_cap, bias);
      });
    }
    if constexpr (C::kHasLists) {
      return for_each_score(s, [&](float& score, int, int key) {
        if (keys[own_key - step.begin + key].k == nullptr) score = -core::kInfinity;
      });
    }
    if (step.end - step.begin == C::kKeys && unmasked_.covers(step.begin, C::kKeys)) return;
    uint32_t visible[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) visible[r] = entries_within(rules_[r].window, step.end, own_key);
    if (!kIsSimple && __builtin_expect(lookup().mask != nullptr, false)) {
      apply_mask<C::kKeys>(visible, lookup(), item_.request, {rules_[0].token, rules_[1].token}, own_key, step.end);
    }
    for_each_score(s, [&](float& score, int r, int key) {
      if ((visible[r] >> (key / 8 * 2 + key % 2) & 1) == 0) score = -core::kInfinity;
    });
  }

  const core::Problem& problem_;
  Shared<C>& shared_;
  const core::WorkItem& item_;
  float o_[C::kWarpChannels / 8][4] = {};
  float v_unit_ = 1;
  core::KeyRange unmasked_ = unmasked_keys(lookup(), item_);
  RowRule rules_[2];
  core::SoftmaxState states_[2] = {core::SoftmaxState::empty(), core::SoftmaxState::empty()};
};

}  // namespace rapt::gpu::general
