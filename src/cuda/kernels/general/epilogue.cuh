// The general kernel's results, four channels to a thread.
#pragma once

#include "cuda/common/epilogue.cuh"
#include "cuda/kernels/general/config.h"

namespace rapt::gpu::general {

// Calls visit(row, channel) for the vectors of four channels in one of so many shares of an item.
template <class C, class Visit>
__device__ __forceinline__ void for_each_vector(const AttentionParams& params, const core::WorkItem& item, int share,
                                                int shares, Visit visit) {
  const uint32_t row_vectors = partial_channels(params.problem.dims) / 4, all = item.rows() * row_vectors;
  const uint32_t size = core::ceil_div<uint32_t>(all, shares), end = min((share + 1) * size, all);
#pragma unroll 1
  for (uint32_t vector = share * size + threadIdx.x; vector < end; vector += C::kThreads)
    visit(vector / row_vectors, vector % row_vectors * 4);
}

template <class C>
__device__ __forceinline__ void store_result(const AttentionParams& params, const core::WorkItem& item, int row,
                                             int channel, const FloatVector& sum) {
  const RowIndex index = RowIndex::of(params.tiling, item, row);
  const float factor = finish_row<C::kHasLists>(params.problem, item, index, sum.state, channel == 0);
  store_channels<false>(params, index.in(params.problem.out.rows, item), channel, sum, factor);
}

template <class C>
__device__ __forceinline__ void combine_share(const AttentionParams& params, const core::WorkItem& item, int share,
                                              int shares) {
  constexpr int kSplitsAtOnce = 8;
  const int channels = partial_channels(params.problem.dims);
  for_each_vector<C>(params, item, share, shares, [&](int row, int channel) {
    const FloatRows splits{params.partials.slot(item, 0) + row * partial_row_floats(channels),
                           params.partials.slot_floats, channels, channel};
    store_result<C>(params, item, row, channel, sum_of_splits<FloatVector, kSplitsAtOnce>(item.splits, splits));
  });
}

}  // namespace rapt::gpu::general
