// One warp's arithmetic in the decode program. Operands are swapped, S' = K Q' and O' = V' P', so that keys
// fill the 16 rows of mma.sync and a warp's 8 packed query rows its 8 columns. With g = lane / 4 and c = lane % 4, a
// lane holds rows 2c and 2c + 1: their scores for keys g and g + 8 of every 16, and their outputs for two of every 16
// channels.
#pragma once

#include "cuda/common/query_scaling.cuh"
#include "cuda/common/rows.cuh"
#include "cuda/common/threads.cuh"
#include "cuda/kernels/decode/queries.cuh"
#include "cuda/ptx/matrix.cuh"

namespace rapt::gpu::decode {

// A lane's four dot products with 16 keys, as logits in base 2 under the rarer rules. Those that the mask hides are
// -inf.
__device__ __forceinline__ float4 apply_rare_rules(const AttentionParams& params, const core::Lookup& lookup,
                                                   const core::WorkItem& item, float4 dots, int first_row,
                                                   int first_key) {
  const core::ScoreView& score = params.problem.score;
  float x[] = {dots.x, dots.y, dots.z, dots.w};
#pragma unroll 1
  for (int r = 0; r < 2; ++r) {
    const RowIndex row = RowIndex::of(params.tiling, item, min(first_row + r, item.rows() - 1));
    const auto rule = core::RowScore::of(score, item.request, row.token, row.head, 1);
    const auto bias = core::RowBias::of(score.bias, item.request, row.token, row.head);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int key = min(first_key + 8 * half, item.keys.end - 1);
      const bool is_seen = lookup.mask == nullptr || core::mask_allows(lookup, item.request, row.token, key);
      const float dot = x[2 * half];
      x[2 * half] = x[2 * half + 1];
      x[2 * half + 1] = is_seen ? rule.logit(dot, key, score.soft_cap, bias.at(score.bias, key)) : -core::kInfinity;
    }
  }
  return {x[0], x[1], x[2], x[3]};
}

// The softmax of 8 packed rows over the KV blocks that one warp is given.
template <class C>
class WarpAttention {
 public:
  __device__ __forceinline__ void request_queries(const AttentionParams& params, const core::WorkItem& item,
                                                  int first_row, uint32_t rows) {
    dot_scales_[0] = copy_queries<C>(params, item, first_row, rows);
  }

  // ptxas gives the loads of scales and of page ids one scoreboard. Were a scale first awaited in the main loop, the
  // products would wait for the next page id, and so for the copies before that.
  __device__ __forceinline__ void wait_for_scales() const { ptx::wait_for_value(__float_as_uint(dot_scales_[0])); }

