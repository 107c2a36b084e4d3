// How a block learns its part and its first item, which everything else waits for.
//
// Planning takes a warp some 4 us, and a model makes the same call for layer after layer. So a block that has planned
// for itself leaves the result in a plan cache, under a checksum of all that the result follows from, and of the result. The
// plan cache is only a cache: it gives the bits that planning would, and one that is stale or half written fails the check.
#pragma once

#include "cuda/common/self_plan.cuh"

namespace rapt::gpu {

// A block's way through the batch, in shared memory.
struct SchedulerState : BlockPlan {
  uint2 checksums[2][kMaxBlockWarps];

  // By one thread, after `start_block`.
  __device__ __forceinline__ bool advance(const AttentionParams& params, int worker) {
    return gpu::advance(params, assignment, worker, walk);
  }

  __device__ void report_first_fault(const AttentionParams& params) const {
    if (first_fault) report(params.fault_slot, first_fault);
  }
};

// What else of shared memory the plan cache holds.
template <int kBytes>
struct Remembered {
  void* data;
};

// Combines the terms of a checksum over the block, which meets here.
__device__ __forceinline__ uint64_t checksum_of_block(uint64_t own, uint2* of_warps) {
  const auto of_warp = [](uint2 x) {
    return uint2{__reduce_xor_sync(kAllLanes, x.x), __reduce_xor_sync(kAllLanes, x.y)};
  };
  const uint32_t thread = ptx::thread_index(), lane = thread % kWarpSize;
  const uint2 own_warp = of_warp({static_cast<uint32_t>(own), static_cast<uint32_t>(own >> 32)});
  if (lane == 0) of_warps[thread / kWarpSize] = own_warp;
  __syncthreads();
  const uint2 all = of_warp(lane < blockDim.x / kWarpSize ? of_warps[lane] : uint2{});
  return uint64_t{all.y} << 32 | all.x;
}

// A thread's term for what the index tensors hold.
__device__ __forceinline__ uint64_t digest_of_indices(const PlanCache& plan_cache) {
  const uint32_t end = plan_cache.watched_count << plan_cache.log2_pitch;
  uint64_t digest = 0;
#pragma unroll 1
  for (uint32_t place = ptx::thread_index(); place < end; place += blockDim.x) {
    const core::IndexArray& array = plan_cache.watched[place >> plan_cache.log2_pitch];
    const uint32_t index = place & ((1 << plan_cache.log2_pitch) - 1);
    if (index < static_cast<uint32_t>(array.size)) digest ^= digest_of(plan_cache.key, array[index], kPlanCacheWords + place);
  }
  return digest;
}

// A stored plan is read without waiting for the previous kernel. That is safe because only the planner kernel writes
// it, and that kernel fences its writes and never lets the next one start before it has exited.
//
// By the whole block, which meets at the end. Returns whether the first item holds for this run's tensors.
template <class Meanwhile>
__device__ __forceinline__ bool read_block_plan(const AttentionParams& params, int worker, BlockPlan& plan,
                                                Meanwhile meanwhile) {
  if (const uint32_t word = ptx::thread_index(); word < sizeof plan / sizeof(uint64_t)) {
    uint64_t bits = __ldcg(reinterpret_cast<const uint64_t*>(params.block_plans + worker) + word);
    const core::StandInView& stand_ins = params.problem.stand_ins;
    const void* stand_in = nullptr;
    if (word == offsetof(BlockPlan, assignment.lookup.page_ids.data) / sizeof bits) stand_in = stand_ins.page_ids;
    if (word == offsetof(BlockPlan, assignment.lookup.mask) / sizeof bits) stand_in = stand_ins.mask;
    if (stand_in != nullptr && bits != 0) bits = reinterpret_cast<uint64_t>(stand_in);
    memcpy(reinterpret_cast<uint64_t*>(&plan) + word, &bits, sizeof bits);
  }
  meanwhile();
  __syncthreads();
  // A request that the planner has walked past may not fit either.
  const core::Walk& walk = plan.walk;
  if (!plan.has_first_item) return walk.loaded < 0;
  return (walk.loaded == plan.assignment.part.begin.request) &
         core::fits(params.extents, plan.assignment.lookup, walk.item.request);
}

// By the whole block, which meets at the end. One thread calls prepare() once the scheduler is at its first item, unless
// the plan cache has what that would leave in `extra`. See plan_own_part for `entries_before`, which `extra` must then cover.
//
// With `may_guess`, the plan cache is tried before the previous kernel has ended. Once it has, every thread must find that
// digest_of_indices() still gives what this returned.
template <int kBlocksPerSm = 1, class Entries, int kExtraBytes, class Prepare>
__device__ __forceinline__ uint64_t start_block(const AttentionParams& params, int worker, bool may_guess,
                                                PlanningSpace& planning, SchedulerState& scheduler, Entries entries_before,
                                                Remembered<kExtraBytes> extra, Prepare prepare) {
  const PlanCache& plan_cache = params.plan_cache;
  Assignment& assignment = scheduler.assignment;
  const int thread = ptx::thread_index();
  const bool plans = params.block_plans == nullptr;
  constexpr bool kPrepares = !std::is_null_pointer_v<Prepare>;
  if (!plans) {
    if (__builtin_expect(read_block_plan(params, worker, scheduler, [] {}), true)) {
      if constexpr (kPrepares) {
        if (thread == 0) prepare();
        __syncthreads();
      }
      return 0;
    }
    __syncthreads();
  }

  constexpr int kOwnWords = (sizeof(BlockPlan) - offsetof(Assignment, part)) / 8;
  constexpr int kWords = kOwnWords + kExtraBytes / 8;
  constexpr int kEntryWords = kPlanCacheWords / kBlocksPerSm;
  static_assert(kExtraBytes % 8 == 0 && kWords < kEntryWords);
  const bool has_word = thread < kWords;
  uint64_t* own_word = thread < kOwnWords ? reinterpret_cast<uint64_t*>(&assignment.part) + thread
                                          : static_cast<uint64_t*>(extra.data) + (thread - kOwnWords);
  const bool has_checksum = thread == kWords;
  uint64_t* stored_word = plan_cache.entries + (worker * kEntryWords + thread);
  uint64_t of_indices = 0;
  if (plans) {
    const uint64_t word = has_word || has_checksum ? __ldcg(stored_word) : 0;
    if (thread == blockDim.x - kWarpSize - 1)
      assignment.lookup = params.batch.lookup, assignment.requests = nullptr,
      assignment.entries_before = entries_before;
#pragma unroll 1
    for (;; may_guess = false) {
      if (!may_guess) ptx::griddepcontrol_wait();
      of_indices = digest_of_indices(plan_cache);
      if (has_word) memcpy(own_word, &word, sizeof word);
      const uint64_t own = of_indices ^ (has_word ? digest_of(plan_cache.key, word, thread) : word);
      if (checksum_of_block(own, scheduler.checksums[may_guess]) == 0) return of_indices;
      if (!may_guess) break;
    }
#pragma unroll 1
    for (int index = thread; index < params.batch.requests; index += blockDim.x)
      planning.requests[index] = core::resolve_request(params.batch, index);
    __syncthreads();
  }
  if (thread < kWarpSize) {
    if (plans) plan_own_part(params, params.tiling.by_team.quotient(worker), planning, assignment, entries_before);
    __syncwarp();
    if (thread == 0) {
      scheduler.first_fault = {};
      scheduler.walk.start(assignment.part);
      scheduler.has_first_item = scheduler.walk.advance(params.extents, params.tiling, assignment.lookup,
                                                  KnownRequests{assignment.requests, planning}, assignment.part, worker,
                                                  [&](core::Fault fault) { scheduler.first_fault = fault; });
      if constexpr (kPrepares) prepare();
    }
  }
  if (plans) ptx::fence_proxy_async();  // TMA copies may overwrite the planning space
  __syncthreads();
  if (!plans) return of_indices;

  // A caller whose other stream writes the lengths meanwhile has spoilt this call, but must not spoil later ones.
  uint64_t word = 0;
  if (has_word) memcpy(&word, own_word, sizeof word);
  if (__syncthreads_or(digest_of_indices(plan_cache) != of_indices)) return of_indices;
  const uint64_t checksum =
      checksum_of_block(of_indices ^ (has_word ? digest_of(plan_cache.key, word, thread) : 0), scheduler.checksums[1]);
  if (has_word || has_checksum) *stored_word = has_word ? word : checksum;
  return of_indices;
}

}  // namespace rapt::gpu
