// An output warpgroup's sums of one half of V's channels, in their two layouts. For each of a thread's rows, own(nth,
// k) is channel k of its nth vector there, as split_kv.cuh numbers them.
#pragma once

#include "cuda/common/long_sums.cuh"
#include "cuda/kernels/latent/shared.cuh"

namespace rapt::gpu::latent {

using StepFactors = float2[kRows / 2];

using Accumulators = float[kHalfChannels / 2];
using Earlier = EarlierSums<kKvBlockKeys, kHalfChannels / 2, 2>;

// A step of a job, with the sums that wait for its last.
struct Step {
  const core::Tiling& tiling;
  int index;
  int count;
  Earlier& earlier;
  bool may_be_long;  // a list is not, and its bits must not depend on whether its empty steps were cut off

  __device__ bool is_checkpoint() const {
    return may_be_long && Checkpoints<kKvBlockKeys>::is_one(tiling, index, count);
  }

  template <class Sums, class FactorOf>
  __device__ __forceinline__ void before_rescale(Sums& o, FactorOf factor_of) const {
    if (may_be_long && Checkpoints<kKvBlockKeys>::have_begun(tiling, index))
      earlier.follow(reinterpret_cast<Accumulators&>(o), index, count, factor_of);
  }
};

// Read anew each time: the registers are needed for the sums.
__device__ __forceinline__ uint32_t output_thread() { return Place::own().thread - kGroupThreads; }

// P V, over 16-bit values. A warp has 16 rows.
template <class C>
class RowSums {
 public:
  static __device__ int stretch() { return output_thread() / kGroupThreads; }

  __device__ __forceinline__ void clear() { ptx::clear(o_[0]), ptx::clear(o_[1]); }

  // `wait` returns once P and the factors are there.
  template <DType, int, class Wait>
  __device__ __forceinline__ void add(const Step& step, ptx::Operand p, const char* values,
                                      const StepFactors& step_factors, Wait wait) {
    const ptx::Operand v = operand(values, 0, kPanelBytes);
    const float2& own_factors = step_factors[output_thread() % kGroupThreads / 4];
    wait();
    const float factors[] = {own_factors.x, own_factors.y};
    ptx::fence_proxy_async();  // here rather than in the scorer, whose every clock counts
    if (__any_sync(kAllLanes, factors[0] != 1 || factors[1] != 1 || step.is_checkpoint())) {
      step.before_rescale(o_, [&](int i) { return factors[i / 2 % 2]; });
      rescale(o_[0], factors), rescale(o_[1], factors);
    }
    ptx::pin(o_[0]), ptx::pin(o_[1]);
    ptx::wgmma_fence();
#pragma unroll
    for (int j = 0; j < kKvBlockKeys / 16; ++j) {
      ptx::wgmma_values<C::kType>(o_[0], p + 32 * j, v + j * 16 * kPanelRowBytes);
      ptx::wgmma_values<C::kType>(o_[1], p + 32 * j, v + (j * 16 * kPanelRowBytes + kHalfPanels / 2 * kPanelBytes));
    }
    ptx::wgmma_commit();
    ptx::wgmma_wait<0>();
    ptx::pin(o_[0]), ptx::pin(o_[1]);
  }

  template <class Visit>
  __device__ __forceinline__ void for_each_row(int /*rows*/, Visit visit) const {
    constexpr int kOwnPerQuarter = kQuarterChannels / 32;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      visit(first_row() + 8 * r, [&](int nth, int k) {
        return o_[nth / kOwnPerQuarter][nth % kOwnPerQuarter * 16 + k / 2 * 4 + 2 * r + k % 2];
      });
    }
  }

  __device__ __forceinline__ void store_result(const core::Problem& problem, const Ending& ending, int /*rows*/) const {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int row = first_row() + 8 * r, first = stretch() * (kRowVectors / 2) + output_thread() % 4;
      uint4* out = ending.rows[row].out;
      if (!__any_sync(kAllLanes, out != nullptr)) continue;
      const int vectors = out != nullptr ? (problem.dims.v_dim >> 3) - first : 0;
      const float factor = ending.factors[row];
      store_row<C::kType>(o_[0], r, factor, out + first, vectors);
      store_row<C::kType>(o_[1], r, factor, out + first + kQuarterChannels / 8, vectors - kQuarterChannels / 8);
    }
  }

 private:
  // In two quarters: ptxas refuses an instruction that needs more than the 128 registers which the block starts with.
  static constexpr int kQuarterChannels = kHalfChannels / 2;

  static __device__ int first_row() { return Place::own().first_row % kRows; }

  float o_[2][kQuarterChannels / 2];
};

