// The latent kernel's way from the plan to jobs. It has no warp of its own: one lane of a loader does this between
// jobs.
#pragma once

#include "cuda/kernels/latent/shared.cuh"

namespace rapt::gpu::latent {

__device__ __forceinline__ void fill_job(Job& job, const SchedulerState& scheduler, bool has_item, uint32_t q_count) {
  job.outline.q_count = q_count;
  job.mark_as_end();
  if (has_item) job.lay_out<kKvBlockKeys>(scheduler.assignment.lookup, scheduler.walk.item);
}

__device__ __forceinline__ void queue_job_after(const Job& job, const AttentionParams& params, Shared& shared) {
  if (job.item.splits > 1 && params.tiling.most_chunks == 0) shared.split_items[shared.split_count++] = job.item;
  const bool has_item = shared.scheduler.advance(params, blockIdx.x);
  ptx::forget_memory();  // the loader has too few registers to hold the item meanwhile
  decltype(shared.jobs)::Position next{shared.jobs.number_of(job) + 1};
  shared.jobs.push(
      next, [&](Job& found) { fill_job(found, shared.scheduler, has_item, job.outline.q_count + (job.steps() > 0)); });
}

}  // namespace rapt::gpu::latent
