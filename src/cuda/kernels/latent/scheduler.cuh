// The latent kernel's way from the plan to jobs. It has no warp of its own: one lane of a loader does this between
// jobs.
#pragma once

#include "cuda/kernels/latent/shared.cuh"

namespace rapt::gpu::latent {

template <class Requests, class Report>
__device__ __forceinline__ void find_job(Job& job, const AttentionParams& params, Shared& shared,
                                         const Requests& requests, Report report) {
  const Assignment& assignment = shared.assignment;
  job.mark_as_end();
  if (shared.walk.advance(params.extents, params.tiling, assignment.lookup, requests, assignment.part, blockIdx.x,
                          report)) {
    job.lay_out<kStepKeys>(assignment.lookup, shared.walk.item);
  }
}

// Everything waits for this one, so it is part of the memo. So is its fault, which every call must report.
__device__ __forceinline__ void find_first_job(const AttentionParams& params, Shared& shared) {
  shared.first_fault = {};
  shared.walk.start(shared.assignment.part);
  find_job(shared.jobs.first(), params, shared, KnownRequests{shared.assignment.requests, shared.planning},
           [&](core::Fault fault) { shared.first_fault = fault; });
}

__device__ __forceinline__ void queue_job_after(const Job& job, const AttentionParams& params, Shared& shared) {
  if (job.item.pieces > 1 && params.tiling.most_chunks == 0) shared.split_items[shared.split_count++] = job.item;
  decltype(shared.jobs)::Position next{shared.jobs.number_of(job) + 1};
  shared.jobs.push(next, [&](Job& found) {
    find_job(found, params, shared, RequestSource{params.batch, shared.assignment.requests},
             [&](core::Fault fault) { report(params.fault_word, fault); });
  });
}

}  // namespace rapt::gpu::latent
