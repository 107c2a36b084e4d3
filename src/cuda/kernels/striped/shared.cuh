// What the warps of the striped kernel share.
#pragma once

#include "cuda/common/mask.cuh"
#include "cuda/common/pipeline.cuh"
#include "cuda/common/scheduler.cuh"
#include "cuda/kernels/latent/split_kv.cuh"
#include "cuda/kernels/striped/config.h"

namespace rapt::gpu::striped {

inline constexpr int kStages = 2;

template <DType kQueryType, DType kCacheType, bool kHasOwnValuesToo, Sparsity kSparsity>
struct Config {
  static constexpr bool kHasLists = kSparsity != Sparsity::kDense;
  static constexpr bool kIsPacked = kSparsity == Sparsity::kPacked;
  static constexpr DType kCache = kIsPacked ? kQueryType : kCacheType;  // as the products find it
  static constexpr bool kIsFp8 = core::is_fp8(kCache);
  static constexpr DType kType = kIsFp8 ? DType::kFloat16 : kCache;  // of the products
  static constexpr DType kOutType = kQueryType;
  static constexpr bool kHasOwnValues = kHasOwnValuesToo;
  static constexpr bool kHasCodes = kIsFp8 || kIsPacked;  // whose products take Q straight from global memory
  static constexpr int kKvBlockKeys = kv_block_keys(kSparsity);
  static constexpr int kBatchSteps = kMathThreads / kKvBlockKeys;
  static constexpr int kScorePitch = kKvBlockKeys + 8;  // the padding avoids bank conflicts
  using Lanes = latent::RowLanes<4, kHasCodes ? 2 : 1>;
};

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

  template <class C>
  __device__ void lay_out(const core::WorkItem& next) {
    copy_words(item, next);
    step_count = max(core::ceil_div<uint32_t>(next.keys.size(), C::kKvBlockKeys), 1U);
  }
  __device__ int steps() const { return step_count; }
  __device__ void mark_as_end() { step_count = -1; }
};

// A row in a stripe is its main channels and then its tail, which also keeps ldmatrix free of bank conflicts.
// FP8 codes fill half of the first, and the first four warps have 16 of the tail's each.
inline constexpr int kTailOffset = 2 * kStripeChannels;
inline constexpr int kRowBytes = kTailOffset + 2 * kTailStripeChannels;

// Records stay whole, and those of every format lie alike. Their odd number of chunks avoids bank conflicts.
struct StagedRecord {
  char codes[latent::kMainChannels];
  uint32_t scales[4];
  uint16_t wide[core::kRecordWideChannels];
};

// Rows past an item's last are a row of zeros.
template <int kCount>
struct alignas(16) RowAddresses {
  const char* main[kCount];
  const char* tail[kCount];
};

template <class Lanes>
using Slots = latent::SplitUnit<kSlotShape.rows, kSlotShape.stretch_vectors, Lanes>;

template <class C>
struct Shared {
  std::conditional_t<C::kIsPacked, StagedRecord[C::kKvBlockKeys], char[kMathWarps][C::kKvBlockKeys][kRowBytes]>
      stages[kStages];
  union {
    PlanningSpace planning;                           // until the first job is out
    float scores[kMathWarps][kRows][C::kScorePitch];  // each warp's share of the dot products, and before them its Q
  };
  RowAddresses<kRows> query_rows;
  RowAddresses<kMathThreads> key_rows;
  union {
    const char* value_rows[kMathThreads];
    uint32_t listed[2 * kMathWarps];  // a bit for each place that has a key, for this batch and the next
  };
  uint32_t probabilities[kRows][C::kScorePitch / 2];
  float step_factors[kRows];
  core::SoftmaxState states[kRows];
  RowRule rules[kRows];  // unless the form is simple
  SchedulerState scheduler;
  JobPipeline<Job, 1> jobs;
  Counters counters;
  SharedCombine combine;
  Tracer tracer;

  static_assert(kRows * kRowBytes <= sizeof scores[0]);
};

}  // namespace rapt::gpu::striped
