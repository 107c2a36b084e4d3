// What the warps of the general kernel share.
#pragma once

#include "cuda/common/key_lists.cuh"
#include "cuda/common/meeting.cuh"
#include "cuda/common/scheduler.cuh"
#include "cuda/common/split_kv.cuh"
#include "cuda/kernels/general/config.h"

namespace rapt::gpu::general {

template <DType kQueryType, int kLargestDim, Sparsity kSparsity>
struct Config {
  static constexpr DType kType = kQueryType;
  static constexpr bool kHasLists = kSparsity != Sparsity::kDense;
  static constexpr int kDim = kLargestDim;
  static constexpr int kRows = Layout{kDim}.rows();
  static constexpr int kKeys = Layout{kDim}.kv_block_keys();
  static constexpr int kRowBytes = Layout{kDim}.row_bytes();
  static constexpr int kThreads = Layout{kDim}.threads();
  static constexpr int kColumnWarps = Layout{kDim}.column_warps();
  static constexpr int kWarpChannels = kDim / kColumnWarps;
};

using FoundKey = ListedRows;  // null past the step's last key too

// The keys of one step, which all come from one source.
struct Step {
  int begin;
  int end;
  bool is_fresh;
};

template <class C>
struct Shared {
  SchedulerState scheduler;
  Tracer tracer;
  Counters counters;
  SharedCombine combine;
  FoundKey key_rows[2][C::kKeys];
  core::SoftmaxState states[C::kRows];
  float4 scores[Layout{C::kDim}.shared_scores() / 4];  // each column warp's share of the dot products
  union alignas(16) {
    struct {
      char q[C::kRows * C::kRowBytes];
      char k[C::kKeys * C::kRowBytes];
      char v[C::kKeys * C::kRowBytes];
    } tiles;
    float accumulators[C::kRows][C::kDim + 8];
    PlanningSpace planning;
  };
};

}  // namespace rapt::gpu::general
