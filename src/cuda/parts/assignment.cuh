// How a block learns its part of the batch, and walks through it.
#pragma once

#include <type_traits>

#include "core/padding.h"
#include "cuda/parts/faults.cuh"
#include "cuda/parts/team.cuh"

namespace rapt::gpu {

// Shared memory that a block needs only while it plans.
struct PlanningSpace {
  core::Request requests[kMaxSelfPlannedRequests];
  int64_t cost_before[kMaxSelfPlannedRequests + 1];
  core::Cut cuts[2];
};

// Adds `value` of this lane and all below it to `total`, which then moves on by the whole warp's.
__device__ __forceinline__ int64_t running_sum(int64_t value, int64_t& total) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const int64_t below = __shfl_up_sync(kAllLanes, value, distance);
    if (lane_index() >= distance) value += below;
  }
  const int64_t sum = total + value;
  total = __shfl_sync(kAllLanes, sum, kWarpSize - 1);
  return sum;
}

// Returns whether any request differs from what `space` held.
__device__ __forceinline__ bool resolve_requests(const core::BatchView& batch, PlanningSpace& space) {
  bool differs = false;
#pragma unroll 1
  for (int index = lane_index(); index < batch.requests; index += kWarpSize) {
    const core::Request request = core::resolve_request(batch, index);
    differs |= !request.is_same_as(space.requests[index]);
    space.requests[index] = request;
  }
  return __any_sync(kAllLanes, differs);
}

// A kernel that can take work from a queue gives room for `entries_before`; others pass nullptr.
template <class Entries>
__device__ __forceinline__ void plan_own_part(const AttentionParams& params, int part, PlanningSpace& space,
                                              Assignment& assignment, Entries entries_before) {
  constexpr bool kMayQueue = std::is_pointer_v<Entries>;
  const core::BatchView& batch = params.batch;
  const core::Tiling& tiling = params.tiling;
  const int lane = lane_index();
  int64_t total = 0, entries = 0, tiles = 0;
  int most_keys = 0;
  core::OwnedRows rows{};
#pragma unroll 1
  for (int index = lane; index - lane < batch.requests; index += kWarpSize) {
    int64_t cost = 0, own_entries = 0;
    if (index < batch.requests) {
      const core::Request& request = space.requests[index];
      cost = core::cost_of_request(tiling, batch.lookup, request);
      tiles += tiling.tiles(request);
      rows = rows + core::OwnedRows::of(request);
      own_entries = core::queue_entries(tiling, request);
      most_keys = max(most_keys, core::most_keys(tiling, batch.lookup, request));
    }
    space.cost_before[index + 1] = running_sum(cost, total);
    if constexpr (kMayQueue) entries_before[index + 1] = running_sum(own_entries, entries);
  }
  const core::CostedBatch costed{space.requests, space.cost_before, batch.requests};
  rows = {sum_of_lanes<1, 16>(rows.count), __reduce_max_sync(kAllLanes, rows.end),
          __any_sync(kAllLanes, rows.has_bad_offsets) != 0};
  const auto assign = [&](const core::Part& own_part, uint32_t queue_entries) {
    assignment = {.lookup = batch.lookup,
                  .entries_before = entries_before,
                  .part = own_part,
                  .workers = tiling.workers(),
                  .request_count = batch.requests,
                  .queue_entries = queue_entries,
                  .dense_rows = rows.dense_rows()};
  };
  if (lane == 0) space.cost_before[0] = 0;
  __syncwarp();
  if constexpr (kMayQueue) {
    if (core::prefers_queue(tiling, total, entries, __reduce_max_sync(kAllLanes, most_keys))) {
      if (lane > 0) return;
      entries_before[0] = 0;
      return assign(core::find_queued_part(tiling, batch.lookup, costed, entries_before, part), entries);
    }
  }
  const bool are_alike = !__any_sync(kAllLanes, costed.has_outlier(lane, kWarpSize));
  const core::Division division = core::divide(tiling, total, tiling.rounds * sum_of_lanes<1, 16>(tiles), are_alike);
  if (lane < 2) space.cuts[lane] = core::find_cut(tiling, batch.lookup, costed, division, part + lane);
  __syncwarp();
  if (lane == 0) assign(core::make_part(costed, space.cuts[0], space.cuts[1]), 0);
}

// A stored plan is read without waiting for the previous kernel. That is safe because only the planner kernel writes
// it, and that kernel fences its writes and never lets the next one start before it has exited.
__device__ __forceinline__ void read_assignment(const AttentionParams& params, int part, Assignment& assignment) {
  constexpr int kWords = sizeof(Assignment) / sizeof(uint64_t);
  static_assert(kWords <= kWarpSize);
  if (const int word = lane_index(); word < kWords) {
    const core::StandInView& stand_ins = params.problem.stand_ins;
    const void* stand_in = nullptr;
    if (word == offsetof(Assignment, lookup.page_ids.data) / sizeof(uint64_t)) stand_in = stand_ins.page_ids;
    if (word == offsetof(Assignment, lookup.mask) / sizeof(uint64_t)) stand_in = stand_ins.mask;
    uint64_t bits = __ldcg(reinterpret_cast<const uint64_t*>(params.assignments + part) + word);
    if (stand_in != nullptr && bits != 0) bits = reinterpret_cast<uint64_t>(stand_in);
    memcpy(reinterpret_cast<uint64_t*>(&assignment) + word, &bits, sizeof bits);
  }
}

// By one warp, into shared memory.
// Planning takes a warp microseconds, so it runs on a guess while the previous kernel may still write the lengths.
__device__ __forceinline__ void fetch_assignment(const AttentionParams& params, int worker, PlanningSpace& space,
                                                 Assignment& assignment) {
  const int part = params.tiling.by_team.quotient(worker);
  if (params.assignments != nullptr) {
    read_assignment(params, part, assignment);
  } else {
#pragma unroll 1
    for (bool is_guess = true;; is_guess = false) {
      if (resolve_requests(params.batch, space) || is_guess) plan_own_part(params, part, space, assignment, nullptr);
      __syncwarp();
      if (!is_guess) break;
      ptx::wait_for_previous_kernel();
    }
  }
  __syncwarp();
}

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

// By whole warps, or by their first lanes.
template <class Visit>
__device__ __forceinline__ void walk_items(const AttentionParams& params, const Assignment& assignment, int worker,
                                           core::Walk& walk, Visit visit) {
  core::for_each_item(params.extents, params.tiling, assignment.lookup,
                      RequestSource{params.batch, assignment.requests}, assignment.part, worker, walk, visit,
                      [&](core::Fault fault) {
                        if (lane_index() == 0) report(params.fault_slot, fault);
                      });
}

}  // namespace rapt::gpu
