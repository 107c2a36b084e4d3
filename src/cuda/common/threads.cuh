// Groups of threads inside a block.
#pragma once

#include "cuda/common/params.h"
#include "cuda/ptx/barrier.cuh"

namespace rapt::gpu {

inline constexpr uint32_t kAllLanes = ~0U;

enum NamedBarrier {
  kWholeBlock,
  kDecodeMath,
  kDecodeTeam,  // and the next seven, since a decode block uses none of the other kernels'
  kLatentScores,
  kLatentCombine,
  kStripedMath,
  kPrefillGroup,  // and one more for each further warpgroup
  kBlockStart = kPrefillGroup + 3,
  kDecodeStores = kDecodeTeam + 8,
  kDecodeLastKeys,
};

using ptx::lane_index;

// Tells the compiler that all lanes have the same value, so that what follows from it can use the uniform datapath.
__device__ __forceinline__ int uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }

// For a structure of 128 bytes or more, which an assignment would copy in a loop over single bytes. It needs few
// registers.
template <class T>
__device__ __forceinline__ void copy_words(T& to, const T& from) {
  static_assert(alignof(T) % 8 == 0);
#pragma unroll
  for (int word = 0; word < sizeof(T) / 8; ++word) {
    if (word % 8 == 0) ptx::forget_memory();
    reinterpret_cast<uint64_t*>(&to)[word] = reinterpret_cast<const uint64_t*>(&from)[word];
  }
  ptx::forget_memory();
}

// Whole warps meet at a named barrier, and learn whether something holds in any thread. The vote tells ptxas that the
// answer is uniform.
__device__ __forceinline__ bool holds_in_any(int barrier, int threads, bool holds) {
  return __any_sync(kAllLanes, ptx::bar_red_or(barrier, threads, holds));
}

// Whole warps that meet at a named barrier.
template <NamedBarrier kBarrier>
struct Threads {
  int index;
  int count;

  __device__ void sync() const { ptx::bar_sync(kBarrier, count); }
  __device__ bool any(bool holds) const { return holds_in_any(kBarrier, count, holds); }
};

// The threads that find a block's first work item: all from kFirst on.
template <int kFirst>
struct Starters {
  static __device__ uint32_t index() { return ptx::thread_index() - kFirst; }
  static __device__ uint32_t count() { return blockDim.x - kFirst; }
  static __device__ void sync() { kFirst == 0 ? __syncthreads() : ptx::bar_sync(kBlockStart, count()); }

  // The threads before them wait until the first of them has set up the mbarriers.
  static __device__ void release_others() {
    if (uniform(index()) < kWarpSize) ptx::bar_arrive(kWholeBlock, kFirst + kWarpSize);
  }
  static __device__ void wait_for_release() { ptx::bar_sync(kWholeBlock, kFirst + kWarpSize); }
};

// Or the first so many.
template <int kMost>
struct LeadingStarters {
  static __device__ uint32_t index() { return ptx::thread_index(); }
  static __device__ uint32_t count() { return min(blockDim.x, kMost); }
  static __device__ void sync() { ptx::bar_sync(kWholeBlock, count()); }
};

// Reduces over the lanes whose indices differ only in the bits from kFirst to kLast.
template <int kFirst, int kLast, class T, class Operation>
__device__ __forceinline__ T reduce_lanes(T value, Operation operation) {
#pragma unroll
  for (int bit = kFirst; bit <= kLast; bit *= 2) value = operation(value, __shfl_xor_sync(kAllLanes, value, bit));
  return value;
}

template <int kFirst, int kLast>
__device__ __forceinline__ float max_of_lanes(float value) {
  return reduce_lanes<kFirst, kLast>(value, [](float a, float b) { return fmaxf(a, b); });
}

template <int kFirst, int kLast, class T>
__device__ __forceinline__ T sum_of_lanes(T value) {
  return reduce_lanes<kFirst, kLast>(value, [](T a, T b) { return a + b; });
}

}  // namespace rapt::gpu
