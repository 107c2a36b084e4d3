// The prefill kernel's scheduler warp: from the plan, or the dynamic scheduler's queue, to jobs.
#pragma once

#include "cuda/common/padding.cuh"
#include "cuda/kernels/prefill/shared.cuh"

namespace rapt::gpu::prefill {

// Replaces the block's part with the queue's next entry, and returns how many follow that, or -1. Each worker's first
// was given to it.
__device__ __forceinline__ int claim_part(const AttentionParams& params, const Counters& counters,
                                          Assignment& assignment) {
  const uint32_t entries = assignment.queue_entries;
  const uint32_t workers = assignment.workers;
  if (entries <= workers) return -1;
  ptx::griddepcontrol_wait();
  // Entries only grow, so the request is usually among the next 32.
  const volatile uint32_t* entries_before = assignment.entries_before;
  int index = assignment.part.begin.request;
  const auto look = [&] { return entries_before[min(index + lane_index(), assignment.request_count)]; };
  uint32_t own = look();
  uint32_t entry = 0;
  if (lane_index() == 0) entry = workers + atomicAdd(counters.at(kCountersPerWorker - 1), 1);
  entry = __shfl_sync(kAllLanes, entry, 0);
  if (entry >= entries) return -1;

  int passed = 0;
  for (;; own = look()) {
    passed = __popc(__ballot_sync(kAllLanes, own <= entry));
    index += passed - 1;
    if (passed < kWarpSize) break;
  }
  const uint32_t before = __shfl_sync(kAllLanes, own, passed - 1);
  if (lane_index() == 0) {
    core::Part& part = assignment.part;
    if (index != part.begin.request) part.first_request = RequestSource{params.batch, assignment.requests}[index];
    part = core::queued_part(params.tiling, part.first_request, index, entry - before);
  }
  __syncwarp();
  return static_cast<int>(entries - 1 - entry);
}

template <class C>
__device__ __forceinline__ void fill_job(Job& job, const SchedulerState& scheduler, uint32_t q_count) {
  job.outline.q_count = q_count;
  job.lay_out<C::kKvBlockKeys>(scheduler.assignment.lookup, scheduler.walk.item);
}

// If the part has no item, the first job has no rows, as the queue may yet have more.
template <class C>
__device__ __forceinline__ void fill_first_job(Shared<C>& shared) {
  if (shared.scheduler.has_first_item) return fill_job<C>(shared.jobs.first(), shared.scheduler, 0);
  shared.jobs.first() = {};
  shared.scheduler.walk.has_ended = true;
}

template <class C>
__device__ __forceinline__ void run_scheduler(const AttentionParams& params, Shared<C>& shared, int worker) {
  // Finding a job and bringing its Q take some five steps, two of which are in the pipeline, and a run of short jobs
  // needs more. But near the queue's end, an entry claimed early may be one that an idle worker could have run.
  constexpr uint32_t kStepsAhead = 6, kStepsAheadNearEnd = 3;
  Assignment& assignment = shared.scheduler.assignment;
  typename decltype(shared.jobs)::Position slot{1};
  uint32_t queued_steps = shared.jobs.wait_for(0).steps();
  __syncwarp();
  if (ptx::timed_out()) return;
  uint32_t q_count = queued_steps > 0;
  if (lane_index() == 0) shared.scheduler.report_first_fault(params);
  for (int entries_left = assignment.queue_entries - assignment.workers;;) {
    if (lane_index() == 0) {
      while (shared.scheduler.advance(params, worker)) {
        shared.jobs.push(slot, [&](Job& job) {
          fill_job<C>(job, shared.scheduler, q_count);
          q_count += job.steps() > 0;
          queued_steps += job.steps();
        });
      }
      const uint32_t ahead = entries_left > 2 * assignment.workers ? kStepsAhead : kStepsAheadNearEnd;
      while (entries_left > 0 && queued_steps - shared.loaded_steps > ahead && !ptx::timed_out()) {
        __nanosleep(200);
      }
    }
    __syncwarp();
    entries_left = claim_part(params, shared.counters, assignment);
    if (entries_left < 0 || ptx::timed_out()) break;
    if (lane_index() == 0) shared.scheduler.walk.start(assignment.part);
  }
  if (lane_index() == 0) shared.jobs.close(slot);
  ptx::griddepcontrol_wait();
  ptx::griddepcontrol_launch_dependents();
  fill_padding(params, assignment);
}

}  // namespace rapt::gpu::prefill
