// The end of an item: its rows are stored, or left as a partial result for the last piece of the unit to merge.
#pragma once

#include "cuda/parts/row_rule.cuh"
#include "cuda/parts/team.cuh"
#include "cuda/ptx/matrix.cuh"

namespace rapt::gpu {

// Eight channels of a row's accumulator.
struct Strip {
  static constexpr int kChannels = 8;

  core::SoftmaxState state;
  float4 low;
  float4 high;

  static __device__ Strip empty() { return {core::SoftmaxState::empty(), {}, {}}; }

  __device__ void scale(float factor) {
    low = {low.x * factor, low.y * factor, low.z * factor, low.w * factor};
    high = {high.x * factor, high.y * factor, high.z * factor, high.w * factor};
  }

  __device__ void absorb(const Strip& other) {
    const float weight = state.absorb(other.state);
    const auto add = [&](float4& sum, float4 x) {
      sum = {fmaf(weight, x.x, sum.x), fmaf(weight, x.y, sum.y), fmaf(weight, x.z, sum.z), fmaf(weight, x.w, sum.w)};
    };
    add(low, other.low);
    add(high, other.high);
  }
};

// Merges load(0) to load(count - 1) in order, with kBatch loads in flight.
template <int kBatch, class Load>
__device__ __forceinline__ Strip merge_strips(int count, Load load) {
  Strip merged = Strip::empty();
#pragma unroll 1
  for (int first = 0; first < count; first += kBatch) {
    Strip batch[kBatch];
#pragma unroll
    for (int k = 0; k < kBatch; ++k) {
      batch[k] = Strip::empty();
      if (first + k < count) batch[k] = load(first + k);
    }
    float reference = -core::kInfinity;
#pragma unroll
    for (const Strip& strip : batch) reference = fmaxf(reference, strip.state.reference);
    merged.scale(merged.state.raise_to(reference));
#pragma unroll
    for (const Strip& strip : batch) merged.absorb(strip);
  }
  return merged;
}

template <DType kType>
__device__ __forceinline__ uint4 packed(const Strip& strip) {
  return {ptx::pack<kType>(strip.low.x, strip.low.y), ptx::pack<kType>(strip.low.z, strip.low.w),
          ptx::pack<kType>(strip.high.x, strip.high.y), ptx::pack<kType>(strip.high.z, strip.high.w)};
}

__device__ __forceinline__ void store_result(const AttentionParams& params, const core::Item& item, int row,
                                             int channel, Strip strip) {
  const core::Problem& problem = params.problem;
  const core::OutputView& out = problem.out;
  const RowIndex index = RowIndex::of(item, row);
  const core::RowResult result = core::finish_row(problem, item.request, index.token, index.head, strip.state);
  strip.scale(result.factor);
  char* to = index.in(out.rows, item);
  if (params.output_is_aligned) {
    *reinterpret_cast<uint4*>(to + 2 * channel) =
        out.dtype == DType::kFloat16 ? packed<DType::kFloat16>(strip) : packed<DType::kBFloat16>(strip);
  } else {
#pragma unroll 1
    for (int k = channel; k < min(channel + Strip::kChannels, problem.dims.v_dim); ++k) {
      core::store_wide_number(to, out.dtype, k, strip.low.x);
      strip.low = {strip.low.y, strip.low.z, strip.low.w, strip.high.x};
      strip.high = {strip.high.y, strip.high.z, strip.high.w, 0};
    }
  }
  if (channel == 0 && out.lse != nullptr) out.lse_at(item.request.q_begin + index.token, index.head) = result.lse;
}

// One strip of each piece of a split unit, in scratch.
class PartialStrips {
 public:
  __device__ PartialStrips(const AttentionParams& params, const core::Item& item, int row, int channel) {
    const Partials& partials = params.partials;
    float* first = partials.slots + item.first_slot * partials.slot_floats();
    values_ = first + row * partials.channels + channel;
    state_ = first + partials.rows * partials.channels + 2 * row;
    stride_ = params.tiling.team * partials.slot_floats();
  }

  __device__ void store(int piece, const Strip& strip, bool with_state) const {
    auto* values = reinterpret_cast<float4*>(values_ + piece * stride_);
    __stcg(values, strip.low);
    __stcg(values + 1, strip.high);
    if (with_state)
      __stcg(reinterpret_cast<float2*>(state_ + piece * stride_), {strip.state.reference, strip.state.sum});
  }

  __device__ Strip operator()(int piece) const {
    const auto* values = reinterpret_cast<const float4*>(values_ + piece * stride_);
    const float2 state = __ldcg(reinterpret_cast<const float2*>(state_ + piece * stride_));
    return {{state.x, state.y}, __ldcg(values), __ldcg(values + 1)};
  }

 private:
  float* values_;
  float* state_;
  int stride_;
};

// own_strip(row, channel) gives this item's result. No block waits for another: the last to arrive does the merge.
template <NamedBarrier kBarrier, class OwnStrip>
__device__ __forceinline__ void complete_item(const AttentionParams& params, const core::Item& item,
                                              Threads<kBarrier> threads, uint32_t strips_per_row, OwnStrip own_strip) {
  const int pieces = item.pieces;
  const uint32_t strips = item.rows() * strips_per_row;
#pragma unroll 1
  for (bool is_merging = false;; is_merging = true) {
    const bool is_final = is_merging || pieces == 1;
#pragma unroll 1
    for (uint32_t index = threads.index; index < strips; index += threads.count) {
      const int row = index / strips_per_row;
      const int channel = index % strips_per_row * Strip::kChannels;
      const PartialStrips partials(params, item, row, channel);
      const Strip strip = is_merging ? merge_strips<8>(pieces, partials) : own_strip(row, channel);
      if (is_final) {
        store_result(params, item, row, channel, strip);
      } else {
        partials.store(item.piece, strip, channel == 0);
      }
    }
    if (is_final) return;
    uint32_t* arrivals = params.partials.arrivals + item.first_worker;
    threads.sync();
    if (!threads.sync_or(threads.index == 0 && ptx::count_arrival(arrivals, pieces) == pieces - 1U)) return;
  }
}

}  // namespace rapt::gpu
