// What the warps of the latent kernel share.
#pragma once

#include "cuda/kernels/latent/config.h"
#include "cuda/common/scheduler.cuh"
#include "cuda/common/job_pipeline.cuh"
#include "cuda/common/job.cuh"
#include "cuda/common/trace.cuh"

namespace rapt::gpu::latent {

static_assert(kKvBlockKeys == kGroupWarps * kPageRun);

enum Half : core::uint8_t { kLeft, kRight };

// The leading steps of a job, whose keys come by TMA copies.
__device__ __forceinline__ int count_mapped_steps(const TensorMaps& maps, const Job& job) {
  return maps.has_keys && job.item.keys.begin % kPageRun == 0 ? min(job.cached_steps, job.first_masked_step) : 0;
}

__device__ __forceinline__ PipelineState query_stage(const Job& job) { return PipelineCounter<1>{job.outline.q_count}; }

// One slice of a merge. Each thread copies the same vector of several splits, for each of its vectors.
struct MergeSpace {
  static constexpr int kCopies = 24;
  uint4 vectors[kCopies][kMathThreads];
  float weights[4 * kMaxSplits];  // [row of the slice][split]
  uint32_t* destinations[kRows];
};

struct Tiles {
  // A job's left half of Q, on its way to registers. Then each step's halves of K, and of V if that is apart.
  char halves[kHalfSlots][kHalfPanels * kPanelBytes];
  // A step's tail of K, and once that has been scored, its probabilities. A slot is free when the loaders have got a
  // place for the left half three steps on, so it needs no barriers of its own.
  char tails[kTailSlots][kPanelBytes];
  char q_rest[kHalfPanels + 1][kPanelBytes];  // its right half and its tail
};
static_assert(2 * kTailSlots > kHalfSlots && sizeof(Tiles) == kTileBytes);

struct Shared {
  union {
    PlanningSpace planning;  // until the first job is out
    Tiles tiles;
    MergeSpace merge;  // after the last one
  };
  Pipeline<kHalfSlots> halves;
  Pipeline<1> queries;                                // the rest of Q
  ptx::MBarrier has_probabilities[2][kTailSlots];  // by half
  float2 step_factors[kTailSlots][kRows / 2];     // for a thread's two rows, before a step is added
  Pipeline<1> endings;
  uint4* destinations[kRows];  // null for rows that the job lacks
  float final_factors[kRows];
  JobPipeline<Job, 2> jobs;
  Tracer tracer;
  SchedulerState scheduler;
  core::WorkItem split_items[2];  // only a part's first and last can be
  int split_count;
  long long start_clock;
};
static_assert(sizeof(Shared) <= kSharedBytes);

template <int kStages>
__device__ __forceinline__ PipelineState take(PipelineState& next) {
  const PipelineState at = next;
  next.advance(1, kStages);
  return at;
}

}  // namespace rapt::gpu::latent
