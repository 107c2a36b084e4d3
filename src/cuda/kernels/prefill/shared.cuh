// What the warps of the prefill kernel share.
#pragma once

#include "cuda/kernels/prefill/layout.h"
#include "cuda/parts/assignment.cuh"
#include "cuda/parts/job_queue.cuh"
#include "cuda/parts/row_rule.cuh"
#include "cuda/ptx/hopper.cuh"

namespace rapt::gpu::prefill {

template <DType kQueryType, int kHeadDim>
struct Config {
  static constexpr DType kType = kQueryType;
  static constexpr int kDim = kHeadDim;
  static constexpr int kVDim = Layout{kDim}.v_dim();
  static constexpr int kGroups = Layout{kDim}.groups();
  static constexpr int kRows = Layout{kDim}.rows();
  static constexpr int kStepKeys = Layout{kDim}.step_keys();
  static constexpr int kStages = Layout{kDim}.stages();
  static constexpr int kQStages = Layout{kDim}.q_stages();
  static constexpr int kQPanelBytes = kRows * kPanelRowBytes;
  static constexpr int kKeyPanelBytes = kStepKeys * kPanelRowBytes;
  static constexpr bool kHasSpareRegisters = kDim == 128;  // in a consumer, while both products are in flight
  static constexpr int kConsumerWarps = kGroups * kGroupThreads / kWarpSize;
};

// What a job has of one source of keys. The scheduler works it out, so that the consumers' rare paths stay short.
struct Segment {
  int key_of_step_0;  // as if the source's steps reached back to the job's first
  int end;
  core::KeyRange plain_steps;  // in which every row sees every key, with a linear score
  float k_scale;
  float v_unit;
  float linear_scale;  // to base 2, before the temperature; 0 if the score is not linear, or its scale not positive
};

// An item's keys in steps, none of which has keys of both sources.
struct Job {
  core::Item item;
  Segment segments[2];  // by source
  uint32_t q_count;     // of the jobs before it that had steps: its place in the ring of Q
  int cached_steps;
  int steps;
  bool has_rows_for_all;  // warpgroups

  template <class C>
  __device__ RingCounter<C::kQStages> q_stage() const {
    return {q_count};
  }

  __device__ const Segment& segment_of(int step) const { return segments[step < cached_steps ? kCached : kFresh]; }

  // All items of this kernel have the same number of heads. Rows past the item's last get tokens past its last.
  __device__ RowIndex row(const core::Tiling& tiling, int index) const {
    const int token = tiling.by_slice_heads.quotient(index);
    return {item.first_token + token, item.first_head + index - token * tiling.slice_heads};
  }
};

template <class C>
struct Shared {
  char q[C::kQStages][2 * C::kRows * C::kDim];
  char k[C::kStages][2 * C::kStepKeys * C::kDim];
  union {
    char v[C::kStages][2 * C::kStepKeys * C::kVDim];
    PlanningSpace planning;  // until the first job is out
  };
  Ring<C::kQStages> q_ring;
  Ring<C::kStages> rings[2];  // by side
  ptx::Barrier wants_job;
  JobQueue<Job, 4> jobs;
  Assignment assignment;
  core::Item next_item;  // the scheduler has too few registers to hold it
  uint32_t entries_before[kMaxSelfPlannedRequests + 1];
};

// A consumer thread, and the first of its two rows of the tile. Read anew each time: the registers are needed
// elsewhere.
struct Place {
  int thread;
  int first_row;

  static __device__ Place own() {
    const int thread = ptx::thread_index() - kGroupThreads;
    return {thread, thread / kWarpSize * 16 + thread % kWarpSize / 4};
  }
};

// The arrival counters of a worker: one per consumer warpgroup, and in worker 0's last the head of the queue.
inline constexpr int kCountersPerWorker = 4;

}  // namespace rapt::gpu::prefill