  // Once the queries have landed in `rows`.
  __device__ __forceinline__ void start(const AttentionParams& params, const core::Lookup& lookup,
                                        const core::WorkItem& item, int first_row, uint32_t rows) {
    read_queries<C>(q_, params, rows);
    has_rare_rules_ = !C::kIsPlain && uniform(!params.has_linear_scores || lookup.mask != nullptr) != 0;
    dot_scales_[0] = dot_scales_[1] = dot_scales_[0] * (has_rare_rules_ ? 1 : params.linear_scale);
    first_row_ = first_row + 2 * (lane_index() % 4);
    if (!C::kIsPlain && !C::kHasLists && params.problem.score.bias) prefetch_bias(params, item, first_row);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const core::KeyRange window = core::keys_in_window<!C::kHasLists>(item.request, row_index(params, item, r).token);
      first_keys_[r] = window.begin - lane_index() / 4;
      key_counts_[r] = max(min(window.end, item.keys.end) - window.begin, 0);
      states_[r] = core::SoftmaxState::empty();
    }
#pragma unroll
    for (auto& block : o_) block[0] = block[1] = block[2] = block[3] = 0;
    if (C::kIsFp8 && params.problem.dims.dtype == DType::kBFloat16) convert_queries_to_float16();
    if (has_fp8_queries<C>(params)) {
#pragma unroll
      for (int r = 0; r < 2; ++r) dot_scales_[r] = of_query_row(dot_scales_[r], r);
    }
  }

  // With lists, `listed` has a bit for each place of the KV block that has a key.
  __device__ __forceinline__ void attend(const AttentionParams& params, const core::Lookup& lookup,
                                         const core::WorkItem& item, uint32_t stage, int first_key, uint32_t listed) {
    float s[kKeyBlocks][4] = {};
    multiply_keys(s, stage);
    for_each_score(s, [&](float& score, int r, int) { score *= dot_scales_[r]; });
    if (!C::kIsPlain && has_rare_rules_) {
#pragma unroll
      for (int block = 0; block < kKeyBlocks; ++block) {
        float(&x)[4] = s[block];
        const float4 logits = apply_rare_rules(params, lookup, item, {x[0], x[1], x[2], x[3]}, first_row_,
                                               first_key + 16 * block + lane_index() / 4);
        x[0] = logits.x, x[1] = logits.y, x[2] = logits.z, x[3] = logits.w;
      }
    }
    for_each_score(s, [&](float& score, int r, int key) {
      const bool is_hidden = C::kHasLists ? (listed >> lane_index() / 4 & 1U << key) == 0
                                          : static_cast<uint32_t>(first_key + key - first_keys_[r]) >= key_counts_[r];
      if (is_hidden) score = -core::kInfinity;
    });
    raise_references(s);
    for_each_score(s, [&](float& score, int r, int) {
      score = biased_probability<C::kMath>(score, core::finite_reference(states_[r].reference));
      states_[r].sum += score;
    });
    multiply_values(s, stage + C::layout().values_offset());
  }

  // As 8 partial rows, whose values are too large by the probabilities' bias.
  __device__ __forceinline__ void store(float* rows) const {
    constexpr int kRowFloats = partial_row_floats(C::kVDim);
    const int g = lane_index() / 4;
    float* own_rows = rows + 2 * (lane_index() % 4) * kRowFloats;
    // With a branch between them, the compiler would copy these shuffles into both of its sides.
    const float sums[] = {sum_of_lanes<4, 16>(states_[0].sum), sum_of_lanes<4, 16>(states_[1].sum)};
    const core::SoftmaxState state{g == 0 ? states_[0].reference : states_[1].reference,
                                   (g == 0 ? sums[0] : sums[1]) * kProbabilityUnbias<C::kMath>};
    if (g < 2) *reinterpret_cast<core::SoftmaxState*>(own_rows + g * kRowFloats + C::kVDim) = state;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      float* row = own_rows + r * kRowFloats;
#pragma unroll
      for (int block = 0; block < kChannelBlocks; ++block) {
        if constexpr (C::kIsFp8) {
          *reinterpret_cast<float2*>(row + 16 * block + 2 * g) = {o_[block][r], o_[block][2 + r]};
        } else {
          row[16 * block + g] = o_[block][r];
          row[16 * block + g + 8] = o_[block][2 + r];
        }
      }
    }
  }

 private:
  static constexpr int kKeyBlocks = C::kKvBlockKeys / 16;
  static constexpr int kQueryBlocks = C::kDim / 16;
  static constexpr int kChannelBlocks = C::kVDim / 16;
  static constexpr int kPairBytes = 32;  // two chunks: what one ldmatrix covers of 16 rows

  // Keys count from the lane's first, which is g.
  template <class Visit>
  static __device__ __forceinline__ void for_each_score(float (&s)[kKeyBlocks][4], Visit visit) {
#pragma unroll
    for (int block = 0; block < kKeyBlocks; ++block) {
#pragma unroll
      for (int i = 0; i < 4; ++i) visit(s[block][i], i % 2, 16 * block + 8 * (i / 2));
    }
  }

  // Rows past the item's last repeat it.
  __device__ __forceinline__ RowIndex row_index(const AttentionParams& params, const core::WorkItem& item,
                                                int r) const {
    return RowIndex::of(params.tiling, item, min(first_row_ + r, item.rows() - 1));
  }

  // Or each KV block would wait for DRAM a second time.
  static __device__ __forceinline__ void prefetch_bias(const AttentionParams& params, const core::WorkItem& item,
                                                       int first_row) {
    const core::BiasView& view = params.problem.score.bias;
    const RowIndex index = RowIndex::of(params.tiling, item, min(first_row + lane_index() / 4, item.rows() - 1));
    const auto [row, position] = core::RowBias::of(view, item.request, index.token, index.head);
    constexpr int kLineEntries = ptx::kLineBytes / 2;
#pragma unroll 1
    for (int distance = max(position - item.keys.end + 1, 0) + lane_index() % 4 * kLineEntries;
         distance < min(view.distances, position - item.keys.begin + 1); distance += 4 * kLineEntries)
      ptx::prefetch_l2(row + 2 * distance);
    __syncwarp();
  }

  // From the lanes that have loaded the query of one of this lane's two columns of scores.
  static __device__ float of_query_row(float value, int r) {
    return __shfl_sync(kAllLanes, value, 4 * (2 * (lane_index() % 4) + r));
  }

  __device__ __forceinline__ void convert_queries_to_float16() {
    QueryScaling scaling;
#pragma unroll
    for (const uint2& pairs : q_) scaling.look_at(pairs.x, pairs.y);
    scaling.settle();
#pragma unroll
    for (uint2& pairs : q_) pairs = {scaling.converted(pairs.x), scaling.converted(pairs.y)};
#pragma unroll
    for (int r = 0; r < 2; ++r) dot_scales_[r] *= of_query_row(scaling.unit(), r);
  }

  __device__ __forceinline__ void multiply_keys(float (&s)[kKeyBlocks][4], uint32_t keys) const {
    constexpr Rows kRows = C::layout().keys();
    const uint32_t own = keys + kRows.chunk_offset(lane_index() % 16, lane_index() / 16);
    // Two chains of dependent products instead of one.
    float odd[kKeyBlocks][4] = {};
#pragma unroll
    for (int pair = 0; pair < kRows.bytes / kPairBytes; ++pair) {
#pragma unroll
      for (int block = 0; block < kKeyBlocks; ++block) {
        const uint4 k = ptx::ldmatrix(kRows.moved(own, 16 * block, 2 * pair));
        if constexpr (C::kIsFp8) {
          const auto dequantised = [](uint32_t first_keys, uint32_t last_keys) {
            const uint2 first = ptx::dequantise<C::kCache>(first_keys), last = ptx::dequantise<C::kCache>(last_keys);
            return uint4{first.x, last.x, first.y, last.y};
          };
          ptx::mma_sync<C::kMath>(s[block], dequantised(k.x, k.y), q_[2 * pair]);
          ptx::mma_sync<C::kMath>(odd[block], dequantised(k.z, k.w), q_[2 * pair + 1]);
        } else {
          ptx::mma_sync<C::kMath>(pair % 2 == 0 ? s[block] : odd[block], k, q_[pair]);
        }
      }
    }
#pragma unroll
    for (int i = 0; i < 4 * kKeyBlocks; ++i) s[i / 4][i % 4] += odd[i / 4][i % 4];
  }

  // New maxima soon become rare, and then a vote replaces the shuffles and the rescaling.
  __device__ __forceinline__ void raise_references(float (&s)[kKeyBlocks][4]) {
    float largest[2] = {-core::kInfinity, -core::kInfinity};
    for_each_score(s, [&](float score, int r, int) { largest[r] = fmaxf(largest[r], score); });
    if (!__any_sync(kAllLanes, largest[0] > states_[0].reference || largest[1] > states_[1].reference)) return;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const float factor = states_[r].raise_to(max_of_lanes<4, 16>(largest[r]));
#pragma unroll
      for (auto& block : o_) block[r] *= factor, block[2 + r] *= factor;
    }
  }

  // A transposing ldmatrix hands a lane channels 2g and 2g + 1 of two FP8 keys. They stand in for A's rows g and g + 8,
  // and get their own numbers back in `store`.
  __device__ __forceinline__ void multiply_values(const float (&p)[kKeyBlocks][4], uint32_t values) {
    constexpr Rows kRows = C::layout().values();
    const int lane = lane_index();
    const uint32_t own = values + kRows.chunk_offset(lane % 8 + lane / 16 * 8, lane / 8 % 2);
#pragma unroll
    for (int block = 0; block < kKeyBlocks; ++block) {
      const uint2 weights = {ptx::movmatrix_trans(ptx::pack<C::kMath>(p[block][0], p[block][1])),
                             ptx::movmatrix_trans(ptx::pack<C::kMath>(p[block][2], p[block][3]))};
#pragma unroll
      for (int pair = 0; pair < kRows.bytes / kPairBytes; ++pair) {
        const uint4 v = ptx::ldmatrix_trans(kRows.moved(own, 16 * block, 2 * pair));
        if constexpr (C::kIsFp8) {
          const auto dequantised = [](uint32_t first_keys, uint32_t last_keys) {
            const uint2 first = ptx::dequantise<C::kCache, true>(first_keys),
                        last = ptx::dequantise<C::kCache, true>(last_keys);
            return uint4{first.x, first.y, last.x, last.y};
          };
          ptx::mma_sync<C::kMath>(o_[2 * pair], dequantised(v.x, v.z), weights);
          ptx::mma_sync<C::kMath>(o_[2 * pair + 1], dequantised(v.y, v.w), weights);
        } else {
          ptx::mma_sync<C::kMath>(o_[pair], v, weights);
        }
      }
    }
  }

  uint2 q_[kQueryBlocks];
  float o_[kChannelBlocks][4];
  bool has_rare_rules_;
  float dot_scales_[2];  // to logits, or under rare rules to the true dot products
  int first_row_;
  int first_keys_[2];  // that the rows see, less g
  uint32_t key_counts_[2];
  core::SoftmaxState states_[2];  // until `store`, each lane has the sums of its own keys only
};

}  // namespace rapt::gpu::decode
