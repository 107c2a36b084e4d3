// The scheduler of every kernel's persistent blocks: how a block learns its part and its first work item, which
// everything else waits for, and how it walks on from there.
#pragma once

#include "cuda/common/code.cuh"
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
struct SchedulerState : BlockStart {
  alignas(BlockStart) uint2 checksums[kMaxPlanningWarps];  // not in its tail padding, which the plan cache overwrites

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

// Most calls have one positive scale for all scores, no custom mask and no trace. A short call's time is that of
// fetching its instructions, so those get a form of the main loop that has nothing else in it.
__device__ __forceinline__ bool is_simple(const AttentionParams& params, const SchedulerState& scheduler) {
  return uniform(params.simple_scale > 0 && scheduler.assignment.lookup.mask == nullptr && !params.problem.trace) != 0;
}

inline constexpr int kBlockStartWords = sizeof(BlockStart) / sizeof(uint64_t);

// A stored plan is read without waiting for the previous kernel. That is safe because only the planner kernel writes
// it, and that kernel fences its writes and never lets the next one start before it has exited.
__device__ __forceinline__ uint64_t fetch_plan_word(const AttentionParams& params, int worker, uint32_t word) {
  return word < kBlockStartWords ? __ldcg(reinterpret_cast<const uint64_t*>(params.block_plans + worker) + word) : 0;
}

// Returns whether the first item holds for this run's tensors.
template <class Group>
__device__ __forceinline__ bool take_block_plan(const AttentionParams& params, uint64_t bits, BlockStart& plan) {
  if (const uint32_t word = Group::index(); word < kBlockStartWords) {
    const core::StandInView& stand_ins = params.problem.stand_ins;
    const void* stand_in = nullptr;
    if (word == offsetof(BlockStart, assignment.lookup.page_ids.data) / sizeof bits) stand_in = stand_ins.page_ids;
    if (word == offsetof(BlockStart, assignment.lookup.mask) / sizeof bits) stand_in = stand_ins.mask;
    if (stand_in != nullptr && bits != 0) bits = reinterpret_cast<uint64_t>(stand_in);
    memcpy(reinterpret_cast<uint64_t*>(&plan) + word, &bits, sizeof bits);
  }
  Group::sync();
  // A request that the planner has walked past may not fit either.
  const core::Walk& walk = plan.walk;
  if (!plan.has_first_item) return walk.loaded < 0;
  return (walk.loaded == plan.assignment.part.begin.request) &
         core::fits(params.extents, plan.assignment.lookup, walk.item.request);
}

// A lane's word of the SecondItem in a stored plan. Without one, that is not known.
__device__ __forceinline__ uint64_t fetch_second_item(const AttentionParams& params, int worker) {
  static_assert(sizeof(SecondItem) <= 8 * kWarpSize);
  if (lane_index() >= sizeof(SecondItem) / 8 || params.block_plans == nullptr) return 0;
  return __ldcg(reinterpret_cast<const uint64_t*>(&params.block_plans[worker].second) + lane_index());
}

// In shared memory.
struct PlannedSecond : SecondItem {
  // By a warp.
  __device__ __forceinline__ void take(uint64_t word) {
    if (lane_index() < sizeof(SecondItem) / 8) reinterpret_cast<uint64_t*>(this)[lane_index()] = word;
  }

