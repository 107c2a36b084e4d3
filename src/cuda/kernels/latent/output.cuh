// The latent kernel's two output warpgroups: each adds up one half of V's channels, and stores it.
#pragma once

#include "cuda/common/chunks.cuh"
#include "cuda/kernels/latent/sums.cuh"
#include "cuda/kernels/latent/unpack.cuh"

namespace rapt::gpu::latent {

template <class C>
class OutputHalf {
 public:
  __device__ __forceinline__ OutputHalf(const AttentionParams& params, Shared<C>& shared, int half)
      : params_(params), shared_(shared), half_(half) {}

  __device__ __forceinline__ void run() {
    shared_.jobs.for_each([&](const Job& job) {
      Sums sums;
      Earlier earlier;
      sums.clear();
      const int steps = uniform(job.steps());
      halves_ += !C::kSwapsScores && steps > 0;  // Q's
      const int rows = C::kSwapsScores ? uniform(job.outline.rows) : kRows;
      with_product_form<C>(params_.problem, rows, [&](auto type, auto columns) {
#pragma unroll 1
        for (int step = -C::kIsPacked; step < steps; ++step) {
          if constexpr (C::kIsPacked) {
            if (step + 1 < steps) unpack_records(step < 0 ? 0 : 1);
          }
          if (step >= 0) add_step<type, columns>({params_.tiling, step, steps, earlier, !C::kHasLists}, sums);
        }
      });
      store(job, sums);
    });
  }

 private:
  using Sums = std::conditional_t<C::kHasFp8Cache, ChannelSums<C>, RowSums<C>>;
  using Lanes = typename C::Lanes;
  static constexpr int kStretchVectors = C::kSlotShape.stretch_vectors;

  static __device__ PipelineState slot_of(uint32_t halves) {
    return {static_cast<int>(halves % C::kHalfSlots), halves / C::kHalfSlots % 2};
  }

  __device__ __forceinline__ void unpack_records(int steps_ahead) const {
    const PipelineState slot = slot_of(halves_ + 2 * steps_ahead + half_);
    const uint32_t step = steps_ + steps_ahead;
    shared_.policy.have_landed[half_][step % 2].wait(step / 2 % 2);
    const uint32_t thread = ptx::thread_index() % kGroupThreads;
    RecordShare(ptx::shared_address(shared_.tiles.halves[slot.stage]), half_, thread % kKvBlockKeys,
                thread / kKvBlockKeys)
        .unpack(params_.problem.sparse.record);
    ptx::fence_proxy_async();
    shared_.halves.publish(slot);
  }

  template <DType kCodes, int kColumns>
  __device__ __forceinline__ void add_step(const Step& step, Sums& sums) {
    const PipelineState tail{static_cast<int>(steps_ % C::kTailSlots), steps_ / C::kTailSlots % 2};
    const PipelineState slot = slot_of(halves_ + (C::kHasOwnValues ? 2 : 0) + half_);
    const ptx::Operand p = operand(shared_.tiles.tails, tail.stage * kPanelBytes);
    sums.template add<kCodes, kColumns>(step, p, shared_.tiles.halves[slot.stage], shared_.step_factors[tail.stage],
                                        [&] {
                                          shared_.has_probabilities[half_][tail.stage].wait(tail.parity);
                                          if (C::kHasOwnValues) shared_.halves.wait_until_full(slot);
                                        });
    __syncwarp();  // every lane has read its factors
    if (ptx::elect_sync()) shared_.halves.release(slot);
    if (++steps_ == (C::kIsPacked ? 4 : 2) * C::kTailSlots) steps_ = 0;
    halves_ = (halves_ + (C::kHasOwnValues ? 4 : 2)) % (2 * C::kHalfSlots);
  }

  __device__ __forceinline__ void store_partial(const Job& job, const Sums& sums) const {
    sums.for_each_row(uniform(job.outline.rows), [&](int row, auto own) {
      const int excess = excess_of_stretch<kStretchVectors, Lanes>(own);
      if (row < job.outline.rows) {
        Slots<C>(params_, job.item)
            .store_stretch(row, Sums::stretch(), shared_.ending.rows[row].state, shared_.ending.factors[row], excess,
                           own);
      }
      __syncwarp();
    });
  }

  // In float32, so that a row which sees one of a tile's chunks keeps the bits that it would have alone.
  __device__ __forceinline__ void store_chunk(const Job& job, const Sums& sums) const {
    sums.for_each_row(uniform(job.outline.rows), [&](int row, auto own) {
      if (row < job.outline.rows) {
        float* to = own_slot(params_, job.item) + row * partial_row_floats(kMainChannels);
        const int first = 8 * kStretchVectors * Sums::stretch() + 2 * Lanes::own();
        if (first == 0) *reinterpret_cast<core::SoftmaxState*>(to + kMainChannels) = shared_.ending.rows[row].state;
        const float factor = shared_.ending.factors[row];
#pragma unroll
        for (int pair = 0; pair < 4 * kStretchVectors / Lanes::kCount; ++pair) {
          __stcg(reinterpret_cast<float2*>(to + first) + pair * Lanes::kCount,
                 {own(pair / 4, pair % 4 * 2) * factor, own(pair / 4, pair % 4 * 2 + 1) * factor});
        }
      }
      __syncwarp();
    });
  }

  __device__ __forceinline__ void store(const Job& job, const Sums& sums) {
    shared_.endings.wait_until_full(PipelineCounter<1>{shared_.jobs.number_of(job)});
    if (uniform(job.outline.is_whole) != 0) {
      sums.store_result(params_.problem, shared_.ending, uniform(job.outline.rows));
    } else if (C::kHasLists || !params_.tiling.has_chunks()) {
      store_partial(job, sums);
    } else {
      store_chunk(job, sums);
    }
    __syncwarp();
    if (ptx::elect_sync()) shared_.endings.release({});
  }

  const AttentionParams& params_;
  Shared<C>& shared_;
  int half_;
  // Of all jobs, modulo an even number of laps of their pipelines.
  uint32_t steps_ = 0;
  uint32_t halves_ = 0;
};

}  // namespace rapt::gpu::latent
