// A ring of stages in shared memory, handed from producers to consumers and back.
#pragma once

#include "cuda/ptx/barrier.cuh"

namespace rapt::gpu {

// A stage, and whether the ring has been gone round an odd number of times.
struct RingPosition {
  int stage;
  uint32_t parity;

  // By at most one lap.
  __device__ void advance(int steps, int stages) {
    stage += steps;
    if (stage >= stages) stage -= stages, parity ^= 1;
  }

  __device__ RingPosition far_ahead(int steps, int stages) const {
    const int unwrapped = stage + steps;
    return {unwrapped % stages, parity ^ (unwrapped / stages & 1)};
  }
};

// A position in one register, for a ring that is walked a stage at a time.
template <int kStages>
struct RingCounter {
  static_assert((kStages & (kStages - 1)) == 0, "the count must be free to wrap");
  uint32_t count = 0;

  __device__ int stage() const { return count % kStages; }
  __device__ operator RingPosition() const { return {stage(), count / kStages % 2}; }
  __device__ RingCounter previous() const { return {count - 1}; }
  __device__ void operator++() { ++count; }
};

// A parity tells only neighbouring laps apart: whoever waits on a stage must know that its previous lap has ended.
template <int kMaxStages>
class Ring {
 public:
  __device__ void init_stage(int stage, int producer_arrivals, int consumer_arrivals) {
    full_[stage].init(producer_arrivals);
    empty_[stage].init(consumer_arrivals);
  }

  __device__ void wait_until_empty(RingPosition at) { empty_[at.stage].wait(at.parity ^ 1); }
  __device__ ptx::Barrier& full_barrier(RingPosition at) { return full_[at.stage]; }
  __device__ void publish(RingPosition at) { full_[at.stage].arrive(); }
  __device__ void publish_after_copies(RingPosition at) { full_[at.stage].arrive_after_copies(); }
  __device__ void wait_until_full(RingPosition at) { full_[at.stage].wait(at.parity); }
  __device__ bool is_full(RingPosition at) { return full_[at.stage].test(at.parity); }
  __device__ void release(RingPosition at) { empty_[at.stage].arrive(); }
  __device__ void release_if(bool condition, RingPosition at) { empty_[at.stage].arrive_if(condition); }

 private:
  ptx::Barrier full_[kMaxStages];
  ptx::Barrier empty_[kMaxStages];
};

}  // namespace rapt::gpu
