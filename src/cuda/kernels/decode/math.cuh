// The decode program's math warps. Operands are swapped, S' = K Q' and O' = V' P', so that keys fill the 16 rows of
// mma.sync and a warp's 8 packed query rows its 8 columns. With g = lane / 4 and c = lane % 4, a lane holds rows 2c and
// 2c + 1: their scores for keys g and g + 8 of every 16, and their outputs for two of every 16 channels.
#pragma once

#include "cuda/kernels/decode/shared.cuh"
#include "cuda/parts/completion.cuh"

namespace rapt::gpu::decode {

template <class C>
class WarpAttention {
 public:
  __device__ WarpAttention(const core::Problem& problem, const core::Lookup& lookup, const core::Item& item,
                           int first_row) {
    // Only these may come from the previous kernel. Otherwise the first job's rules are ready when it ends.
    if (problem.cached.k_scale.per_head != nullptr || problem.score.alibi_slopes) ptx::wait_for_previous_kernel();
    const float k_scale = problem.cached.k_scale.at(item.request.index, item.kv_head);
#pragma unroll
    for (int r = 0; r < 2; ++r)
      rules_[r] = RowRule::of(problem, lookup, item, first_row + 2 * (lane_index() % 4) + r, k_scale);
  }

  // ldmatrix hands a lane channels 4c to 4c + 3 of an FP8 key. A dot product ignores order, so Q simply follows.
  __device__ void read_queries(const char* rows, DType type) {
    const int lane = lane_index();
    if constexpr (C::kIsFp8) {
      const auto* own = reinterpret_cast<const uint2*>(rows + lane / 4 * C::layout().query_row_bytes()) + lane % 4;
#pragma unroll
      for (int block = 0; block < kChannelBlocks; ++block) q_[block] = own[4 * block];
      if (type == DType::kBFloat16) convert_queries_to_float16();
    } else {
      const uint32_t own = ptx::shared_address(rows) + lane % 8 * C::layout().query_row_bytes() + lane / 8 * 16;
#pragma unroll
      for (int block = 0; block < kChannelBlocks; block += 2) {
        const uint4 q = ptx::load_matrices(own + 32 * block);
        q_[block] = {q.x, q.y};
        q_[block + 1] = {q.z, q.w};
      }
    }
  }

  // `is_plain` promises that every row sees every key of the step, with a linear score.
  __device__ void attend(const core::Problem& problem, const core::Lookup& lookup, const core::Item& item,
                         uint32_t stage, int first_key, bool is_plain) {
    float s[kKeyBlocks][4] = {};
    multiply_keys(s, stage);
    if (is_plain) {
      for_each_score(s, [&](float& score, int r, int) { score *= rules_[r].score.linear_factor(); });
    } else {
      for_each_score(s, [&](float& score, int r, int key) {
        const bool is_seen = rules_[r].sees(lookup, item, first_key + key, item.keys.end);
        score = is_seen ? rules_[r].score.logit(score, first_key + key, problem.score.soft_cap) : -core::kInfinity;
      });
    }
    raise_references(s);
    for_each_score(s, [&](float& score, int r, int) {
      score = biased_probability<C::kMath>(score, core::finite_reference(states_[r].reference));
      states_[r].sum += score;
    });
    multiply_values(s, stage + C::layout().values_offset());
  }

  __device__ void store(Shared<C> shared, int warp) {
    const int g = lane_index() / 4;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int row = 2 * (lane_index() % 4) + r;
      const float sum = sum_of_lanes<4, 16>(states_[r].sum) * kProbabilityUnbias<C::kMath>;
      if (g == 0) shared.state(warp, row) = {states_[r].reference, sum};
#pragma unroll
      for (int block = 0; block < kChannelBlocks; ++block) {
        const auto at = [&](int channel) { return shared.accumulator(warp, row, block % 2 * 16 + channel, block / 2); };
        if constexpr (C::kIsFp8) {
          *reinterpret_cast<float2*>(at(2 * g)) = {o_[block][r], o_[block][2 + r]};
        } else {
          *at(g) = o_[block][r];
          *at(g + 8) = o_[block][2 + r];
        }
      }
    }
  }

 private:
  static constexpr int kKeyBlocks = C::kStepKeys / 16;
  static constexpr int kChannelBlocks = C::kDim / 16;
  static constexpr int kChunkPairs = C::kRowBytes / 32;  // what one ldmatrix covers of 16 rows

  template <class Visit>
  static __device__ void for_each_score(float (&s)[kKeyBlocks][4], Visit visit) {
#pragma unroll
    for (int block = 0; block < kKeyBlocks; ++block) {
#pragma unroll
      for (int i = 0; i < 4; ++i) visit(s[block][i], i % 2, 16 * block + 8 * (i / 2) + lane_index() / 4);
    }
  }

