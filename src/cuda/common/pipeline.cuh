// A pipeline of stages in shared memory, handed from producers to consumers and back.
#pragma once

#include "cuda/ptx/barrier.cuh"

namespace rapt::gpu {

// A stage, and whether the pipeline has been gone round an odd number of times.
struct PipelineState {
  int stage;
  uint32_t parity;

  // By at most one lap.
  __device__ void advance(int steps, int stages) {
    stage += steps;
    if (stage >= stages) stage -= stages, parity ^= 1;
  }

  __device__ PipelineState far_ahead(int steps, int stages) const {
    const int unwrapped = stage + steps;
    return {unwrapped % stages, parity ^ (unwrapped / stages & 1)};
  }
};

// A position in one register, for a pipeline that is walked a stage at a time.
template <int kStages>
struct PipelineCounter {
  static_assert((kStages & (kStages - 1)) == 0, "the count must be free to wrap");
  uint32_t count = 0;

  __device__ int stage() const { return count % kStages; }
  __device__ operator PipelineState() const { return {stage(), count / kStages % 2}; }
  __device__ PipelineCounter previous() const { return {count - 1}; }
  __device__ void operator++() { ++count; }
};

// A parity tells only neighbouring laps apart: whoever waits on a stage must know that its previous lap has ended.
template <int kMaxStages>
class Pipeline {
 public:
  __device__ void init_stage(int stage, int producer_arrivals, int consumer_arrivals) {
    full_[stage].init(producer_arrivals);
    empty_[stage].init(consumer_arrivals);
  }

  __device__ void wait_until_empty(PipelineState at) { empty_[at.stage].wait(at.parity ^ 1); }
  __device__ ptx::MBarrier& full_barrier(PipelineState at) { return full_[at.stage]; }
  __device__ void publish(PipelineState at) { full_[at.stage].arrive(); }
  __device__ void publish_after_copies(PipelineState at) { full_[at.stage].arrive_after_copies(); }
  __device__ void wait_until_full(PipelineState at) { full_[at.stage].wait(at.parity); }
  __device__ bool is_full(PipelineState at) { return full_[at.stage].test(at.parity); }
  __device__ void release(PipelineState at) { empty_[at.stage].arrive(); }
  __device__ void release_if(bool condition, PipelineState at) { empty_[at.stage].arrive_if(condition); }

 private:
  ptx::MBarrier full_[kMaxStages];
  ptx::MBarrier empty_[kMaxStages];
};

}  // namespace rapt::gpu
