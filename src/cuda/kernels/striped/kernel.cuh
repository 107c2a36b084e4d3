// Striped: latent attention for short calls and few heads, whose time is a chain of trips to memory and of code that
// runs once. So the code is short, and a block takes half an SM: the next launch finds its first keys meanwhile.
//
// Warps      a scheduler and 8 math warps. A math warp loads and multiplies its own 64 channels of 16 rows by 32 keys.
//            The warps' shares of the scores meet in shared memory, between two barriers per step.
// Registers  96.
//
// Barrier    arrivals           from                              awaited by
// job full   1                  the scheduler                     the math warps
// job empty  one per math warp  those warps                       the scheduler
// marked     1                  the scheduler                     the math warps, before they store a split
// finished   one per math warp  those warps, after their last job a lane of the scheduler, to know when to give up
// settled    1                  that lane                         the math warps, before they merge
#pragma once

#include "cuda/kernels/striped/mainloop.cuh"
#include "cuda/common/padding.cuh"

namespace rapt::gpu::striped {

__device__ __forceinline__ void run_scheduler(const AttentionParams& params, Shared& shared, int worker) {
  SchedulerState& scheduler = shared.scheduler;
  const core::WorkItem& item = scheduler.walk.item;
  if (lane_index() == 0) scheduler.report_first_fault(params);
  decltype(shared.jobs)::Position slot{1};
  for (int has_item = scheduler.has_first_item, is_queued = 1;; is_queued = 0) {
    if (has_item && item.splits > 1) add_split(params, shared.splits, item);
    if (!is_queued && lane_index() == 0)
      shared.jobs.push(slot, [&](Job& job) { has_item ? job.lay_out(item) : job.mark_as_end(); });
    if (__any_sync(kAllLanes, !has_item || item.is_final)) break;
    __syncwarp();
    has_item = __any_sync(kAllLanes, lane_index() == 0 && scheduler.advance(params, worker));
    __syncwarp();
  }
  // Sooner than the math warps would. That gains 5% where one unit has most of the SMs, and loses 2% elsewhere.
  if (scheduler.has_first_item && item.is_final && item.splits > kMaxSplits / 2) ptx::griddepcontrol_launch_dependents();
  shared.splits.settle(params.partials);
  fill_padding(params, scheduler.assignment);
}

template <DType kType, bool kHasOwnValues>
__device__ __forceinline__ void run_math(const AttentionParams& params, Shared& shared) {
#pragma unroll 1
  for (uint32_t number = 0;; ++number) {
    const Job& job = shared.jobs.wait_for(number);
    if (job.steps() < 0 || ptx::timed_out()) break;
    shared.tracer.begin(params, math_thread() == 0, job.item);
    if (number > 0) Loader<kHasOwnValues>(params, shared, math_thread()).template start<false>();
    Math<kType, kHasOwnValues> math(params, shared);
    math.attend();
    math.store();
    shared.tracer.end(params, math_thread() == 0);
    if (job.item.is_final) break;
    shared.jobs.release(number = shared.jobs.number_of(job), math_thread() % kWarpSize == 0);
  }
  if (math_thread() == 0 && shared.page_fault) report(params.fault_slot, shared.page_fault);
  shared.splits.merge(params, shared.tracer, math_thread() == 0, [&](const core::WorkItem& item, bool takes_all) {
    merge_slices<kType>(params, item, takes_all, shared.strips);
  });
}

template <DType kType, int kDim>
__global__ void __launch_bounds__(kThreads, 2) kernel(const __grid_constant__ AttentionParams params) {
  constexpr bool kHasOwnValues = kDim == latent::kDimWithOwnValues;
  extern __shared__ __align__(128) char memory[];
  auto& shared = *reinterpret_cast<Shared*>(memory);
  const int worker = idle_workers_first();
  if (threadIdx.x == kThreads - 1) {
    shared.jobs.init(kMathWarps), shared.jobs.publish_first();
    shared.splits.init(1, kMathWarps);
    shared.tracer.init();
  }
  const bool is_scheduler = uniform(ptx::thread_index()) == 0;
#pragma unroll 1
  for (bool may_guess = true;; may_guess = false) {
    if (threadIdx.x == 0) shared.page_fault = {};
    const uint64_t of_indices = start_block(ptx::unhoisted(params), worker, may_guess, shared.planning, shared.scheduler,
                                            nullptr, Remembered<sizeof(Job)>{&shared.jobs.first()},
                                            [&] { shared.jobs.first().lay_out(shared.scheduler.walk.item); });
    bool is_wrong = !is_scheduler && shared.scheduler.has_first_item &&
                    Loader<kHasOwnValues>(params, shared, math_thread()).template start<true>();
    ptx::griddepcontrol_wait();
    is_wrong |= digest_of_indices(params.plan_cache) != of_indices;
    if (!__syncthreads_or(is_wrong && may_guess)) break;
    ptx::cp_async_wait_all();
    __syncthreads();
  }
  if (is_scheduler) {
    run_scheduler(params, shared, worker);
  } else if (shared.scheduler.has_first_item) {
    run_math<kType, kHasOwnValues>(params, shared);
  }
  if (ptx::timed_out()) report(params.fault_slot, core::Fault::of(core::FaultKind::kTimeOut, worker, 0));
}

}  // namespace rapt::gpu::striped
