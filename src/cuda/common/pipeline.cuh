// Pipelines: rings of stages in shared memory, handed from producers to consumers and back.
#pragma once

#include <bit>

#include "cuda/common/threads.cuh"

namespace rapt::gpu {

// A stage, and whether the pipeline has wrapped an odd number of times.
struct PipelineState {
  int stage;
  uint32_t parity;

  // By at most one lap.
  __device__ void advance(int steps, int stages) {
    stage += steps;
    if (stage >= stages) stage -= stages, parity ^= 1;
  }
};

// A position in one register, for a pipeline that is walked a stage at a time.
template <int kStages>
struct PipelineCounter {
  // The count must be free to wrap, so with three stages it skips every fourth number.
  static constexpr uint32_t kLap = std::bit_ceil<uint32_t>(kStages), kSkipped = kLap - kStages;
  uint32_t count = 0;

  __device__ int stage() const { return count % kLap; }
  __device__ operator PipelineState() const { return {stage(), count / kLap % 2}; }
  __device__ uint32_t steps_taken() const { return count - count / kLap * kSkipped; }
  __device__ PipelineCounter previous() const { return {count - 1 - (stage() == 0 ? kSkipped : 0)}; }
  __device__ PipelineCounter next() const { return {count + 1 + (stage() == kStages - 1 ? kSkipped : 0)}; }
  __device__ void operator++() { *this = next(); }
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

// From a block's scheduler to its other warps. A Job has steps(), which is -1 after mark_as_end().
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
    push_if(at, [&](Job& job) { return fill(job), true; });
  }

  // Unless fill(job) returns false.
  template <class Fill>
  __device__ void push_if(Position& at, Fill fill) {
    pipeline_.wait_until_empty(at);
    slots_[at.stage()].at = at;
    if (!fill(slots_[at.stage()].job)) return;
    pipeline_.publish(at);
    ++at;
  }

  // For a job that the whole warp fills, and one lane then publishes.
  __device__ Job& acquire(Position at) {
    pipeline_.wait_until_empty(at);
    return slots_[at.stage()].job;
  }
  __device__ void publish(Position at) { pipeline_.publish(at); }

  // The Starters may fill the first job. The scheduler then starts at position 1.
  __device__ Job& first() { return slots_[0].job; }  // at the pipeline's own address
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
      pipeline_.release_if(ptx::thread_index() % kWarpSize == 0, at);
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
