// A math warp's products in the striped kernel, over its stripe of 16 rows by 32 keys: with 16-bit keys, and with FP8
// ones, which are dequantised in registers. A thread has rows g and g + 8.
#pragma once

#include "cuda/common/query_scaling.cuh"
#include "cuda/kernels/striped/shared.cuh"

namespace rapt::gpu::striped {

using Output = float[kStripeChannels / 8][4];

// Where a lane points ldmatrix, for 16 keys of a stripe.
__device__ __forceinline__ uint32_t row_for_scores(uint32_t stripe, int first_key, uint32_t lane) {
  return stripe + (lane % 8 + lane / 16 * 8) * kRowBytes + first_key * kRowBytes;
}

template <class C>
class WideProducts {
 public:
  // From the stripe where they have landed.
  __device__ __forceinline__ void read_queries(uint32_t stripe, uint32_t lane) {
    const uint32_t own_row = stripe + lane % kRows * kRowBytes;
#pragma unroll
    for (int k = 0; k < kStripeChannels / 16; ++k) q_[k] = ptx::ldmatrix(own_row + (lane & 16) + 32 * k);
    const uint4 tail = ptx::ldmatrix(own_row + kTailOffset);
    q_tail_ = {tail.x, tail.y};
    __syncwarp();  // the scores take their place
  }

  // Of 16 keys.
  __device__ __forceinline__ void score(float (&s)[2][4], uint32_t stripe, int first_key, uint32_t thread) const {
    const uint32_t lane = thread % kWarpSize, own_row = row_for_scores(stripe, first_key, lane);
    const uint4 tails = ptx::ldmatrix(own_row + kTailOffset);
    ptx::mma_sync<C::kType>(s[0], q_tail_, tails.x), ptx::mma_sync<C::kType>(s[1], q_tail_, tails.z);
#pragma unroll
    for (int k = 0; k < kStripeChannels / 16; ++k) {
      const uint4 keys = ptx::ldmatrix(own_row + (lane & 8) * 2 + 32 * k);
      ptx::mma_sync<C::kType>(s[0], q_[k], {keys.x, keys.y});
      ptx::mma_sync<C::kType>(s[1], q_[k], {keys.z, keys.w});
    }
  }

  static __device__ __forceinline__ void add_values(Output& o, const uint4 (&p)[2], uint32_t own_row) {
#pragma unroll
    for (int k = 0; k < kStripeChannels / 8; ++k) {
      const uint4 values = ptx::ldmatrix_trans(own_row + 16 * k);
      ptx::mma_sync<C::kType>(o[k], p[0], {values.x, values.y});
      ptx::mma_sync<C::kType>(o[k], p[1], {values.z, values.w});
    }
  }

  // Channel k of the thread's nth vector of a row.
  static __device__ __forceinline__ float output(const Output& o, int r, int nth, int k) {
    return o[4 * nth + k / 2][2 * r + k % 2];
  }

 private:
  uint4 q_[kStripeChannels / 16];
  uint2 q_tail_;
};

// ldmatrix hands a lane codes 4c to 4c + 3 of every 16. A dot product ignores order, so Q simply follows.
inline constexpr int kBlocks = kStripeChannels / 16;
using QueryBlocks = uint2[2][kBlocks + 1];  // by row. The last is of the tail

// Straight into registers. Calls visit(r, index) for each row.
template <class Visit>
__device__ __forceinline__ void load_query_blocks(QueryBlocks& q, const AttentionParams& params,
                                                  const core::WorkItem& item, uint32_t thread, Visit visit) {
  const core::Problem& problem = params.problem;
  const int warp = thread / kWarpSize, own = thread % 4 * 4;
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const int row = min(static_cast<int>(thread % kWarpSize / 4 + 8 * r), item.rows() - 1);
    const RowIndex index = RowIndex::of(params.tiling, item, row);
    const auto load = [&](const core::RowsView& rows, int channel, int dim) -> uint2 {
      if (channel >= dim) return {};
      const char* from = index.in(rows, item);
      if (problem.dims.dtype == DType::kE4M3) return {__ldca(reinterpret_cast<const uint32_t*>(from + channel))};
      return __ldca(reinterpret_cast<const uint2*>(from + 2 * channel));
    };
#pragma unroll
    for (int k = 0; k < kBlocks; ++k)
      q[r][k] = load(problem.q, warp * kStripeChannels + 16 * k + own, problem.main_dim);
    q[r][kBlocks] = load(problem.q_tail, 16 * warp + own, problem.dims.head_dim - problem.main_dim);
    visit(r, index);
  }
}

