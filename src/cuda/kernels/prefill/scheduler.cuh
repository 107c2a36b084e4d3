// The prefill kernel's scheduler warp: from the plan, or the dynamic scheduler's queue, to jobs.
#pragma once

#include "cuda/common/padding.cuh"
#include "cuda/kernels/prefill/queue.cuh"

namespace rapt::gpu::prefill {

// If the part has no item, the first job has no rows, as the queue may yet have more.
template <class C>
__device__ __forceinline__ void fill_first_job(Shared<C>& shared) {
  SchedulerState& scheduler = shared.scheduler;
  Job& job = shared.jobs.first();
  if (scheduler.has_first_item) {
    job.outline.q_count = 0;
    copy_words(job.item, scheduler.walk.item);
    job.lay_out<C::kKvBlockKeys>(scheduler.assignment.lookup);
  } else {
    job = {};
    scheduler.walk.has_ended = true;
  }
}

template <class C>
class Scheduler {
 public:
  __device__ __forceinline__ Scheduler(const AttentionParams& params, Shared<C>& shared, int worker)
      : params_(params), shared_(shared), worker_(worker) {}

  __device__ __forceinline__ void run() {
    shared_.second.take(fetch_second_item(params_, worker_));
    const uint32_t steps = shared_.jobs.wait_for(0).steps();
    __syncwarp();
    if (ptx::timed_out()) return;
    if (lane_index() == 0) {
      progress() = {{1}, steps > 0, steps, static_cast<int>(assignment().queue_entries - assignment().workers)};
      push_planned_item();
      shared_.scheduler.report_first_fault(params_);
    }
    do {
      while (lane_index() == 0 && shared_.scheduler.advance(params_, worker_))
        push([&](core::WorkItem& item) { return copy_words(item, shared_.scheduler.walk.item), true; });
      __syncwarp();
    } while (take_from_queue());
    if (lane_index() == 0) shared_.jobs.close(progress().slot);
    ptx::griddepcontrol_wait();
    ptx::griddepcontrol_launch_dependents();
    fill_padding(params_, assignment());
  }

 private:
  __device__ Assignment& assignment() const { return shared_.scheduler.assignment; }
  __device__ Progress& progress() const { return shared_.progress; }

  // By one lane. The walk's cold code would take longer than a short first job.
  __device__ __forceinline__ void push_planned_item() const {
    SchedulerState& scheduler = shared_.scheduler;
    if (!scheduler.has_first_item || !shared_.second.follows(params_, scheduler)) return;
    push([&](core::WorkItem& item) { return copy_words(item, shared_.second.walk.item), true; });
    copy_words(scheduler.walk, shared_.second.walk);
  }

  // By one lane. find(item) returns whether there is one.
  template <class Find>
  __device__ __forceinline__ void push(Find find) const {
    shared_.jobs.push_if(progress().slot, [&](Job& job) {
      if (!find(job.item)) return false;
      ptx::forget_memory();
      job.lay_out<C::kKvBlockKeys>(assignment().lookup);
      job.outline.q_count = progress().q_count;
      progress().q_count += job.steps() > 0;
      progress().steps += job.steps();
      return true;
    });
  }

  // Finding a job and bringing its Q take some steps, two of which are in the pipeline, and a run of short jobs needs
  // more. But near the queue's end, an entry claimed early may be one that an idle worker could have run.
  __device__ __forceinline__ void claim_when_due() const {
    constexpr uint32_t kStepsAhead = 6, kStepsAheadNearEnd = 3;
    const uint32_t workers = assignment().workers;
    __syncwarp();
    if (lane_index() == 0) {
      const uint32_t ahead = progress().entries_left > 2 * workers ? kStepsAhead : kStepsAheadNearEnd;
      while (progress().steps - shared_.loaded_steps > ahead && !ptx::timed_out()) __nanosleep(200);
      // Each worker's first entry was given to it.
      const uint32_t entry = workers + atomicAdd(shared_.counters.at(kCountersPerWorker - 1), 1);
      progress().entries_left = static_cast<int>(assignment().queue_entries - 1 - entry);
    }
    __syncwarp();
  }

  // Runs the queue to its end, unless an entry has chunks: that then becomes the block's part, and this returns true.
  __device__ __forceinline__ bool take_from_queue() const {
    const bool has_chunks = C::kIsAlone && params_.tiling.has_chunks();
    QueueWindow window(params_, assignment(), progress());
#pragma unroll 1
    while (progress().entries_left > 0 && !ptx::timed_out()) {
      ptx::griddepcontrol_wait();
      claim_when_due();
      if (progress().entries_left < 0) break;
      if (window.move_on()) {
        const core::Part part = window.part();
        if (has_chunks) {
          assignment().part = part, shared_.scheduler.walk.start(part);
        } else {
          push_unit(part);
        }
      }
      __syncwarp();
      if (has_chunks) return true;
    }
    return false;
  }

  __device__ __forceinline__ void push_unit(const core::Part& part) const {
    push([&](core::WorkItem& item) {
      item.request = part.first_request;
      ptx::forget_memory();
      if (!core::fits(params_.extents, assignment().lookup, item.request)) {
        item.request.fault = core::request_fault(params_.extents, assignment().lookup, item.request);
        if (item.request.fault) report(params_.fault_slot, item.request.fault);
      }
      return core::take_queued_item(item, params_.extents, params_.tiling, assignment().lookup, part.begin, worker_);
    });
  }

  const AttentionParams& params_;
  Shared<C>& shared_;
  int worker_;
};

}  // namespace rapt::gpu::prefill
