// What the warps of the latent kernel share.
#pragma once

#include "cuda/common/dequantise.cuh"
#include "cuda/common/job.cuh"
#include "cuda/common/pipeline.cuh"
#include "cuda/common/scheduler.cuh"
#include "cuda/kernels/latent/codes.cuh"
#include "cuda/kernels/latent/config.h"
#include "cuda/kernels/latent/split_kv.cuh"

namespace rapt::gpu::latent {

static_assert(kKvBlockKeys == kGroupWarps * kPageRun);

template <DType kQueryType, DType kCache, bool kHasOwnValuesToo, Sparsity kSparsity>
struct Config : Types<kQueryType, kCache, kSparsity> {
  using Base = Types<kQueryType, kCache, kSparsity>;
  using Lanes = RowLanes<Base::kHasFp8Cache ? 8 : 4>;
  static constexpr bool kHasOwnValues = kHasOwnValuesToo;  // then a step takes four halves
  static constexpr int kKvBlockKeys = latent::kKvBlockKeys;
  static constexpr bool kRescalesAtCheckpoints = false;  // the output warpgroups find those themselves
  static constexpr bool kTakesBias = false;
  static constexpr bool kSwapsScores = Base::kHasFp8Cache && !Base::kHasFp8Queries;
  static constexpr int kPanels = kHalfPanels / Base::kPerChannel;  // of a half of K
  // The main panels of Q that stay in shared memory. Unless the scores are swapped, its left half goes to registers.
  static constexpr int kQPanels = kSwapsScores ? 2 * kHalfPanels : kPanels;
  // As many as fit.
  static constexpr int kHalfSlots = kSwapsScores ? 6 : (Base::kHasFp8Cache ? 9 : 5);
  static constexpr int kTailSlots = kHalfSlots / 2 + 1;
  static constexpr SlotShape kSlotShape = slot_shape(Base::kHasFp8Cache);
};

enum Half : core::uint8_t { kLeft, kRight };

// The leading steps of a job, whose keys come by TMA copies.
__device__ __forceinline__ int count_mapped_steps(const TensorMaps& maps, const Job& job) {
  return maps.has_keys && job.item.keys.begin % kPageRun == 0 ? min(job.cached_steps, job.first_masked_step) : 0;
}

__device__ __forceinline__ PipelineState query_stage(const Job& job) { return PipelineCounter<1>{job.outline.q_count}; }

template <class C>
using Slots = SplitUnit<kRows, C::kSlotShape.stretch_vectors, typename C::Lanes>;

// What the scorer tells the output warpgroups at the end of a job.
struct Ending {
  union Row {
    uint4* out;                // null for rows that the job lacks
    core::SoftmaxState state;  // of a split
  };

  Row rows[kRows];
  float factors[kRows];
};

template <class C>
struct Tiles {
  // A job's left half of Q, on its way to registers. Then each step's halves of K, and of V if that is apart.
  char halves[C::kHalfSlots][C::kPanels * kPanelBytes];
  // A step's tail of K, and once that has been scored, its probabilities. There are more than half as many of these, so
  // one is free when the loaders have got a place for its next step's left half, and needs no barriers of its own.
  char tails[C::kTailSlots][kPanelBytes];
  char q_rest[C::kQPanels + 1][kPanelBytes];  // the last is its tail
};

struct SwappedScores {
  ScoreExchange exchange;
  float query_units[kRows];
};
struct LandingRecords {
  ptx::MBarrier have_landed[2][2];  // by half, and for even and odd steps
};
struct Nothing {};

template <class C>
struct Shared {
  union {
    PlanningSpace planning;  // until the first job is out
    Tiles<C> tiles;
  };
  std::conditional_t<C::kSwapsScores, SwappedScores, std::conditional_t<C::kIsPacked, LandingRecords, Nothing>> policy;
  Pipeline<C::kHalfSlots> halves;
  Pipeline<1> queries;                                     // the rest of Q
  ptx::MBarrier has_probabilities[2][C::kTailSlots];       // by half
  float2 step_factors[C::kTailSlots][kRows / 2];           // for a thread's two rows, before a step is added
  alignas(8) uint16_t listed[C::kTailSlots][kGroupWarps];  // with lists: the places of a step that have a key
  Pipeline<1> endings;
  Ending ending;
  Counters counters;
  JobPipeline<Job, 2> jobs;
  Tracer tracer;
  SchedulerState scheduler;
  SharedCombine combine;
};

template <int kStages>
__device__ __forceinline__ PipelineState take(PipelineState& next) {
  const PipelineState at = next;
  next.advance(1, kStages);
  return at;
}

}  // namespace rapt::gpu::latent
