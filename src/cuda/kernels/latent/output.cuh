// The latent kernel's two output warpgroups: each adds up one half of V's channels, and stores it.
#pragma once

#include "cuda/kernels/latent/shared.cuh"
#include "cuda/common/accumulators.cuh"

namespace rapt::gpu::latent {

template <DType kType, bool kHasOwnValues>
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
    const uint32_t halves = halves_ + (kHasOwnValues ? 2 : 0) + half_;
    const PipelineState slot{static_cast<int>(halves % kHalfSlots), halves / kHalfSlots % 2};
    const ptx::Operand p = operand(tiles.tails, tail.stage * kPanelBytes);
    const ptx::Operand v = operand(tiles.halves, slot.stage * sizeof tiles.halves[0], kPanelBytes);
    const float2& own_factors = shared_.step_factors[tail.stage][Place::own().thread % kGroupThreads / 4];
    shared_.has_probabilities[half_][tail.stage].wait(tail.parity);
    if (kHasOwnValues) shared_.halves.wait_until_full(slot);
    const float factors[] = {own_factors.x, own_factors.y};
    ptx::fence_proxy_async();  // here rather than in the scorer, whose every clock counts
    if (__any_sync(kAllLanes, factors[0] != 1 || factors[1] != 1)) rescale(o[0], factors), rescale(o[1], factors);
    ptx::pin(o[0]), ptx::pin(o[1]);
    ptx::wgmma_fence();
#pragma unroll
    for (int j = 0; j < kKvBlockKeys / 16; ++j) {
      ptx::wgmma_values<kType>(o[0], p + 32 * j, v + j * 16 * kPanelRowBytes);
      ptx::wgmma_values<kType>(o[1], p + 32 * j, v + (j * 16 * kPanelRowBytes + kHalfPanels / 2 * kPanelBytes));
    }
    ptx::wgmma_commit();
    ptx::wgmma_wait<0>();
    ptx::pin(o[0]), ptx::pin(o[1]);
    if (ptx::elect_sync()) shared_.halves.release(slot);
    if (++steps_ == 2 * kTailSlots) steps_ = 0;
    halves_ = (halves_ + (kHasOwnValues ? 4 : 2)) % (2 * kHalfSlots);
  }

  static __device__ __forceinline__ void store_partial(const Output& o, int r, float factor, uint4* to) {
    constexpr int kQuarterVectors = kQuarterChannels / 8;
#pragma unroll
    for (int first = 0; first < 2 * kQuarterVectors; first += 4) {
      uint32_t pairs[4];
      pack_pairs<kType>(pairs, o[first / kQuarterVectors], r, first % kQuarterVectors, factor);
      __stcg(to + first, {pairs[0], pairs[1], pairs[2], pairs[3]});
    }
  }

  __device__ __forceinline__ void store(const Job& job, const Output& o) {
    const PipelineCounter<1> ending{shared_.jobs.number_of(job)};
    shared_.endings.wait_until_full(ending);
    const auto for_each_row = [&](auto store_at) {
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        const uint32_t thread = Place::own().thread - kGroupThreads;
        const int row = first_row() + 8 * r;
        const int first = thread / kGroupThreads * (kRowVectors / 2) + thread % 4;
        uint4* to = shared_.destinations[row];
        if (__any_sync(kAllLanes, to != nullptr))
          store_at(r, shared_.final_factors[row], to + first, first, to != nullptr);
      }
    };
    if (uniform(job.item.splits) > 1) {
      for_each_row([&](int r, float factor, uint4* to, int, bool has_row) {
        if (has_row) store_partial(o, r, factor, to);
      });
    } else {
      for_each_row([&](int r, float factor, uint4* to, int first, bool has_row) {
        const int vectors = has_row ? (params_.problem.dims.v_dim >> 3) - first : 0;
        store_row<kType>(o[0], r, factor, to, vectors);
        store_row<kType>(o[1], r, factor, to + kQuarterChannels / 8, vectors - kQuarterChannels / 8);
      });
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
