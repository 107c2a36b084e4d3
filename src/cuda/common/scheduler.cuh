// The scheduler of every kernel's persistent blocks: how a block learns its part and its first work item, which
// everything else waits for, and how it walks on from there.
#pragma once

#include "cuda/common/faults.cuh"
#include "cuda/common/plan_cache.cuh"
#include "cuda/common/self_plan.cuh"

namespace rapt::gpu {

// Past L1, for the same reason as index tensors.
__device__ __forceinline__ core::Request read_request(const core::Request* stored) {
  uint64_t words[sizeof(core::Request) / sizeof(uint64_t)];
  const auto* from = reinterpret_cast<const uint64_t*>(stored);
  for (uint64_t& word : words) word = __ldcg(from++);
  core::Request request;
  memcpy(&request, words, sizeof request);
  return request;
}

struct RequestSource {
  const core::BatchView& batch;
  const core::Request* stored;

  __device__ core::Request operator[](int index) const {
    return stored != nullptr ? read_request(stored + index) : core::resolve_request(ptx::unhoisted(batch), index);
  }
};

// The same while the planning space is still in use.
struct KnownRequests {
  const core::Request* stored;
  const PlanningSpace& space;

  __device__ core::Request operator[](int index) const {
    return stored != nullptr ? read_request(stored + index) : space.requests[index];
  }
};

// By one thread.
__device__ __forceinline__ bool advance(const AttentionParams& params, const Assignment& assignment, int worker,
                                        core::Walk& walk) {
  return walk.advance(params.extents, params.tiling, assignment.lookup,
                      RequestSource{params.batch, assignment.requests}, assignment.part, worker,
                      [&](core::Fault fault) { report(params.fault_slot, fault); });
}

// A block's way through the batch, in shared memory.
struct SchedulerState : BlockPlan {
  uint2 checksums[kMaxBlockWarps];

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
struct AlsoCached {
  void* data;
};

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

// By the whole block, which meets at the end. One thread calls prepare() once the scheduler is at its first item,
// unless the plan cache has what that would leave in `extra`. See plan_own_part for `entries_before`, which `extra`
// must then cover.
template <int kBlocksPerSm = 1, class Entries, int kExtraBytes, class Prepare>
__device__ __forceinline__ void start_block(const AttentionParams& params, int worker, PlanningSpace& planning,
                                            SchedulerState& scheduler, Entries entries_before,
                                            AlsoCached<kExtraBytes> extra, Prepare prepare) {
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
      return;
    }
    __syncthreads();
  }

  constexpr int kOwnWords = (sizeof(BlockPlan) - offsetof(Assignment, part)) / 8;
  constexpr int kWords = kOwnWords + kExtraBytes / 8;
  constexpr int kEntryWords = kPlanCacheWords / kBlocksPerSm;
  static_assert(kExtraBytes % 8 == 0 && kWords < kEntryWords);
  CachedWord<kWords> cached(params.plan_cache, worker * kEntryWords,
                            thread < kOwnWords ? reinterpret_cast<uint64_t*>(&assignment.part) + thread
                                               : static_cast<uint64_t*>(extra.data) + (thread - kOwnWords),
                            scheduler.checksums);
  uint64_t of_indices = 0;
  if (plans) {
    if (thread == blockDim.x - kWarpSize - 1) {
      assignment.lookup = params.batch.lookup;
      assignment.requests = nullptr;
      assignment.entries_before = entries_before;
    }
    if (cached.restore(params.batch.requests)) return;
    of_indices = resolve_requests(params, planning.requests);
    __syncthreads();
  }
  if (thread < kWarpSize) {
    if (plans) plan_own_part(params, params.tiling.by_team.quotient(worker), planning, assignment, entries_before);
    __syncwarp();
    if (thread == 0) {
      scheduler.first_fault = {};
      scheduler.walk.start(assignment.part);
      scheduler.has_first_item = scheduler.walk.advance(
          params.extents, params.tiling, assignment.lookup, KnownRequests{assignment.requests, planning},
          assignment.part, worker, [&](core::Fault fault) { scheduler.first_fault = fault; });
      if constexpr (kPrepares) prepare();
    }
  }
  if (plans) ptx::fence_proxy_async();  // TMA copies may overwrite the planning space
  __syncthreads();
  if (plans) cached.save(of_indices);
}

}  // namespace rapt::gpu