  // A power of two per row brings the largest element to 2^14. Then all down to 2^-28 of it convert exactly.
  __device__ void convert_queries_to_float16() {
    uint32_t largest = 0;
#pragma unroll
    for (const uint2& pairs : q_) largest = __vmaxu2(largest, __vmaxu2(pairs.x & 0x7FFF7FFF, pairs.y & 0x7FFF7FFF));
    largest =
        reduce_lanes<1, 2>(max(largest >> 16, largest & 0xFFFF), [](uint32_t a, uint32_t b) { return max(a, b); });
    const int excess = max(static_cast<int>(largest >> 7) - 127 - 14, -64);
    const auto power_of_two = [](int exponent) { return __int_as_float((127 + exponent) << 23); };
    const auto convert = [factor = power_of_two(-excess)](uint32_t pair) {
      return ptx::pack<DType::kFloat16>(__uint_as_float(pair << 16) * factor,
                                        __uint_as_float(pair & 0xFFFF0000) * factor);
    };
#pragma unroll
    for (uint2& pairs : q_) pairs = {convert(pairs.x), convert(pairs.y)};
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      rules_[r].score.dot_scale *= power_of_two(__shfl_sync(kAllLanes, excess, 4 * (2 * (lane_index() % 4) + r)));
    }
  }

  __device__ void multiply_keys(float (&s)[kKeyBlocks][4], uint32_t keys) const {
    constexpr Layout kLayout = C::layout();
    const uint32_t own = keys + kLayout.chunk_offset(lane_index() % 16, lane_index() / 16);
    // Two chains of dependent products instead of one.
    float odd[kKeyBlocks][4] = {};
#pragma unroll
    for (int pair = 0; pair < kChunkPairs; ++pair) {
#pragma unroll
      for (int block = 0; block < kKeyBlocks; ++block) {
        const uint4 k = ptx::load_matrices(kLayout.moved(own, 16 * block, 2 * pair));
        if constexpr (C::kIsFp8) {
          const auto widened = [](uint32_t first_keys, uint32_t last_keys) {
            const uint2 first = ptx::widen<C::kCache>(first_keys), last = ptx::widen<C::kCache>(last_keys);
            return uint4{first.x, last.x, first.y, last.y};
          };
          ptx::multiply_add<C::kMath>(s[block], widened(k.x, k.y), q_[2 * pair]);
          ptx::multiply_add<C::kMath>(odd[block], widened(k.z, k.w), q_[2 * pair + 1]);
        } else {
          ptx::multiply_add<C::kMath>(pair % 2 == 0 ? s[block] : odd[block], k, q_[pair]);
        }
      }
    }
#pragma unroll
    for (int i = 0; i < 4 * kKeyBlocks; ++i) s[i / 4][i % 4] += odd[i / 4][i % 4];
  }

  // New maxima soon become rare, and then a vote replaces the shuffles and the rescaling.
  __device__ void raise_references(float (&s)[kKeyBlocks][4]) {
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
  __device__ void multiply_values(const float (&p)[kKeyBlocks][4], uint32_t values) {
    constexpr Layout kLayout = C::layout();
    const int lane = lane_index();
    const uint32_t own = values + kLayout.chunk_offset(lane % 8 + lane / 16 * 8, lane / 8 % 2);
#pragma unroll
    for (int block = 0; block < kKeyBlocks; ++block) {
      const uint2 weights = {ptx::transposed(ptx::pack<C::kMath>(p[block][0], p[block][1])),
                             ptx::transposed(ptx::pack<C::kMath>(p[block][2], p[block][3]))};
#pragma unroll
      for (int pair = 0; pair < kChunkPairs; ++pair) {
        const uint4 v = ptx::load_matrices_transposed(kLayout.moved(own, 16 * block, 2 * pair));
        if constexpr (C::kIsFp8) {
          const auto widened = [](uint32_t first_keys, uint32_t last_keys) {
            const uint2 first = ptx::widen<C::kCache, true>(first_keys), last = ptx::widen<C::kCache, true>(last_keys);
            return uint4{first.x, first.y, last.x, last.y};
          };
          ptx::multiply_add<C::kMath>(o_[2 * pair], widened(v.x, v.z), weights);
          ptx::multiply_add<C::kMath>(o_[2 * pair + 1], widened(v.y, v.w), weights);
        } else {
          ptx::multiply_add<C::kMath>(o_[pair], v, weights);
        }
      }
    }
  }

  uint2 q_[kChannelBlocks];
  float o_[kChannelBlocks][4] = {};
  RowRule rules_[2];
  // Until `store`, each lane has the sums of its own keys only.
  core::SoftmaxState states_[2] = {core::SoftmaxState::empty(), core::SoftmaxState::empty()};
};

