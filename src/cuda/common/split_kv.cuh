// Finding out who merges a split unit.
#pragma once

#include "cuda/common/params.h"
#include "cuda/ptx/barrier.cuh"

namespace rapt::gpu {

// Holds the place of a partial result that is yet to come. No arithmetic gives these bits: its NaN has no sign.
inline constexpr uint32_t kPendingBits = ~0U;

// Whether this was the unit's last split, by the `threads` that meet at `barrier` once they have stored the item's
// partial result. One of them counts, and nobody waits.
__device__ __forceinline__ bool completes_unit(const core::WorkItem& item, uint32_t* counter, int barrier, int threads,
                                               bool counts) {
  if (item.arrivals == 0) return false;
  ptx::bar_sync(barrier, threads);
  if (item.arrivals == item.splits) return true;
  const bool is_last = counts && ptx::atom_add_acq_rel(counter, item.arrivals) + item.arrivals == item.splits;
  if (is_last) *counter = 0;
  return ptx::bar_red_or(barrier, threads, is_last);
}

// For units whose blocks each merge a share; one thread of each takes part. They wait for each other, but not for long:
// one that is not resident may never come. If any has given up, the last to arrive merges all.
class Meeting {
 public:
  Meeting() = default;
  __device__ Meeting(uint32_t* counter, uint32_t splits)
      : counter_(counter), pieces_(splits), seen_(ptx::atom_add_acq_rel(counter, kArrival) + kArrival) {}

  // Before waiting. Nobody leaves before the last arrival, except by giving up.
  __device__ bool inherits() const { return is_complete() && seen_ >= kDeparture; }

  // Blocks that started together end further apart the longer they ran.
  static __device__ long long deadline_of_block_since(long long start_clock) {
    constexpr int kPatienceClocks = 50'000;
    const long long now = clock64();
    return now + kPatienceClocks + (now - start_clock) / 4;
  }

  // Returns whether all have come. Once another has given up, there is nothing to wait for.
  template <class IsPatient>
  __device__ __forceinline__ bool wait_and_leave(IsPatient is_patient) {
    while (!is_complete() && seen_ < kDeparture && is_patient()) seen_ = ptx::ld_acquire(counter_);
    if (is_complete()) {
      before_leaving_ = atomicAdd(counter_, kDeparture);
    } else {
      seen_ = before_leaving_ = ptx::atom_add_acq_rel(counter_, kDeparture);
    }
    return is_complete();
  }

  // Apart from leaving, whose result takes a trip to L2.
  __device__ void end() const {
    if (before_leaving_ / kDeparture == pieces_ - 1) *counter_ = 0;
  }

 private:
  static constexpr uint32_t kArrival = 1;
  static constexpr uint32_t kDeparture = 1 << 16;

  __device__ bool is_complete() const { return seen_ % kDeparture == pieces_; }

  uint32_t* counter_ = nullptr;
  uint32_t pieces_ = 0;
  uint32_t seen_ = 0;
  uint32_t before_leaving_ = 0;
};

}  // namespace rapt::gpu
