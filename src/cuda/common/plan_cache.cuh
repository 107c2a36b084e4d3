// Planning takes a warp some 4 us, and a model makes the same call for layer after layer. So a block that has planned
// for itself leaves the result in the plan cache, under a checksum of all that the result follows from, and of the
// result. An entry gives the bits that planning would, and one that is stale or half written fails the check.
#pragma once

#include "cuda/common/threads.cuh"

namespace rapt::gpu {

// Combines the terms of a checksum over the Starters, which meet here.
template <class Group>
__device__ __forceinline__ uint64_t checksum_of_block(uint64_t own, uint2* of_warps) {
  const auto of_warp = [](uint2 x) {
    return uint2{__reduce_xor_sync(kAllLanes, x.x), __reduce_xor_sync(kAllLanes, x.y)};
  };
  const uint32_t thread = Group::index(), lane = thread % kWarpSize;
  const uint2 own_warp = of_warp({static_cast<uint32_t>(own), static_cast<uint32_t>(own >> 32)});
  if (lane == 0) of_warps[thread / kWarpSize] = own_warp;
  Group::sync();
  const uint2 all = of_warp(lane < Group::count() / kWarpSize ? of_warps[lane] : uint2{});
  return uint64_t{all.y} << 32 | all.x;
}

__device__ __forceinline__ uint64_t digest_of_entry(const PlanCache& cache, int request, int tag, int64_t value) {
  return digest_of(cache.key, value, kPlanCacheWords + request * sizeof(core::BatchView) + tag);
}

// A thread's term for what the index tensors hold.
template <class Group>
__device__ __forceinline__ uint64_t digest_of_indices(const PlanCache& cache, int requests) {
  const uint32_t end = cache.watched_count << cache.log2_pitch;
  uint64_t digest = 0;
#pragma unroll 1
  for (uint32_t place = Group::index(); place < end; place += Group::count()) {
    const auto& [array, shift, tag] = cache.watched[place >> cache.log2_pitch];
    const int request = place & ((1 << cache.log2_pitch) - 1);
    if (request < requests) digest ^= digest_of_entry(cache, request, tag, array[request + shift]);
  }
  return digest;
}

// Resolves a thread's requests, and returns the same term for the very values that it has used: another stream may be
// writing them, which spoils this call but must not spoil later ones.
template <class Group>
__device__ __forceinline__ uint64_t resolve_requests(const AttentionParams& params, core::Request* requests) {
  uint64_t digest = 0;
#pragma unroll 1
  for (int index = Group::index(); index < params.batch.requests; index += Group::count()) {
    requests[index] =
        core::resolve_request(params.batch, index, [&](const core::IndexArray& array, int shift, int64_t value) {
          if (array)
            digest ^= digest_of_entry(params.plan_cache, index, PlanCache::tag_of(params.batch, array, shift), value);
        });
  }
  return digest;
}

// A thread's word of its block's entry. The thread after the last word has the checksum. All the Starters make each
// call, and meet in it.
template <class Group, int kWords>
class CachedWord {
 public:
  using Checksums = uint2[kMaxPlanningWarps];

  // `in_use` is the word's place in shared memory.
  __device__ __forceinline__ CachedWord(const PlanCache& cache, int first_word, uint64_t* in_use, Checksums& checksums)
      : cache_(cache), stored_(cache.entries + (first_word + thread())), in_use_(in_use), checksums_(checksums) {}

  __device__ __forceinline__ uint64_t fetch() const { return thread() <= kWords ? __ldcg(stored_) : 0; }

  // Waits for the previous kernel, and returns whether the entry holds for what the index tensors then say.
  __device__ __forceinline__ bool restore(uint64_t word, int requests) const {
    ptx::griddepcontrol_wait();
    const uint64_t of_indices = digest_of_indices<Group>(cache_, requests);
    if (thread() < kWords) *in_use_ = word;
    return checksum_of_block<Group>(of_indices ^ term(word), checksums_) == 0;
  }

  __device__ __forceinline__ void save(uint64_t of_indices) const {
    const uint64_t word = thread() < kWords ? *in_use_ : 0;
    const uint64_t checksum = checksum_of_block<Group>(of_indices ^ term(word), checksums_);
    if (thread() <= kWords) *stored_ = thread() < kWords ? word : checksum;
  }

 private:
  static __device__ int thread() { return Group::index(); }

  __device__ __forceinline__ uint64_t term(uint64_t word) const {
    return thread() < kWords ? digest_of(cache_.key, word, thread()) : word;
  }

  const PlanCache& cache_;
  uint64_t* stored_;
  uint64_t* in_use_;
  Checksums& checksums_;
};

}  // namespace rapt::gpu
