// From a block's scheduler warp to its other warps.
#pragma once

#include "cuda/common/pipeline.cuh"
#include "cuda/common/threads.cuh"

namespace rapt::gpu {

// A Job has steps(), which is -1 after mark_as_end().
template <class Job, int kDepth>
class JobPipeline {
 public:
  using Position = PipelineCounter<kDepth>;

  __device__ void init(int reader_warps) {
    for (int slot = 0; slot < kDepth; ++slot) pipeline_.init_stage(slot, 1, reader_warps);
  }

  // By one lane of the scheduler warp.
  template <class Fill>
  __device__ void push(Position& at, Fill fill) {
    pipeline_.wait_until_empty(at);
    slots_[at.stage()].at = at;
    fill(slots_[at.stage()].job);
    pipeline_.publish(at);
    ++at;
  }

  // For a job that the whole warp fills, and one lane then publishes.
  __device__ Job& acquire(Position at) {
    pipeline_.wait_until_empty(at);
    return slots_[at.stage()].job;
  }
  __device__ void publish(Position at) { pipeline_.publish(at); }

  // The block may fill the first job before its warps part ways. The scheduler then starts at position 1.
  __device__ Job& first() { return slots_[0].job; }  // at the queue's own address
  __device__ void publish_first() {
    slots_[0].at = {};
    pipeline_.publish({});
  }

  __device__ void close(Position at) {
    push(at, [](Job& job) { job.mark_as_end(); });
  }

  // How many jobs came before one that is being visited.
  static __device__ uint32_t number_of(const Job& job) { return reinterpret_cast<const Slot&>(job).at.count; }

  // For a warp that looks ahead: the job after so many, and the end of its use.
  __device__ const Job& wait_for(uint32_t number) {
    pipeline_.wait_until_full(Position{number});
    return slots_[Position{number}.stage()].job;
  }
  __device__ void release(uint32_t number, bool is_elected) {
    __syncwarp();
    pipeline_.release_if(is_elected, Position{number});
  }

  // By each other warp.
  template <class Visit>
  __device__ void for_each(Visit visit) {
    for (Position at;; ++at) {
      pipeline_.wait_until_full(at);
      Slot& slot = slots_[at.stage()];
      if (uniform(slot.job.steps()) < 0 || ptx::timed_out()) return;
      visit(slot.job);
      at = slot.at;
      __syncwarp();
      if (lane_index() == 0) pipeline_.release(at);
    }
  }

 private:
  struct Slot {
    Job job;
    Position at;  // spares its readers a register while they work
  };

  Slot slots_[kDepth];
  Pipeline<kDepth> pipeline_;
};

}  // namespace rapt::gpu
