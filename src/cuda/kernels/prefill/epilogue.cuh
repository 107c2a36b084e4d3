// The end of a prefill job. Stores to global memory hold up every barrier behind them, so where Q has a second stage
// the rows go to the job's own, and a TMA copy takes them from there. Others leave straight from the accumulators.
#pragma once

#include "cuda/common/accumulators.cuh"
#include "cuda/common/epilogue.cuh"
#include "cuda/kernels/prefill/shared.cuh"

namespace rapt::gpu::prefill {

template <class C>
class Epilogue {
 public:
  using Output = float[C::kVDim / 2];
  // A job without keys then skips `prepare`, a second copy of which would lie in the way of the others.
  static constexpr bool kFinishesEmptyLate = C::kHasSpareRegisters;

  __device__ Epilogue(const AttentionParams& params, const Job& job) : params_(params), job_(job), item_(job.item) {}

  // `unit` leads from the accumulators to values under `states`.
  __device__ __forceinline__ void take(const core::SoftmaxState (&states)[2], float unit) {
    place_ = Place::own();
    states_[0] = states[0], states_[1] = states[1];
    factors_[0] = factors_[1] = unit;
    // ptxas keeps a register that some path leaves unset alive from the kernel's first instruction on.
    to_[0] = to_[1] = nullptr;
    vectors_[0] = vectors_[1] = 0;
  }

  // What can be done while the last product is in flight, if there is one.
  __device__ __forceinline__ void prepare(bool is_staged) {
    if (is_staged && core::rows_only_normalise(params_.problem)) {
#pragma unroll
      for (int r = 0; r < 2; ++r) apply(r, states_[r].normaliser());
    } else if (item_.splits == 1) {
      finish_rows();
    }
  }

  // A warp writes only the rows whose queries it has read.
  __device__ __forceinline__ void stage(const Output& o, char* tile) const {
    const uint32_t own = fragment_address(tile, place_.thread);
#pragma unroll
    for (int j = 0; j < C::kVDim / 16; ++j) {
      uint32_t pairs[4];
#pragma unroll
      for (int k = 0; k < 4; ++k)
        pairs[k] = ptx::pack<C::kType>(o[8 * j + 2 * k] * factors_[k % 2], o[8 * j + 2 * k + 1] * factors_[k % 2]);
      ptx::stmatrix((own ^ j % 4 * 32) + j / 4 * C::kQPanelBytes, pairs);
    }
    ptx::fence_proxy_async();
    __syncwarp();
  }

  __device__ __forceinline__ void run(Output& o, const Counters& counters, Tracer& tracer) {
    const bool is_split = item_.splits > 1;
    if (__builtin_expect(is_split, false)) {
      // Each warpgroup counts for itself, as each has its own rows.
      const int group = place_.thread / kGroupThreads;
      if (has_row(0)) store_partial(o, states_, factors_[0]);
      if (!is_last_to_arrive(item_, counters, item_.first_worker * kCountersPerWorker + group, kPrefillGroup + group,
                             kGroupThreads, place_.thread % kGroupThreads == 0))
        return;
      tracer.begin(params_, place_.thread == 0, core::Event::kReduction);
      if (has_row(0)) combine_partials(o, states_);
      factors_[0] = factors_[1] = 1;
      discard_partials();
    }
    if (is_split || (kFinishesEmptyLate && job_.steps() == 0)) finish_rows();
    __syncwarp();
#pragma unroll
    for (int r = 0; r < 2; ++r) store_row<C::kType>(o, r, factors_[r], to_[r], vectors_[r]);
  }

 private:
  static constexpr int kVectors = C::kVDim / 8;
  static constexpr int kLoadsInFlight = C::kVDim > 128 ? 8 : 16;  // what the free registers hold; a fence keeps it so
  static constexpr int kStride = C::kGroups * kGroupThreads;

  __device__ __forceinline__ bool has_row(int r) const { return place_.first_row + 8 * r < job_.outline.rows; }

  // Rows that Q's box never reaches are also the next job's queries, and large ones would slow its softmax.
  __device__ __forceinline__ void apply(int r, float factor) { factors_[r] *= has_row(r) ? factor : 0; }

  __device__ __forceinline__ float4* partial(int split) const {
    return reinterpret_cast<float4*>(params_.partials.slot(item_, split)) + place_.thread;
  }

  __device__ __forceinline__ void store_partial(const Output& o, const core::SoftmaxState (&states)[2],
                                                float unit) const {
    float4* to = partial(item_.split);
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      __stcg(to + v * kStride, {o[4 * v] * unit, o[4 * v + 1] * unit, o[4 * v + 2] * unit, o[4 * v + 3] * unit});
    }
    __stcg(to + kVectors * kStride, {states[0].reference, states[0].sum, states[1].reference, states[1].sum});
  }

  __device__ __forceinline__ void combine_partials(Output& o, core::SoftmaxState (&states)[2]) const {
    states[0] = states[1] = core::SoftmaxState::empty();
    ptx::clear(o);
#pragma unroll 1
    for (int split = 0; split < item_.splits; ++split) {
      const float4* from = partial(split);
      const float4 other = from[kVectors * kStride];
      const float keep[] = {states[0].raise_to(other.x), states[1].raise_to(other.z)};
      const float weight[] = {states[0].absorb({other.x, other.y}), states[1].absorb({other.z, other.w})};
#pragma unroll
      for (int v = 0; v < kVectors; ++v) {
        if (v > 0 && v % kLoadsInFlight == 0) __threadfence_block();
        const float4 x = from[v * kStride];
        const float values[] = {x.x, x.y, x.z, x.w};
#pragma unroll
        for (int i = 0; i < 4; ++i) o[4 * v + i] = fmaf(weight[i / 2], values[i], keep[i / 2] * o[4 * v + i]);
      }
    }
  }

  // The warp's, which L2 would write to DRAM under the next product. Those of chunks are soon overwritten anyway.
  __device__ __forceinline__ void discard_partials() const {
    constexpr uint32_t kLineVectors = ptx::kLineBytes / sizeof(float4), kWarpLines = kWarpSize / kLineVectors;
    constexpr uint32_t kLines = (kVectors + 1) * kWarpLines;
    if (params_.tiling.most_chunks > 0 || reinterpret_cast<uintptr_t>(params_.partials.slots) % ptx::kLineBytes != 0)
      return;
    __syncwarp();
#pragma unroll 1
    for (uint32_t nth = lane_index(); nth < item_.splits * kLines; nth += kWarpSize) {
      const float4* of_warp = partial(nth / kLines) - lane_index();
      ptx::discard_l2(of_warp + nth % kLines / kWarpLines * kStride + nth % kWarpLines * kLineVectors);
    }
  }

  __device__ __forceinline__ void finish_rows() {
    const core::Problem& problem = params_.problem;
    const int c = place_.thread % 4;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const RowIndex index = job_.row(params_.tiling, place_.first_row + 8 * r);
      apply(r, finish_row(problem, item_, index, states_[r], c == 0 && has_row(r)));
      to_[r] = reinterpret_cast<uint4*>(index.in(problem.out.rows, item_)) + c;
      vectors_[r] = has_row(r) ? problem.dims.v_dim / 8 - c : 0;
    }
  }

  const AttentionParams& params_;
  const Job& job_;
  const core::WorkItem& item_;
  Place place_;
  core::SoftmaxState states_[2];
  float factors_[2];
  uint4* to_[2];
  int vectors_[2];
};

}  // namespace rapt::gpu::prefill
