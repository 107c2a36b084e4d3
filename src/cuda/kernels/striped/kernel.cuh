// Striped: MLA for short calls and few heads, whose time is a chain of trips to memory and of code that runs once. So
// the code is short, and a tile has few rows.
//
// Warps      a scheduler and 8 math warps. A math warp loads and multiplies its own 64 channels of 16 rows by a step's
//            keys. The warps' shares of the scores meet in shared memory, between two barriers per step.
//
// Barrier    arrivals           from           awaited by
// job full   1                  the scheduler  the math warps
// job empty  one per math warp  those warps    the scheduler
#pragma once

#include "cuda/common/padding.cuh"
#include "cuda/kernels/striped/mainloop.cuh"

namespace rapt::gpu::striped {

// By one lane.
template <class C>
__device__ __forceinline__ void run_scheduler(const AttentionParams& params, Shared<C>& shared) {
  SchedulerState& scheduler = shared.scheduler;
  const core::WorkItem& item = scheduler.walk.item;
  shared.counters.open(params, Counters::take_ticket(params));
  scheduler.report_first_fault(params);
  if (scheduler.has_first_item) touch_destinations(params, item);
  typename decltype(shared.jobs)::Position slot{1};
  for (bool has_item = scheduler.has_first_item; has_item && !item.is_final;) {
    has_item = scheduler.advance(params, blockIdx.x);
    if (!has_item) return shared.jobs.close(slot);
    if (C::kHasLists) trim_to_lists(params, scheduler.assignment.lookup, scheduler.walk.item);
    shared.jobs.push(slot, [&](Job& job) { job.lay_out<C>(item); });
  }
}

template <class C, bool kIsSimple>
__device__ __forceinline__ void run_math(const AttentionParams& params, Shared<C>& shared) {
  const Threads<kStripedMath> threads{static_cast<int>(math_thread()), kMathThreads};
#pragma unroll 1
  for (uint32_t number = 0;; ++number) {
    const Job& job = shared.jobs.wait_for(number);
    if (job.steps() < 0 || ptx::timed_out()) break;
    shared.tracer.begin(params, !kIsSimple && threads.index == 0, job.item);
    if (threads.index == kMathThreads / 2) shared.combine.note(params, job.item);
    Math<C, kIsSimple> math(params, shared);
    math.attend();
    math.store();
    shared.tracer.end(params, !kIsSimple && threads.index == 0);
    if (job.item.is_final) break;
    shared.jobs.release(number, lane_index() == 0);
  }
  shared.combine.run(params, shared.counters, shared.tracer, threads, [&](const core::WorkItem& item, int share) {
    return Slots<typename C::Lanes>(params, item).template prepare_share<C>(share, threads);
  });
}

template <DType kType, int kDim, int kVDim, DType kCache, Sparsity kSparsity>
__global__ void __launch_bounds__(kThreads, 1) kernel(const __grid_constant__ AttentionParams params) {
  using C = Config<kType, kCache, (kVDim > 0), kSparsity>;
  static_assert(kDim == latent::kMainChannels + latent::kTailChannels && (C::kCache == kType || C::kIsFp8));
  static_assert(sizeof(Shared<C>) <= shared_bytes(kSparsity));
  extern __shared__ __align__(128) char memory[];
  prefetch_code();
  auto& shared = *reinterpret_cast<Shared<C>*>(memory);
  const SchedulerState& scheduler = shared.scheduler;
  const auto init = [&] {
    if (C::kHasLists && threadIdx.x / kWarpSize == kMathWarps - 1) prefetch_short_lists(params.problem);
    if (threadIdx.x < kThreads - 1) return;
    shared.jobs.init(kMathWarps);
    shared.counters.init();
    shared.combine.init();
    shared.tracer.init();
  };
  Job& first = shared.jobs.first();
  start_block(
      params, blockIdx.x, shared.planning, shared.scheduler, init, [&] { first.lay_out<C>(scheduler.walk.item); },
      [&] { shared.jobs.publish_first(); }, AlsoCached<sizeof(Job)>{&first});
  if (uniform(ptx::thread_index()) == 0) {
    if (scheduler.has_first_item)
      prefetch_first_keys<C::kHasLists>(params, scheduler.assignment.lookup, scheduler.walk.item, lane_index());
    __syncwarp();
    ptx::griddepcontrol_wait();
    if (lane_index() == 0) run_scheduler<C>(params, shared);
    __syncwarp();
    fill_padding(params, scheduler.assignment);
  } else if (scheduler.has_first_item) {
    ptx::griddepcontrol_wait();
    const bool is_plain =
        params.has_linear_scores && scheduler.assignment.lookup.mask == nullptr && !params.problem.trace;
    if (C::kIsFp8 ? uniform(is_plain) != 0 : is_simple(params, scheduler)) {
      run_math<C, true>(params, shared);
    } else {
      run_math<C, false>(params, shared);
    }
  }
  report_any_time_out(params.fault_slot);
}

}  // namespace rapt::gpu::striped
