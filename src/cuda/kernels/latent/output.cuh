// The latent kernel's two output warpgroups: each adds up one half of V's channels, and stores it.
#pragma once

#include "cuda/common/accumulators.cuh"
#include "cuda/common/chunks.cuh"
#include "cuda/kernels/latent/shared.cuh"

namespace rapt::gpu::latent {

template <class C>
class OutputHalf {
 public:
  __device__ __forceinline__ OutputHalf(const AttentionParams& params, Shared& shared, int half)
      : params_(params), shared_(shared), half_(half) {}

  __device__ __forceinline__ void run() {
    shared_.jobs.for_each([&](const Job& job) {
      Output o;
      ptx::clear(o[0]), ptx::clear(o[1]);
      const int steps = uniform(job.steps());
      halves_ += steps > 0;  // Q's
#pragma unroll 1
      for (int left = steps; left > 0; --left) add_step(o);
      store(job, o);
    });
  }

 private:
  // In two quarters: ptxas refuses an instruction that needs more than the 128 registers which the block starts with.
  static constexpr int kQuarterChannels = kHalfChannels / 2;
  using Output = float[2][kQuarterChannels / 2];

  static __device__ int first_row() { return Place::own().first_row % kRows; }

  __device__ __forceinline__ void add_step(Output& o) {
    Tiles& tiles = shared_.tiles;
    const PipelineState tail{static_cast<int>(steps_ % kTailSlots), steps_ / kTailSlots};
    const uint32_t halves = halves_ + (C::kHasOwnValues ? 2 : 0) + half_;
    const PipelineState slot{static_cast<int>(halves % kHalfSlots), halves / kHalfSlots % 2};
    const ptx::Operand p = operand(tiles.tails, tail.stage * kPanelBytes);
    const ptx::Operand v = operand(tiles.halves, slot.stage * sizeof tiles.halves[0], kPanelBytes);
    const float2& own_factors = shared_.step_factors[tail.stage][Place::own().thread % kGroupThreads / 4];
    shared_.has_probabilities[half_][tail.stage].wait(tail.parity);
    if (C::kHasOwnValues) shared_.halves.wait_until_full(slot);
    const float factors[] = {own_factors.x, own_factors.y};
    ptx::fence_proxy_async();  // here rather than in the scorer, whose every clock counts
    if (__any_sync(kAllLanes, factors[0] != 1 || factors[1] != 1)) rescale(o[0], factors), rescale(o[1], factors);
    ptx::pin(o[0]), ptx::pin(o[1]);
    ptx::wgmma_fence();
#pragma unroll
    for (int j = 0; j < kKvBlockKeys / 16; ++j) {
      ptx::wgmma_values<C::kType>(o[0], p + 32 * j, v + j * 16 * kPanelRowBytes);
      ptx::wgmma_values<C::kType>(o[1], p + 32 * j, v + (j * 16 * kPanelRowBytes + kHalfPanels / 2 * kPanelBytes));
    }
    ptx::wgmma_commit();
    ptx::wgmma_wait<0>();
    ptx::pin(o[0]), ptx::pin(o[1]);
    __syncwarp();  // every lane has read its factors
    if (ptx::elect_sync()) shared_.halves.release(slot);
    if (++steps_ == 2 * kTailSlots) steps_ = 0;
    halves_ = (halves_ + (C::kHasOwnValues ? 4 : 2)) % (2 * kHalfSlots);
  }

  // Read anew, unlike `half_`: the registers are needed for the output.
  static __device__ int own_half() { return Place::own().thread / kGroupThreads - 1; }

  __device__ __forceinline__ void store_partial(const Job& job, const Output& o, int r) const {
    constexpr int kOwnPerQuarter = kQuarterChannels / 32;
    const auto own = [&](int nth, int k) {
      return o[nth / kOwnPerQuarter][nth % kOwnPerQuarter * 16 + k / 2 * 4 + 2 * r + k % 2];
    };
    const int excess = excess_of_stretch<kSlotShape.stretch_vectors>(own);
    if (const int row = first_row() + 8 * r; row < job.outline.rows) {
      Slots(params_, job.item)
          .store_stretch(row, own_half(), shared_.row_ends[row].state, shared_.final_factors[row], excess, own);
    }
    __syncwarp();
  }

  // In float32, so that a row which sees one of a tile's chunks keeps the bits that it would have alone.
  __device__ __forceinline__ void store_chunk(const Job& job, const Output& o, int r) const {
    if (const int row = first_row() + 8 * r; row < job.outline.rows) {
      float* to = own_slot(params_, job.item) + row * partial_row_floats(kMainChannels);
      const int first = own_half() * kHalfChannels + Place::own().thread % 4 * 2;
      if (first == 0) *reinterpret_cast<core::SoftmaxState*>(to + kMainChannels) = shared_.row_ends[row].state;
      const float factor = shared_.final_factors[row];
#pragma unroll
      for (int channel = 0; channel < kHalfChannels; channel += 8) {
        const float* pair = &o[channel / kQuarterChannels][channel % kQuarterChannels / 2 + 2 * r];
        __stcg(reinterpret_cast<float2*>(to + first + channel), {pair[0] * factor, pair[1] * factor});
      }
    }
    __syncwarp();
  }

  __device__ __forceinline__ void store_result(const Output& o, int r) const {
    const int row = first_row() + 8 * r, first = own_half() * (kRowVectors / 2) + Place::own().thread % 4;
    uint4* out = shared_.row_ends[row].out;
    if (!__any_sync(kAllLanes, out != nullptr)) return;
    const int vectors = out != nullptr ? (params_.problem.dims.v_dim >> 3) - first : 0;
    const float factor = shared_.final_factors[row];
    with_output_type<C::kOutType>(params_.problem, [&](auto type) {
      store_row<type>(o[0], r, factor, out + first, vectors);
      store_row<type>(o[1], r, factor, out + first + kQuarterChannels / 8, vectors - kQuarterChannels / 8);
    });
  }

  __device__ __forceinline__ void store(const Job& job, const Output& o) {
    shared_.endings.wait_until_full(PipelineCounter<1>{shared_.jobs.number_of(job)});
    if (uniform(job.outline.is_whole) != 0) {
      store_result(o, 0), store_result(o, 1);
    } else if (!params_.tiling.has_chunks()) {
      store_partial(job, o, 0), store_partial(job, o, 1);
    } else {
      store_chunk(job, o, 0), store_chunk(job, o, 1);
    }
    __syncwarp();
    if (ptx::elect_sync()) shared_.endings.release({});
  }

  const AttentionParams& params_;
  Shared& shared_;
  int half_;
  // Of all jobs, modulo two laps of their pipelines.
  uint32_t steps_ = 0;
  uint32_t halves_ = 0;
};

}  // namespace rapt::gpu::latent
