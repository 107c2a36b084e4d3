// What the warps of the striped kernel share.
#pragma once

#include "cuda/kernels/striped/config.h"
#include "cuda/common/scheduler.cuh"
#include "cuda/common/job_pipeline.cuh"
#include "cuda/common/mask.cuh"
#include "cuda/common/splits.cuh"
#include "cuda/common/strip.cuh"
#include "cuda/common/trace.cuh"

namespace rapt::gpu::striped {

// The scheduler is the block's first warp.
__device__ __forceinline__ uint32_t math_thread() {
  const uint32_t thread = ptx::thread_index() - kWarpSize;
  __builtin_assume(thread < kMathThreads);
  return thread;
}

__device__ __forceinline__ void sync_math() { ptx::bar_sync(kStripedMath, kMathThreads); }

struct Job {
  core::WorkItem item;
  int step_count;  // at least one, which spares an item without keys a case of its own

  __device__ void lay_out(const core::WorkItem& next) {
    item = next;
    step_count = max(core::ceil_div<uint32_t>(next.keys.size(), kKvBlockKeys), 1U);
  }
  __device__ int steps() const { return step_count; }
  __device__ void mark_as_end() { step_count = -1; }
};

// A row in a stripe is its main channels and then its tail, which also keeps ldmatrix free of bank conflicts.
inline constexpr int kTailOffset = 2 * kStripeChannels;
inline constexpr int kRowBytes = kTailOffset + 2 * kTailStripeChannels;
inline constexpr int kScorePitch = kKvBlockKeys + 8;  // the padding avoids bank conflicts

// Rows past an item's last are a row of zeros.
template <int kCount>
struct alignas(16) RowAddresses {
  const char* main[kCount];
  const char* tail[kCount];
};

inline constexpr int kBatchSteps = kMathThreads / kKvBlockKeys;
inline constexpr int kParkedBlocks = 2;  // of 16 channels of Q, for which the math warps have no registers

struct Shared {
  char stages[kStages][kMathWarps][kKvBlockKeys][kRowBytes];
  union {
    PlanningSpace planning;                        // until the first job is out
    float scores[kMathWarps][kRows][kScorePitch];  // each warp's share of the dot products, and before them its Q
    Strip strips[kMathThreads];                    // after the last job
  };
  uint4 parked_queries[kParkedBlocks][kMathThreads];
  RowAddresses<kRows> query_rows;
  RowAddresses<kMathThreads> key_rows;
  const char* value_rows[kMathThreads];
  uint32_t probabilities[kRows][kScorePitch / 2];
  float step_factors[kRows];
  core::SoftmaxState states[kRows];
  bool is_simple;          // one positive scale serves all scores, and there is no custom mask
  RowRule rules[kRows];    // otherwise
  core::Fault page_fault;  // not reported at once, as it may come from a wrong guess
  SchedulerState scheduler;
  JobPipeline<Job, 1> jobs;
  Splits splits;
  Tracer tracer;
};
static_assert(kRows * kRowBytes <= sizeof(Shared::scores[0]) && sizeof(Shared) <= kSharedBytes);

}  // namespace rapt::gpu::striped
