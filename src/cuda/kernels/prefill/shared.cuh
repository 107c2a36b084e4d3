// What the warps of the prefill kernel share.
#pragma once

#include "cuda/kernels/prefill/layout.h"
#include "cuda/parts/block_start.cuh"
#include "cuda/parts/job_queue.cuh"
#include "cuda/parts/tile/job.cuh"
#include "cuda/parts/tracer.cuh"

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

struct Job : tile::Job {
  uint32_t q_count;       // of the jobs before it that had steps: its place in the ring of Q
  bool has_rows_for_all;  // warpgroups
  bool is_only_reader;

  template <class C>
  __device__ RingCounter<C::kQStages> q_stage() const {
    return {q_count};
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
  core::Walk walk;
  Tracer tracer;
  StartSpace start;
  alignas(8) uint32_t entries_before[kMaxSelfPlannedRequests + 2];
};

// The arrival counters of a worker: one per consumer warpgroup, and in worker 0's last the head of the queue.
inline constexpr int kCountersPerWorker = 4;

}  // namespace rapt::gpu::prefill