// Each job chooses its own tile: its blocks of 8 rows go to different warps, and the warps left over take turns on the
// steps. So one token of a small group uses all warps on its keys, and a draft reads its keys once for all its rows.
template <class C>
__device__ __forceinline__ void run_math(const AttentionParams& params, Shared<C> shared, int warp) {
  const core::Problem& problem = params.problem;
  const DecodeGeometry& geometry = params.decode;
  Control& control = shared.control();
  const uint32_t ring = ptx::shared_address(shared.ring());

  RingPosition queries{};

  control.jobs.for_each([&](const Job& job) {
    const core::Item& item = job.item;
    const Threads<kDecodeMath> threads{ptx::unhoisted_value(warp * kWarpSize + lane_index()),
                                       geometry.math_warps * kWarpSize};
    control.tracer.begin(params, threads.index == 0, item);
    const int log2_row_blocks = 32 - __clz((item.rows() - 1) / kWarpRows);
    const int turns = geometry.math_warps >> log2_row_blocks;
    const int turn = warp >> log2_row_blocks;
    const core::KeyRange plain =
        core::RowScore::is_linear(problem.score) ? unmasked_keys(control.lookup, item) : core::KeyRange{};
    const int end = item.keys.end;
    int key = item.keys.begin + turn * C::kStepKeys;
    RingPosition at = job.first_stage;
    at.advance(turn, geometry.stages);
    const auto make_completion = [&] { return Completion(params, item, threads, C::kDim / Strip::kChannels); };
    const Completion early = make_completion();
    // Warps beyond the last block of rows repeat it.
    const int first_row = min(warp - (turn << log2_row_blocks), (item.rows() - 1) / kWarpRows) * kWarpRows;
    WarpAttention<C> attention(problem, control.lookup, item, first_row);
    ptx::wait_for_previous_kernel();
    if (is_merged_at_end(params, item)) {
      early.mark_pending();
      __syncwarp();
      if (lane_index() == 0) control.splits.is_marked(item).arrive();
    }
    control.queries.wait_until_full(queries);
    attention.read_queries(shared.query(first_row), problem.dims.dtype);
    __syncwarp();
    if (lane_index() == 0) control.queries.release(queries);
    queries.advance(1, 1);
#pragma unroll 1
    for (; key < end; key += turns * C::kStepKeys, at.advance(turns, geometry.stages)) {
      control.stages.wait_until_full(at);
      attention.attend(problem, control.lookup, item, ring + at.stage * C::layout().stage_bytes(), key,
                       plain.covers(key, C::kStepKeys));
      __syncwarp();
      if (lane_index() < turns) control.stages.release(at);
    }

    threads.sync();  // the previous job's accumulators have been read
    // A shuffle keeps the addresses from being computed early, and held through the loop.
    attention.store(shared, uniform(threads.index) / kWarpSize);
    threads.sync();
    // At head dim 256 the loop has no registers to hold the early one.
    const Completion completion = C::kDim <= 128 ? early : make_completion();
    completion.store([&](int row, int channel) {
      const int warp_row = row % kWarpRows;
      const core::SoftmaxState* states = &shared.state(row / kWarpRows, warp_row);
      const float* values = shared.accumulator(row / kWarpRows, warp_row, channel % 32, channel / 32);
      Strip strip = merge_strips<4>(turns, [&](int nth) {
        const int rows_on = nth * (kWarpRows << log2_row_blocks);
        const auto* halves = reinterpret_cast<const float4*>(values + rows_on * C::kDim);
        return Strip{states[rows_on], halves[0], halves[1]};
      });
      strip.scale(problem.cached.v_scale.at(item.request.index, item.kv_head) * kProbabilityUnbias<C::kMath>);
      return strip;
    });
    if (params.tiling.most_chunks > 0 && completion.is_last_to_arrive()) completion.merge(control.tracer);
    control.tracer.end(params, threads.index == 0);
  });

  const Threads<kDecodeMath> threads{ptx::unhoisted_value(warp * kWarpSize + lane_index()),
                                     geometry.math_warps * kWarpSize};
  control.splits.merge(params, control.tracer, threads.index == 0, [&](const core::Item& item, bool takes_all) {
    Completion(ptx::unhoisted(params), item, threads, C::kDim / Strip::kChannels).merge_slices(takes_all);
  });
}

}  // namespace rapt::gpu::decode
