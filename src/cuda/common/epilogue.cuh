// The end of a row: its sink, its LSE and its way to the output.
#pragma once

#include "cuda/common/rows.cuh"
#include "cuda/common/split_kv.cuh"
#include "cuda/ptx/copy.cuh"
#include "cuda/ptx/matrix.cuh"

namespace rapt::gpu {

// Returns the factor for what has been summed under `state`, which covers all the row's keys. With lists, its
// reference must be the largest logit.
template <bool kHasLists = false>
__device__ __forceinline__ float finish_row(const core::Problem& problem, const core::WorkItem& item, RowIndex row,
                                            core::SoftmaxState state, bool stores_lse) {
  const bool has_maxima = kHasLists && problem.sparse.max_logits != nullptr;
  if (__builtin_expect(core::rows_only_normalise(problem) && !has_maxima && !item.request.fault, true))
    return state.normaliser();
  const core::RowResult result = core::finish_row(problem, item.request, row.token, row.head, state);
  if constexpr (kHasLists) {
    if (stores_lse) core::store_statistics(problem, item.request, row.token, row.head, state, result.lse);
  } else if (problem.out.lse != nullptr && stores_lse) {
    problem.out.lse_at(item.request.q_begin + row.token, row.head) = result.lse;
  }
  return result.factor;
}

// By one thread. An SM's first access to a page of memory waits for its translation, which should not be at the end.
__device__ __forceinline__ void touch_destinations(const AttentionParams& params, const core::WorkItem& item) {
  const core::OutputView& out = params.problem.out;
  const int row = item.request.q_begin + item.first_token;
  ptx::prefetch_l2(out.rows.row(row, item.first_head));
  if (out.lse != nullptr) ptx::prefetch_l2(&out.lse_at(row, item.first_head));
  if (item.splits > 1) ptx::prefetch_l2(params.partials.slot(item, item.split));
}

// Calls store(type) with the 16-bit type of the output as a constant.
template <DType kOutType, class Store>
__device__ __forceinline__ void with_output_type(const core::Problem& problem, Store store) {
  if (kOutType == DType::kFloat16 || (kOutType == kAnyType && problem.out.dtype == DType::kFloat16)) {
    store(std::integral_constant<DType, DType::kFloat16>{});
  } else {
    store(std::integral_constant<DType, DType::kBFloat16>{});
  }
}

// Into a row of the output, as far as V's dim reaches.
template <bool kIsAligned>
__device__ __forceinline__ void store_channels(const AttentionParams& params, char* row, int channel, FloatVector sum,
                                               float factor) {
  const DType dtype = params.problem.out.dtype;
  sum.scale(factor);
  const uint2 pairs = ptx::pack(dtype, {sum[0], sum[1], sum[2], sum[3]});
  if (kIsAligned || params.output_is_aligned) {
    __stwb(reinterpret_cast<uint2*>(row + 2 * channel), pairs);
  } else {
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      if (channel + k >= params.problem.dims.v_dim) break;
      if (dtype == DType::kFloat32) {
        __stwb(reinterpret_cast<float*>(row) + channel + k, sum[k]);
      } else {
        __stwb(reinterpret_cast<uint16_t*>(row) + channel + k, (k < 2 ? pairs.x : pairs.y) >> k % 2 * 16);
      }
    }
  }
}

// All that ends a row besides its keys, for a kernel with a warp that can work it out beforehand.
struct alignas(16) RowDestination {
  char* out;
  float* lse;  // or null
  core::RowEnding ending;
  float unit;  // from the accumulators to values under their state

  template <bool kIsAligned>
  __device__ __forceinline__ void store(const AttentionParams& params, int channel, const FloatVector& sum) const {
    const core::RowResult result = ending.finish(params.problem.out, sum.state);
    store_channels<kIsAligned>(params, out, channel, sum, result.factor * unit);
    if (lse != nullptr && channel == 0) __stwb(lse, result.lse);
  }
};

}  // namespace rapt::gpu