  // Whether it comes after the scheduler's first item. The planner has not seen this run's tensors, and its walk holds
  // only if the requests on the way fit them.
  __device__ __forceinline__ bool follows(const AttentionParams& params, const SchedulerState& scheduler) const {
    const core::Walk& first = scheduler.walk;
    return is_known && first.loaded == scheduler.assignment.part.begin.request && !first.item.request.fault &&
           core::fits(params.extents, scheduler.assignment.lookup, walk.item.request);
  }
};

// The thread's word of what a plan cache holds for its block.
template <class Group, int kBlocksPerSm, int kExtraBytes>
__device__ __forceinline__ auto own_cached_word(const AttentionParams& params, int worker, SchedulerState& scheduler,
                                                AlsoCached<kExtraBytes> extra) {
  constexpr int kOwnWords = (sizeof(BlockStart) - offsetof(BlockStart, assignment.part)) / 8;
  constexpr int kWords = kOwnWords + kExtraBytes / 8, kEntryWords = kPlanCacheWords / kBlocksPerSm;
  static_assert(kExtraBytes % 8 == 0 && kWords < kEntryWords);
  const int thread = Group::index();
  return CachedWord<Group, kWords>(params.plan_cache, worker * kEntryWords,
                                   thread < kOwnWords ? reinterpret_cast<uint64_t*>(&scheduler.assignment.part) + thread
                                                      : static_cast<uint64_t*>(extra.data) + (thread - kOwnWords),
                                   scheduler.checksums);
}

// For a block whose first item is neither in a stored plan nor in the plan cache. A call, since the compiler would
// otherwise leave all this code in the way of the others. Unless it `kMayPlan`, the bulk of that is left out. With the
// rest gone too, ptxas would take the caller for divergent.
template <class Group, int kBlocksPerSm, bool kMayPlan, class Prepare, int kExtraBytes, class Entries>
__device__ __noinline__ void find_first_item(const AttentionParams& params, bool plans, int worker,
                                             PlanningSpace& planning, SchedulerState& scheduler, Prepare prepare,
                                             AlsoCached<kExtraBytes> extra, Entries entries_before) {
  Assignment& assignment = scheduler.assignment;
  const uint64_t of_indices = kMayPlan && plans ? resolve_requests<Group>(params, planning.requests) : 0;
  Group::sync();
  if (Group::index() < kWarpSize) {
    if (kMayPlan && plans)
      plan_own_part(params, params.tiling.by_team.quotient(worker), planning, assignment, entries_before);
    __syncwarp();
    if (lane_index() == 0) {
      scheduler.first_fault = {};
      scheduler.walk.start(assignment.part);
      scheduler.has_first_item = scheduler.walk.advance(
          params.extents, params.tiling, assignment.lookup, KnownRequests{assignment.requests, planning},
          assignment.part, worker, [&](core::Fault fault) { scheduler.first_fault = fault; });
      if constexpr (!std::is_null_pointer_v<Prepare>) prepare();
    }
  }
  if (plans) ptx::fence_proxy_async();  // TMA copies may overwrite the planning space
  Group::sync();
  if (plans) own_cached_word<Group, kBlocksPerSm>(params, worker, scheduler, extra).save(of_indices);
}

// By the `Group` of Starters, which meets at the end. It calls init() while the plan is on its way. One thread calls
// prepare() once the scheduler is at its first item, unless the plan cache has what that would leave in `extra`, and
// then publish(). See plan_own_part for `entries_before`, which `extra` must then cover.
template <class Group = Starters<0>, int kBlocksPerSm = 1, bool kMayPlan = true, class Init,
          class Prepare = std::nullptr_t, class Publish = std::nullptr_t, int kExtraBytes = 0,
          class Entries = std::nullptr_t>
__device__ __forceinline__ void start_block(const AttentionParams& params, int worker, PlanningSpace& planning,
                                            SchedulerState& scheduler, Init init, Prepare prepare = nullptr,
                                            Publish publish = nullptr, AlsoCached<kExtraBytes> extra = {},
                                            Entries entries_before = nullptr) {
  const bool plans = params.block_plans == nullptr;
  const auto cached = own_cached_word<Group, kBlocksPerSm>(params, worker, scheduler, extra);
  const uint64_t word = plans ? cached.fetch() : fetch_plan_word(params, worker, Group::index());
  init();
  bool is_ready = false;
  // On each way by itself, since they join only after a jump.
  const auto publish_if = [&](bool is_due) {
    if constexpr (!std::is_null_pointer_v<Publish>) {
      if (is_due && Group::index() == 0) publish();
    }
  };
  if (plans) {
    if (Group::index() == Group::count() - kWarpSize - 1) {
      scheduler.assignment.lookup = params.batch.lookup;
      scheduler.assignment.requests = nullptr;
      scheduler.assignment.entries_before = entries_before;
    }
    is_ready = cached.restore(word, params.batch.requests);
    publish_if(is_ready);
  }
  // Not an else, which might come first: the jump over the code above is free while the plan is on its way.
  if (!ptx::unhoisted_value(plans)) {
    is_ready = take_block_plan<Group>(params, word, scheduler);
    if constexpr (!std::is_null_pointer_v<Prepare>) {
      if (is_ready && Group::index() == 0) prepare();
      Group::sync();
    }
    publish_if(is_ready);
  }
  if (is_ready) return;
  find_first_item<Group, kBlocksPerSm, kMayPlan>(params, plans, worker, planning, scheduler, prepare, extra,
                                                 entries_before);
  publish_if(true);
}

}  // namespace rapt::gpu
