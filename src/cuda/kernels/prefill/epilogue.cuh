// The end of a prefill job. Stores to global memory hold up every barrier behind them, so where Q has a second stage
// the rows go to the job's own, and a TMA copy takes them from there. Others leave straight from the accumulators.
#pragma once

#include "cuda/common/accumulators.cuh"
#include "cuda/common/epilogue.cuh"
#include "cuda/kernels/prefill/shared.cuh"

namespace rapt::gpu::prefill {

template <class C, bool kIsSimple>
class Epilogue {
 public:
  using Output = float[C::kVDim / 2];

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

  // What can be done while the last product is in flight.
  __device__ __forceinline__ void prepare(bool is_staged) {
    if (is_staged && core::rows_only_normalise(params_.problem)) {
#pragma unroll
      for (int r = 0; r < 2; ++r) apply(r, states_[r].normaliser());
    } else if (job_.outline.is_whole) {
      finish_rows();
    }
  }

  // A warp writes only the rows whose queries it has read.
  __device__ __forceinline__ void stage(const Output& o, char* tile) const {
    const uint32_t own = fragment_address(tile, place_.thread);
    with_output_type<C::kOutType>(params_.problem, [&](auto type) {
#pragma unroll
      for (int j = 0; j < C::kVDim / 16; ++j) {
        uint32_t pairs[4];
#pragma unroll
        for (int k = 0; k < 4; ++k)
          pairs[k] = ptx::pack<type>(o[8 * j + 2 * k] * factors_[k % 2], o[8 * j + 2 * k + 1] * factors_[k % 2]);
        ptx::stmatrix(fragment_after(own, j, C::kQPanelBytes), pairs);
      }
    });
    ptx::fence_proxy_async();
    __syncwarp();
  }

  __device__ __forceinline__ void run(Output& o, const Counters& counters, WarpTracer& tracer) {
    const bool is_whole = job_.outline.is_whole;
    if (__builtin_expect(!is_whole, false)) {
      if (!job_.has_one_source()) rescale(o, factors_), factors_[0] = factors_[1] = 1;
      if (C::kIsAlone && item_.follows_chunks) {
        if (has_row(0)) fold<true>(o, partial(0));
        place_ = Place::own();  // for which there was no register
      }
      if (item_.splits > 1 && !combine(o, counters, tracer)) return;
    }
    // A job without keys skips `prepare`, a second copy of which would lie in the way of the others.
    if (!is_whole || job_.steps() == 0) finish_rows();
    __syncwarp();
    with_output_type<C::kOutType>(params_.problem, [&](auto type) {
#pragma unroll
      for (int r = 0; r < 2; ++r) store_row<type>(o, r, factors_[r], to_[r], vectors_[r]);
    });
  }

 private:
  static constexpr int kVectors = C::kVDim / 8;
  static constexpr int kLoadsInFlight = C::kVDim <= 128 ? kVectors : 8;  // what the free registers hold
  static constexpr int kWarpVectors = (kVectors + 1) * kWarpSize;

  __device__ __forceinline__ bool has_row(int r) const { return place_.first_row + 8 * r < job_.outline.rows; }

  // Rows that Q's box never reaches are also the next job's queries, and large ones would slow its softmax.
  __device__ __forceinline__ void apply(int r, float factor) { factors_[r] *= has_row(r) ? factor : 0; }

  __device__ __forceinline__ float4* partial(int split) const {
    return reinterpret_cast<float4*>(params_.partials.slot(item_, split)) + place_.thread / kWarpSize * kWarpVectors +
           place_.thread % kWarpSize;
  }

  __device__ __forceinline__ void store_partial(const Output& o) const {
    float4* to = partial(item_.split);
#pragma unroll
    for (int v = 0; v < kVectors; ++v) __stcg(to + v * kWarpSize, {o[4 * v], o[4 * v + 1], o[4 * v + 2], o[4 * v + 3]});
    __stcg(to + kVectors * kWarpSize, {states_[0].reference, states_[0].sum, states_[1].reference, states_[1].sum});
  }

  // The same bits, whichever of the two sums is in registers.
  template <bool kIsEarlier>
  __device__ __forceinline__ void fold(Output& o, const float4* from) {
    const float4 both = from[kVectors * kWarpSize];
    const core::SoftmaxState stored[] = {{both.x, both.y}, {both.z, both.w}};
    float keep[2], weight[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const core::SoftmaxState later = kIsEarlier ? states_[r] : stored[r];
      if (kIsEarlier) states_[r] = stored[r];
      keep[r] = states_[r].raise_to(later.reference);
      weight[r] = states_[r].absorb(later);
    }
#pragma unroll
    for (int first = 0; first < kVectors; first += kLoadsInFlight) {
      float4 x[kLoadsInFlight];
#pragma unroll
      for (int v = 0; v < kLoadsInFlight; ++v) x[v] = from[(first + v) * kWarpSize];
#pragma unroll
      for (int i = 0; i < 4 * kLoadsInFlight; ++i) {
        const float values[] = {x[i / 4].x, x[i / 4].y, x[i / 4].z, x[i / 4].w};
        float& own = o[4 * first + i];
        own = fmaf(weight[i / 2 % 2], kIsEarlier ? own : values[i % 4],
                   keep[i / 2 % 2] * (kIsEarlier ? values[i % 4] : own));
      }
      if (first + kLoadsInFlight < kVectors) ptx::pin(o), ptx::keep_order();  // or ptxas would run out of registers
    }
  }

  // Returns whether the warpgroup was the last to arrive, and now has the unit's sums. Each counts for itself, as each
  // has its own rows.
  __device__ __forceinline__ bool combine(Output& o, const Counters& counters, WarpTracer& tracer) {
    const int group = place_.thread / kGroupThreads;
    if (has_row(0)) store_partial(o);
    if (!is_last_to_arrive(item_, counters, item_.first_worker * kCountersPerWorker + group, kPrefillGroup + group,
                           kGroupThreads, place_.thread % kGroupThreads == 0))
      return false;
    tracer.begin(params_, keeps_trace<kIsSimple>(), core::Event::kReduction);
    if (has_row(0)) {
      states_[0] = states_[1] = core::SoftmaxState::empty();
      ptx::clear(o);
#pragma unroll 1
      for (int split = 0; split < item_.splits; ++split) fold<false>(o, partial(split));
    }
    __syncwarp();
    discard_partials(reinterpret_cast<const uint4*>(partial(0)) - lane_index(), kWarpVectors,
                     C::kConsumerWarps * kWarpVectors, item_.splits, lane_index(), kWarpSize);
    return true;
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
