// What the warps of the decode program share.
#pragma once

#include "core/softmax.h"
#include "cuda/kernels/decode/layout.h"
#include "cuda/parts/job_queue.cuh"
#include "cuda/parts/splits.cuh"
#include "cuda/parts/tracer.cuh"

namespace rapt::gpu::decode {

template <DType kCacheType, int kHeadDim>
struct Config {
  static constexpr DType kCache = kCacheType;
  static constexpr int kDim = kHeadDim;
  static constexpr bool kIsFp8 = core::is_fp8(kCache);
  // FP8 widens to float16 in one instruction per pair and to bfloat16 in four, so there Q is converted instead.
  static constexpr DType kMath = kIsFp8 ? DType::kFloat16 : kCache;
  static constexpr int kRowBytes = kDim * core::size_of(kCache);
  static constexpr int kStepKeys = Layout{kDim, kRowBytes}.step_keys();

  static __device__ constexpr Layout layout() { return {kDim, kRowBytes}; }
};

struct Job {
  core::Item item;
  RingPosition first_stage;
  int step_count;

  __device__ int steps() const { return step_count; }
  __device__ void mark_as_end() { step_count = -1; }
};

// Chunks are too many to leave to the end.
__device__ __forceinline__ bool is_merged_at_end(const AttentionParams& params, const core::Item& item) {
  return item.pieces > 1 && params.tiling.most_chunks == 0;
}

struct Control {
  Ring<kMaxStages> stages;
  Ring<1> queries;
  JobQueue<Job, 2> jobs;
  Splits splits;
  core::Lookup lookup;
  Tracer tracer;
  bool has_few_workers;
};
static_assert(sizeof(Control) <= kControlBytes);

template <class C>
struct Shared {
  char* base;  // a multiple of 128
  int math_warps;

  __device__ Control& control() const { return *reinterpret_cast<Control*>(base); }
  __device__ char* ring() const { return base + C::layout().ring_offset(math_warps); }

  __device__ char* query(int row) const {
    return base + C::layout().queries_offset(math_warps) + row * C::layout().query_row_bytes();
  }

  __device__ core::SoftmaxState& state(int warp, int row) const {
    return reinterpret_cast<core::SoftmaxState*>(base + kControlBytes)[warp * kWarpRows + row];
  }

  // Swizzled in runs of 8 channels, so that the four lanes which hold one channel write to different banks.
  // `channel` is below 32, and `block` counts 32 channels.
  __device__ float* accumulator(int warp, int row, int channel, int block = 0) const {
    auto* all = reinterpret_cast<float*>(base + C::layout().accumulators_offset(math_warps));
    return all + ((warp * kWarpRows + row) * C::kDim + (channel ^ (row / 2 * 8))) + 32 * block;
  }
};

}  // namespace rapt::gpu::decode
