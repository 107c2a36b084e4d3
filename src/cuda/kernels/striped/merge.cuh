// The striped kernel's split units. Each split's block merges some of the vectors from all splits.
#pragma once

#include "cuda/kernels/latent/vectors.cuh"
#include "cuda/kernels/striped/shared.cuh"

namespace rapt::gpu::striped {

__device__ __forceinline__ uint4* partial_vectors(const AttentionParams& params, const core::WorkItem& item, int split) {
  return reinterpret_cast<uint4*>(params.partials.slots) +
         static_cast<uint32_t>(item.partial_slot(split)) * (kPartialFloats / 4);
}

__device__ __forceinline__ float2* partial_states(const AttentionParams& params, const core::WorkItem& item, int row) {
  return reinterpret_cast<float2*>(partial_vectors(params, item, 0) + kRows * kRowVectors) + row * kMaxSplits;
}

// A slice is a vector for each thread, or with many splits for each few threads, which then share them. A warp's lanes
// share at most four ways, so that it reads whole lines. Beyond that, warps share through `space`.
template <DType kType>
__device__ __forceinline__ void merge_slices(const AttentionParams& params, const core::WorkItem& item, bool takes_all,
                                             Strip (&space)[kMathThreads]) {
  constexpr int kAtOnce = 4;
  static_assert(kMaxSplits <= kAtOnce * 4 * kMathWarps);
  const uint32_t thread = math_thread(), lane = thread % kWarpSize, warp = thread / kWarpSize;
  const int splits = item.splits;
  const int log2_sharers = 31 - __clz(max(splits / kAtOnce, 1));
  const int log2_lanes = min(log2_sharers, 2), log2_warps = log2_sharers - log2_lanes;
  const uint32_t warp_vectors = kWarpSize >> log2_lanes, slice_vectors = kMathThreads >> log2_sharers;
  const int first_piece = (warp & ((1 << log2_warps) - 1)) << log2_lanes | lane >> (5 - log2_lanes);
  const uint32_t piece_stride = kPartialFloats / 4;
  const float unit = accumulator_unit(params.problem.cached, item);
#pragma unroll 1
  for (uint32_t vector = (takes_all ? 0 : item.split) * slice_vectors + (warp >> log2_warps) * warp_vectors +
                         (lane & (warp_vectors - 1));
       vector < item.rows() * kRowVectors; vector += (takes_all ? 1 : splits) * slice_vectors) {
    const uint4* vectors = partial_vectors(params, item, 0) + vector;
    const float2* states = partial_states(params, item, vector / kRowVectors);
    const latent::Destination to = latent::Destination::of(params, item, vector / kRowVectors);
    auto state = core::SoftmaxState::empty();
    float sums[8] = {};
#pragma unroll 1
    for (int first = first_piece; first < splits;) {
      uint4 x[kAtOnce];
      float2 others[kAtOnce];
      uint32_t largest_bits = 0;
      float reference = -core::kInfinity;
#pragma unroll
      for (int k = 0; k < kAtOnce; ++k) {
        // Loading the last one again, at no weight, is quicker than a branch.
        const uint32_t split = min(first + (k << log2_sharers), splits - 1);
        x[k] = ptx::poll(vectors + split * piece_stride), others[k] = ptx::poll(states + split);
      }
#pragma unroll
      for (int k = 0; k < kAtOnce; ++k) {
        for (const uint32_t bits :
             {x[k].x, x[k].y, x[k].z, x[k].w, __float_as_uint(others[k].x), __float_as_uint(others[k].y)})
          largest_bits = max(largest_bits, bits);
        reference = fmaxf(reference, others[k].x);
      }
      if (largest_bits == kPendingBits && !ptx::timed_out()) continue;
      const float factor = state.raise_to(reference);
#pragma unroll
      for (float& sum : sums) sum *= factor;
#pragma unroll
      for (int k = 0; k < kAtOnce; ++k, first += 1 << log2_sharers) {
        const core::SoftmaxState other{others[k].x, first < splits ? others[k].y : 0};
        latent::add_weighted<kType>(sums, x[k], state.absorb(other) * other.sum);
      }
    }
    Strip strip{state, {sums[0], sums[1], sums[2], sums[3]}, {sums[4], sums[5], sums[6], sums[7]}};
    if (log2_warps > 0) {  // a slice then divides a row, so all warps are here
      sync_math();
      space[thread] = strip;
      sync_math();
      if (first_piece >> log2_lanes > 0) continue;
      strip = merge_strips<4>(1 << log2_warps, [&](int nth) { return space[thread + nth * kWarpSize]; });
    }
    if (log2_lanes > 0) strip.merge_lanes(warp_vectors);
    const auto [merged, low, high] = strip;
    if (first_piece == 0)
      to.store<kType>(params.problem, item, vector, merged,
                      {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}, unit);
  }
}

// By the scheduler warp.
__device__ __forceinline__ void add_split(const AttentionParams& params, Splits& splits, const core::WorkItem& item) {
  const int lane = ptx::thread_index() % kWarpSize, rows = item.rows();
  const float pending = __uint_as_float(kPendingBits);
  if (lane < rows) ptx::store_polled(partial_states(params, item, lane) + item.split, {pending, pending});
  uint4* to = partial_vectors(params, item, item.split) + lane;
#pragma unroll 2
  for (const uint4* end = to + rows * kRowVectors; to != end; to += kRowVectors) {
#pragma unroll
    for (int vector = 0; vector < kRowVectors; vector += kWarpSize)
      ptx::store_polled(to + vector, {kPendingBits, kPendingBits, kPendingBits, kPendingBits});
  }
  __syncwarp();
  if (lane == 0) splits.add(item), splits.is_marked(item).arrive();
}

}  // namespace rapt::gpu::striped
