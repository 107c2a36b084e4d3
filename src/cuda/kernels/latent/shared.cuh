// What the warps of the latent kernel share.
#pragma once

#include "cuda/common/dequantise.cuh"
#include "cuda/common/job.cuh"
#include "cuda/common/pipeline.cuh"
#include "cuda/common/scheduler.cuh"
#include "cuda/kernels/latent/config.h"
#include "cuda/kernels/latent/split_kv.cuh"

namespace rapt::gpu::latent {

static_assert(kKvBlockKeys == kGroupWarps * kPageRun);

template <DType kQueryType, DType kCache, bool kHasOwnValuesToo>
struct Config : Types<kQueryType, kCache> {
  static constexpr bool kHasOwnValues = kHasOwnValuesToo;  // then a step takes four halves
  static constexpr int kKvBlockKeys = latent::kKvBlockKeys;
};

enum Half : core::uint8_t { kLeft, kRight };

// The leading steps of a job, whose keys come by TMA copies.
__device__ __forceinline__ int count_mapped_steps(const TensorMaps& maps, const Job& job) {
  return maps.has_keys && job.item.keys.begin % kPageRun == 0 ? min(job.cached_steps, job.first_masked_step) : 0;
}

__device__ __forceinline__ PipelineState query_stage(const Job& job) { return PipelineCounter<1>{job.outline.q_count}; }

using Slots = SplitUnit<kSlotShape.rows, kSlotShape.stretch_vectors>;

// What the scorer tells the output warpgroups of a row, at the end of a job.
union RowEnd {
  uint4* out;                // null for rows that the job lacks
  core::SoftmaxState state;  // of a split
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
    Slots::Space combine_space;  // after the last one
  };
  Pipeline<kHalfSlots> halves;
  Pipeline<1> queries;                             // the rest of Q
  ptx::MBarrier has_probabilities[2][kTailSlots];  // by half
  float2 step_factors[kTailSlots][kRows / 2];      // for a thread's two rows, before a step is added
  Pipeline<1> endings;
  RowEnd row_ends[kRows];
  float final_factors[kRows];
  JobPipeline<Job, 2> jobs;
  Tracer tracer;
  SchedulerState scheduler;
  Counters counters;
  SharedCombine combine;
};
static_assert(sizeof(Shared) <= kSharedBytes);

// A warp's 16 rows of a half, whose codes have landed in its first and third panels, and of the tail if there is one.
template <DType kCodes>
__device__ __forceinline__ void dequantise_half(const char* half, const char* tail, uint32_t first_row) {
  const uint32_t lane = ptx::thread_index() % kWarpSize, row = first_row + lane % kPageRun;
  if (tail != nullptr && lane < kPageRun)
    dequantise_row<kCodes, kTailChannels, kPanelBytes, 2>(ptx::shared_address(tail), row);
  __syncwarp();
  dequantise_row<kCodes, kHalfChannels / 2, kPanelBytes, 2>(
      ptx::shared_address(half) + lane / kPageRun * 2 * kPanelBytes, row);
}

template <int kStages>
__device__ __forceinline__ PipelineState take(PipelineState& next) {
  const PipelineState at = next;
  next.advance(1, kStages);
  return at;
}

}  // namespace rapt::gpu::latent
