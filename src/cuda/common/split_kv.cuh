// Split-KV. Each split of a unit leaves a partial result in scratch and counts itself in. Then either the last block
// to arrive combines them all, or each block a share: see meeting.cuh. The order of the sum is fixed, and so are its
// bits.
#pragma once

#include "core/softmax.h"
#include "cuda/common/counters.cuh"
#include "cuda/common/threads.cuh"

namespace rapt::gpu {

// Some channels of a row, summed over some of its keys. What it takes in has a state, channels, and a `unit` that leads
// from those to values under the state.
template <int kChannels>
struct PartialSum {
  static constexpr float unit = 1;

  core::SoftmaxState state = core::SoftmaxState::empty();
  float values[kChannels] = {};

  __device__ __forceinline__ float operator[](int channel) const { return values[channel]; }

  __device__ __forceinline__ void scale(float factor) {
#pragma unroll
    for (float& value : values) value *= factor;
  }

  // The other's reference must be no larger than this one's.
  template <class Partial>
  __device__ __forceinline__ void add(const Partial& other) {
    const float weight = state.absorb(other.state) * other.unit;
#pragma unroll
    for (int channel = 0; channel < kChannels; ++channel)
      values[channel] = fmaf(weight, other[channel], values[channel]);
  }

  __device__ __forceinline__ void fold(const PartialSum& later) {
    scale(state.raise_to(later.state.reference));
    add(later);
  }

  template <class Partial, int kCount>
  __device__ __forceinline__ void add_all(const Partial (&others)[kCount]) {
    float reference = state.reference;
#pragma unroll
    for (const Partial& other : others) reference = fmaxf(reference, other.state.reference);
    scale(state.raise_to(reference));
#pragma unroll
    for (const Partial& other : others) add(other);
  }

  // Over the lanes whose indices differ only from `first_bit` up.
  __device__ __forceinline__ void add_lanes(int first_bit) {
    float reference = state.reference;
#pragma unroll 1
    for (int bit = first_bit; bit < kWarpSize; bit *= 2)
      reference = fmaxf(reference, __shfl_xor_sync(kAllLanes, reference, bit));
    scale(state.raise_to(reference));
#pragma unroll 1
    for (int bit = first_bit; bit < kWarpSize; bit *= 2) {
      state.sum += __shfl_xor_sync(kAllLanes, state.sum, bit);
#pragma unroll
      for (float& value : values) value += __shfl_xor_sync(kAllLanes, value, bit);
    }
  }
};

// Four channels of a partial row in float32, whose state follows its `channels`. See partial_row_floats.
using FloatVector = PartialSum<4>;

__device__ __forceinline__ void store_vector(float* row, int channels, int channel, const FloatVector& x) {
  __stcg(reinterpret_cast<float4*>(row + channel), {x[0], x[1], x[2], x[3]});
  // A whole vector, or L2 would first fetch the rest of its sector from DRAM.
  if (channel == 0) __stcg(reinterpret_cast<float4*>(row + channels), {x.state.reference, x.state.sum, 0, 0});
}

// The same four channels of rows that are `stride` floats apart.
struct FloatRows {
  const float* first;
  int stride;
  int channels;
  int channel;

  __device__ __forceinline__ FloatVector operator()(int nth) const {
    const float4 x = *reinterpret_cast<const float4*>(first + channel + nth * stride);
    return {*reinterpret_cast<const core::SoftmaxState*>(first + channels + nth * stride), {x.x, x.y, x.z, x.w}};
  }
};

// Adds, in order, load(k) for those of the first kBatch `bits` that are set. All the loads are in flight together.
template <int kBatch, class Sum, class Load>
__device__ __forceinline__ void add_batch(Sum& sum, uint32_t bits, Load load) {
  decltype(load(0)) batch[kBatch];
#pragma unroll
  for (int k = 0; k < kBatch; ++k) {
    if ((bits >> k & 1) != 0) batch[k] = load(k);
  }
  sum.add_all(batch);
}

template <class Sum, int kBatch, class Load>
__device__ __forceinline__ Sum sum_of_splits(int splits, Load load) {
  Sum sum;
  int first = 0;
#pragma unroll 1
  do {
    add_batch<kBatch>(sum, __funnelshift_lc(~0U, 0, splits - first), [&](int k) { return load(first + k); });
  } while ((first += kBatch) < splits);
  return sum;
}

// Each trip to L2 takes some 800 clocks, so several lanes may divide the splits of a vector among them. A turn is the
// vectors that a warp then adds up at a time.
struct SplitLanes {
  int log2_count;

  // So many that one trip brings all splits, as far as a warp has them.
  static __device__ SplitLanes for_one_trip(uint32_t splits, uint32_t splits_at_once) {
    return {min(32 - __clz((splits - 1) / splits_at_once), 5)};
  }

  __device__ int turn_vectors() const { return kWarpSize >> log2_count; }
  __device__ uint32_t vector_in_turn() const { return lane_index() & (turn_vectors() - 1); }
  __device__ int nth() const { return lane_index() >> (5 - log2_count); }
  __device__ int first_split(int splits) const { return nth() * splits >> log2_count; }
  __device__ int own_splits(int splits) const { return ((nth() + 1) * splits >> log2_count) - first_split(splits); }

  template <class Sum>
  __device__ __forceinline__ void add_up(Sum& sum) const {
    if (log2_count > 0) sum.add_lanes(turn_vectors());
  }
};

// The lines within some vectors of each split, once those have been read. Or L2 would write them to DRAM, under the
// next product. `pitch` is a whole number of lines.
__device__ __forceinline__ void discard_partials(const uint4* first, int vectors, uint32_t pitch, uint32_t splits,
                                                 uint32_t thread, uint32_t threads) {
  constexpr uint32_t kLineVectors = ptx::kLineBytes / sizeof(uint4);
  const int skipped = -reinterpret_cast<uintptr_t>(first) / sizeof(uint4) % kLineVectors;
  const uint32_t lines = max(vectors - skipped, 0) / kLineVectors;
#pragma unroll 1
  for (uint32_t nth = thread; nth < splits * lines; nth += threads)
    ptx::discard_l2(first + (nth / lines * pitch + skipped + nth % lines * kLineVectors));
}

// By the `threads` that meet at `barrier` once they have stored the item's partial result. One of them counts, and
// nobody waits.
__device__ __forceinline__ bool is_last_to_arrive(const core::WorkItem& item, const Counters& counters, int counter,
                                                  int barrier, int threads, bool counts) {
  if (item.arrivals == 0) return false;
  ptx::bar_sync(barrier, threads);
  if (item.arrivals == item.splits) return true;
  const uint32_t before = ptx::atom_add_acq_rel_if(counts, counters.at(counter), item.arrivals);
  return holds_in_any(barrier, threads, counts & (before + item.arrivals == item.splits));
}

}  // namespace rapt::gpu
