// What the warps of the prefill kernel share.
#pragma once

#include "cuda/common/job.cuh"
#include "cuda/common/pipeline.cuh"
#include "cuda/common/scheduler.cuh"
#include "cuda/common/split_kv.cuh"
#include "cuda/common/trace.cuh"
#include "cuda/kernels/prefill/config.h"

namespace rapt::gpu::prefill {

template <DType kQueryType, int kHeadDim, int kValueDim, DType kCache, bool kIsAloneToo = true>
struct Config : Types<kQueryType, kCache> {
  using Types<kQueryType, kCache>::kHasFp8Cache, Types<kQueryType, kCache>::kHasFp8Queries;
  static constexpr int kDim = kHeadDim;
  static constexpr int kVDim = kValueDim;
  static constexpr bool kIsAlone = kIsAloneToo;  // in its kernel. The mixed one has a stored plan, and no invariance
  static constexpr bool kRescalesAtCheckpoints = true;  // by 1 if need be, which brings the consumer there
  static constexpr bool kTakesBias = true;
  static constexpr Layout kLayout{kQueryType, kDim, kVDim, kCache};
  static constexpr int kGroups = kLayout.groups();
  static constexpr int kRows = kLayout.rows();
  static constexpr int kKvBlockKeys = kLayout.kv_block_keys();
  static constexpr int kStages = kLayout.stages();
  static constexpr int kQStages = kLayout.q_stages();
  static constexpr int kQRowBytes = kHasFp8Queries ? kDim : 2 * kDim;
  static constexpr int kQPanels = kLayout.row_bytes() / kPanelRowBytes;
  static constexpr int kQPanelBytes = kRows * kPanelRowBytes;
  static constexpr int kKeyPanelBytes = kKvBlockKeys * kPanelRowBytes;
  static constexpr bool kHasSpareRegisters = kVDim <= 128;  // in a consumer, while both products are in flight
  static constexpr bool kStagesOutput = kQStages > 1;       // in the place of the job's Q
  static constexpr int kConsumerWarps = kGroups * kGroupThreads / kWarpSize;
  static constexpr bool kHasDequantisers = kLayout.has_dequantisers();
  static constexpr int kDequantisingWarps = kHasDequantisers ? kGroupWarps : 1;
  static constexpr int kDequantiserRegisters = kHasDequantisers ? (kDim == 256 ? 24 : 32) : 0;
  static constexpr int kProducerRegisters = kGroups == 2 && kVDim <= 128 ? (kHasDequantisers ? 64 : 72) : 56;
  static constexpr int kConsumerRegisters =
      kGroups == 3 ? 152 : ((kHasDequantisers ? 512 : 504) - kProducerRegisters - kDequantiserRegisters) / 2;

  static RAPT_HOST_DEVICE constexpr bool dequantises(Side side) {
    return kHasFp8Cache && (side == kValues || !kHasFp8Queries);
  }
};

using Jobs = JobPipeline<Job, 4>;

// What the scheduler has pushed so far. Any of its lanes may push the next job, and it has no registers to spare.
struct alignas(16) Progress {
  Jobs::Position slot;
  uint32_t q_count;
  uint32_t steps;
  int entries_left;  // of the queue, after the last claim
};

template <class C>
struct Shared {
  char q[C::kQStages][C::kLayout.q_bytes()];
  char k[C::kStages][C::kKvBlockKeys * C::kLayout.row_bytes()];
  union {
    char v[C::kStages][C::kKvBlockKeys * C::kLayout.v_row_bytes()];
    PlanningSpace planning;  // until the first job is out
  };
  Pipeline<C::kQStages> q_pipeline;
  Pipeline<C::kStages> pipelines[2];        // by side
  ptx::MBarrier has_landed[2][C::kStages];  // likewise, for tiles that must be dequantised before they are full
  ptx::MBarrier has_first_keys_on_way;
  volatile uint32_t loaded_steps;  // by the K loader, of all jobs. It only times the scheduler's claims
  // From here to the first of the jobs, all is part of the plan cache.
  alignas(16) uint32_t entries_before[kMaxSelfPlannedRequests + 4];
  Jobs jobs;
  SchedulerState scheduler;
  PlannedSecond second;
  Progress progress;
  Counters counters;
  WarpTracer tracer;
};

template <bool kIsSimple>
__device__ __forceinline__ bool keeps_trace() {
  return !kIsSimple && uniform(Place::own().thread) == 0;
}

// The arrival counters of a worker: one per consumer warpgroup, and in worker 0's last the head of the queue.
inline constexpr int kCountersPerWorker = CounterSet::kPerSm;

}  // namespace rapt::gpu::prefill
