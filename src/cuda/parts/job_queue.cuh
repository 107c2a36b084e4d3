// From a block's scheduler warp to its other warps.
#pragma once

#include "cuda/parts/ring.cuh"
#include "cuda/parts/team.cuh"

namespace rapt::gpu {

// A Job has a field `steps`, which is -1 after the last one.
template <class Job, int kDepth>
class JobQueue {
 public:
  using Position = RingCounter<kDepth>;

  __device__ void init(int reader_warps) {
    for (int slot = 0; slot < kDepth; ++slot) ring_.init_stage(slot, 1, reader_warps);
  }

  // By one lane of the scheduler warp.
  template <class Fill>
  __device__ void push(Position& at, Fill fill) {
    ring_.wait_until_empty(at);
    fill(jobs_[at.stage()]);
    ring_.publish(at);
    ++at;
  }

  __device__ void close(Position at) {
    push(at, [](Job& job) { job.steps = -1; });
  }

  // By each other warp.
  template <class Visit>
  __device__ void for_each(Visit visit) {
    for (Position at;; ++at) {
      ring_.wait_until_full(at);
      if (jobs_[at.stage()].steps < 0 || ptx::timed_out()) return;
      visit(jobs_[at.stage()]);
      __syncwarp();
      if (lane_index() == 0) ring_.release(at);
    }
  }

 private:
  Ring<kDepth> ring_;
  Job jobs_[kDepth];
};

}  // namespace rapt::gpu