__device__ __forceinline__ uint4 query_fragment(const QueryBlocks& q, int k) {
  return {q[0][k].x, q[1][k].x, q[0][k].y, q[1][k].y};
}

template <class C>
class CodeProducts {
 public:
  // And with them the factors from their dot products to the real ones.
  __device__ __forceinline__ void load_queries(const AttentionParams& params, const core::WorkItem& item,
                                               uint32_t thread) {
    const core::Problem& problem = params.problem;
    load_query_blocks(q_, params, item, thread, [&](int r, RowIndex index) {
      units_[r] = problem.cached.k_scale.at(item.request.index, item.kv_head) *
                  core::scale_of_query(problem, item.request.index, item.kv_head, index.head);
    });
  }

  __device__ __forceinline__ void convert_queries(DType type) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      if (type == DType::kE4M3) {
#pragma unroll
        for (uint2& pairs : q_[r]) pairs = ptx::dequantise<DType::kE4M3>(pairs.x);
      } else if (type == DType::kBFloat16) {
        QueryScaling scaling;
#pragma unroll
        for (const uint2& pairs : q_[r]) scaling.look_at(pairs.x, pairs.y);
        scaling.settle();
#pragma unroll
        for (uint2& pairs : q_[r]) pairs = {scaling.converted(pairs.x), scaling.converted(pairs.y)};
        units_[r] *= scaling.unit();
      }
    }
  }

  __device__ __forceinline__ void score(float (&s)[2][4], uint32_t stripe, int first_key, uint32_t thread) const {
    const uint32_t lane = thread % kWarpSize, own_row = row_for_scores(stripe, first_key, lane);
    const auto multiply = [&](int k, uint32_t first_keys, uint32_t last_keys) {
      const uint4 q = query_fragment(q_, k);
      ptx::mma_sync<C::kType>(s[0], q, ptx::dequantise<C::kCache>(first_keys));
      ptx::mma_sync<C::kType>(s[1], q, ptx::dequantise<C::kCache>(last_keys));
    };
    const uint4 tails = ptx::ldmatrix(own_row + kTailOffset);
    multiply(kBlocks, tails.x, tails.z);
#pragma unroll
    for (int k = 0; k < kBlocks; k += 2) {
      const uint4 keys = ptx::ldmatrix(own_row + (lane & 8) * 2 + 16 * k);
      multiply(k, keys.x, keys.z), multiply(k + 1, keys.y, keys.w);
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) s[i / 4][i % 4] *= units_[i / 2 % 2];
  }

  // The even channels of every 16, and then the odd ones.
  static __device__ __forceinline__ void add_values(Output& o, const uint4 (&p)[2], uint32_t own_row) {
#pragma unroll
    for (int k = 0; k < kBlocks; ++k) {
      const uint4 codes = ptx::ldmatrix_trans(own_row + 16 * k);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint2 first = ptx::dequantise<C::kCache, true>(half == 0 ? codes.x : codes.z);
        const uint2 last = ptx::dequantise<C::kCache, true>(half == 0 ? codes.y : codes.w);
        ptx::mma_sync<C::kType>(o[2 * k], p[half], {first.x, last.x});
        ptx::mma_sync<C::kType>(o[2 * k + 1], p[half], {first.y, last.y});
      }
    }
  }

  static __device__ __forceinline__ float output(const Output& o, int r, int nth, int k) {
    return o[4 * nth + k / 4 * 2 + k % 2][2 * r + k / 2 % 2];
  }

 private:
  QueryBlocks q_;
  float units_[2];
};

}  // namespace rapt::gpu::striped
