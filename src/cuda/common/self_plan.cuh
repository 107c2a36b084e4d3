// How one warp works out its block's part of a batch that has no stored plan.
#pragma once

#include <type_traits>

#include "core/padding.h"
#include "cuda/common/threads.cuh"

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
      cost = core::cost_of_request(tiling, request);
      tiles += tiling.tiles(request);
      rows = rows + core::OwnedRows::of(request);
      own_entries = core::queue_entries(tiling, request);
      most_keys = max(most_keys, core::most_keys(tiling, request));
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
      return assign(core::find_queued_part(tiling, costed, entries_before, part), entries);
    }
  }
  const bool are_alike = !__any_sync(kAllLanes, costed.has_outlier(lane, kWarpSize));
  const core::Division division = core::divide(tiling, total, tiling.rounds * sum_of_lanes<1, 16>(tiles), are_alike);
  if (lane < 2) space.cuts[lane] = core::find_cut(tiling, costed, division, part + lane);
  __syncwarp();
  if (lane == 0) assign(core::make_part(costed, space.cuts[0], space.cuts[1]), 0);
}

}  // namespace rapt::gpu