// V' P', over FP8 values. A warp has 64 channels of every row, and lane (g, c) rows 2c and 2c + 1 of every 8.
template <class C>
class ChannelSums {
 public:
  static __device__ int stretch() { return output_thread() / kWarpSize; }

  __device__ __forceinline__ void clear() {
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) ptx::clear(o_[block]);
  }

  template <DType kCodes, int kColumns, class Wait>
  __device__ __forceinline__ void add(const Step& step, ptx::Operand p, const char* values,
                                      const StepFactors& step_factors, Wait wait) {
    const uint32_t thread = output_thread(), warp = thread / kWarpSize % kGroupWarps;
    const uint32_t own = fragment_address(values + warp / 2 * kPanelBytes, thread % 16, thread) ^ warp % 2 * 64;
    wait();
    const float2 some = step_factors[thread % kWarpSize];
    ptx::fence_proxy_async();
    if (__any_sync(kAllLanes, some.x != 1 || some.y != 1 || step.is_checkpoint())) {
      const float2* own_factors = step_factors + thread % 4 * 2;
      step.before_rescale(o_, [&](int i) {
        const float2& factors = own_factors[i % (kRows / 2) / 8 * 8 + i % 2];
        return i % 8 < 4 ? factors.x : factors.y;
      });
      rescale_rows(own_factors);
    }
    pin();
    // The registers hold two fragments.
    multiply_codes<kCodes, kValues, kBlocks * kKvBlockKeys / 16, 1, 2>(
        [&](int pair) { return (own ^ pair % 2 * 32) + pair / 2 * 16 * kPanelRowBytes; },
        [&](int n, const uint32_t* v) {
          ptx::wgmma_scores<C::kType>(first_columns<kColumns>(o_[n % kBlocks]), v, p + n / kBlocks * 32);
        });
    ptx::wgmma_wait<0>();
    pin();
  }

  // By the whole warp, for every 8 rows that the job has some of.
  template <class Visit>
  __device__ __forceinline__ void for_each_row(int rows, Visit visit) const {
#pragma unroll
    for (int i = 0; i < kRows / 4; ++i) {
      if (i % 2 == 0 && 4 * i >= rows) break;
      visit(i / 2 * 8 + output_thread() % 4 * 2 + i % 2,
            [&](int /*nth*/, int k) { return o_[k / 2][i / 2 * 4 + k % 2 * 2 + i % 2]; });
    }
  }

  __device__ __forceinline__ void store_result(const core::Problem& problem, const Ending& ending, int rows) const {
    with_output_type<C::kOutType>(problem, [&](auto type) {
      for_each_row(rows, [&](int row, auto own) {
        char* out = reinterpret_cast<char*>(ending.rows[row].out);
        if (out == nullptr) return;
        const float sums[] = {own(0, 0), own(0, 1), own(0, 2), own(0, 3), own(0, 4), own(0, 5), own(0, 6), own(0, 7)};
        store_vector<type, typename C::Lanes>(problem, out, output_thread() / 4, sums, ending.factors[row]);
      });
    });
  }

 private:
  static constexpr int kBlocks = kHalfChannels / kGroupRows;

  __device__ __forceinline__ void pin() {
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) ptx::pin(o_[block]);
  }

  // A pair of factors is for rows 8 apart.
  __device__ __forceinline__ void rescale_rows(const float2* own_factors) {
#pragma unroll
    for (int i = 0; i < kRows / 8; ++i) {
      const float2 factors = own_factors[i / 2 * 8 + i % 2];
#pragma unroll
      for (int k = 0; k < 2 * kBlocks; ++k) {
        float* sums = &o_[k / 2][i / 2 * 8 + k % 2 * 2 + i % 2];
        sums[0] *= factors.x, sums[4] *= factors.y;
      }
    }
  }

  float o_[kBlocks][kRows / 2];
};

}  // namespace rapt::gpu::latent
