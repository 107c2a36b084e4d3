// The prefill kernel's scheduler warp: from the plan, or the queue, to jobs.
#pragma once

#include "cuda/kernels/prefill/shared.cuh"

namespace rapt::gpu::prefill {

// Replaces the block's part with the queue's next entry, if there is one. Each worker's first was given to it, and each
// asks once in vain, so there are as many claims as entries and the last leaves the counter at zero.
__device__ __forceinline__ bool claim_part(const AttentionParams& params, Assignment& assignment) {
  const uint32_t entries = assignment.queue_entries;
  const uint32_t workers = assignment.workers;
  if (entries <= workers) return false;
  ptx::wait_for_previous_kernel();
  uint32_t entry = 0;
  if (lane_index() == 0) entry = workers + ptx::count_claim(params.partials.arrivals + kCountersPerWorker - 1, entries);
  entry = __shfl_sync(kAllLanes, entry, 0);
  if (entry >= entries) return false;

  // Entries only grow, so the request is usually among the next 32.
  const volatile uint32_t* entries_before = assignment.entries_before;
  int index = assignment.part.begin.request;
  uint32_t before = 0;
  for (int passed = kWarpSize; passed == kWarpSize; index += passed - 1) {
    const uint32_t own = entries_before[min(index + lane_index(), assignment.request_count)];
    passed = __popc(__ballot_sync(kAllLanes, own <= entry));
    before = __shfl_sync(kAllLanes, own, passed - 1);
  }
  if (lane_index() == 0) {
    core::Part& part = assignment.part;
    if (index != part.begin.request) part.first_request = RequestSource{params.batch, assignment.requests}[index];
    part = core::queued_part(params.tiling, part.first_request, index, entry - before);
  }
  __syncwarp();
  return true;
}

template <class C>
__device__ __forceinline__ void run_scheduler(const AttentionParams& params, Shared<C>& shared) {
  Assignment& assignment = shared.assignment;
  typename decltype(shared.jobs)::Position slot;
  uint32_t q_count = 0;
  do {
    if (lane_index() == 0) {
      walk_items(params, assignment, blockIdx.x, shared.walk, [&](const core::Item& item) {
        shared.jobs.push(slot, [&](Job& job) {
          job.lay_out<C::kStepKeys>(item);
#pragma unroll 1
          for (int source = kCached; source <= (job.steps > job.cached_steps ? kFresh : kCached); ++source)
            job.add_rules<C::kStepKeys>(params.problem, assignment.lookup, source);
          job.has_rows_for_all = item.rows() > C::kRows - kGroupRows;
          job.is_only_reader = is_only_reader(params.tiling, item);
          job.q_count = q_count;
          q_count += job.steps > 0;
        });
        // An entry claimed early may be one that an idle worker could have run.
        if (assignment.queue_entries > assignment.workers) shared.wants_job.wait(slot.previous().count % 2);
      });
    }
    __syncwarp();
  } while (claim_part(params, assignment) && !ptx::timed_out());
  if (lane_index() == 0) shared.jobs.close(slot);
  ptx::let_next_kernel_start();
}

}  // namespace rapt::gpu::prefill
