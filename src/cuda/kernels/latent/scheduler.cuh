// The latent kernel's jobs. Its scheduler has no warp of its own: one lane of a loader walks on between jobs.
#pragma once

#include "cuda/common/key_lists.cuh"
#include "cuda/kernels/latent/shared.cuh"

namespace rapt::gpu::latent {

template <class C>
__device__ __forceinline__ void fill_job(Job& job, const SchedulerState& scheduler, bool has_item, uint32_t q_count) {
  job.outline.q_count = q_count;
  job.mark_as_end();
  if (!has_item) return;
  copy_words(job.item, scheduler.walk.item);
  if constexpr (C::kHasLists) return job.lay_out_places<kKvBlockKeys>();
  job.lay_out<kKvBlockKeys>(scheduler.assignment.lookup);
  if (job.item.has_unseen_keys) job.first_masked_step = 0;
}

template <class C>
__device__ __forceinline__ void queue_job_after(const Job& job, const AttentionParams& params, Shared<C>& shared) {
  shared.combine.note(params, job.item);
  const bool has_item = !job.item.is_final && shared.scheduler.advance(params, blockIdx.x);
  if (C::kHasLists && has_item) trim_to_lists(params, shared.scheduler.assignment.lookup, shared.scheduler.walk.item);
  ptx::forget_memory();  // the loader has too few registers to hold the item meanwhile
  typename decltype(shared.jobs)::Position next{shared.jobs.number_of(job) + 1};
  shared.jobs.push(next, [&](Job& found) {
    fill_job<C>(found, shared.scheduler, has_item, job.outline.q_count + (job.steps() > 0));
  });
}

}  // namespace rapt::gpu::latent
