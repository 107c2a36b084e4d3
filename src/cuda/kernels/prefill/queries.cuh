// The prefill kernel's warp for Q. With two stages it also stores the output, which the consumers leave in Q's place.
#pragma once

#include "cuda/kernels/prefill/dequantise.cuh"
#include "cuda/ptx/hopper.cuh"

namespace rapt::gpu::prefill {

template <int kPanels, class Visit>
__device__ __forceinline__ void for_each_panel(int4 box, Visit visit) {
#pragma unroll
  for (int panel = 0; panel < kPanels; ++panel) visit(panel, ragged_corner(panel, box));
}

// The box holds the packed rows in order, and zeros after the item's.
template <class C>
__device__ __forceinline__ void run_q_loader(const AttentionParams& params, const TensorMaps& maps, Shared<C>& shared) {
  const auto policy = ptx::CachePolicy::of(true);
  const bool is_elected = ptx::elect_sync();

  const auto place_of = [&](PipelineState at, int panel) {
    return ptx::shared_address(shared.q[at.stage]) + panel * C::kQPanelBytes;
  };
  PipelineCounter<C::kQStages> at;
  int4 previous_box{};
  bool is_previous_staged = false;
  const auto finish_previous = [&] {
    if (at.count == 0) return;
    const PipelineCounter<C::kQStages> next_lap{at.count - 1 + C::kQStages};
    shared.q_pipeline.wait_until_empty(next_lap);
    if (!is_previous_staged || !is_elected) return;
    for_each_panel<core::ceil_div(C::kVDim, kPanelChannels)>(
        previous_box, [&](int panel, ptx::Corner box) { ptx::tma_store(&maps.out, box, place_of(next_lap, panel)); });
    ptx::tma_store_wait();
  };

  const auto request = [&](int4 own_box) {
    // At the start, memory has enough to do for the first job.
    if (at.count > 0) shared.q_pipeline.wait_until_full(at.previous());
    if (is_elected && (at.count == 0 || !C::kStagesOutput))
      for_each_panel<C::kQPanels>(own_box, [&](int, ptx::Corner box) { ptx::tma_prefetch(&maps.q, box); });
    if (!C::kStagesOutput) shared.q_pipeline.wait_until_empty(at);
    __syncwarp();  // no lane may still be looking at the lap that this ends
    if (is_elected) {
      ptx::MBarrier& full = shared.q_pipeline.full_barrier(at);
      ptx::mbarrier_expect_tx(full, params.tiling.tile_rows() * C::kQPanels * kPanelRowBytes);
      ptx::griddepcontrol_wait();
      for_each_panel<C::kQPanels>(
          own_box, [&](int panel, ptx::Corner box) { ptx::tma_load(place_of(at, panel), &maps.q, box, full, policy); });
      shared.q_pipeline.publish(at);
    }
  };
  const auto move_on_to = [&](const Job& job) {
    if (C::kStagesOutput) finish_previous();
    previous_box = box_of(job.item);
    is_previous_staged = job.outline.is_whole;
    ++at;
  };

  PipelineCounter<C::kStages> tiles;
  shared.jobs.for_each([&](const Job& job) {
    if (job.steps() > 0) request(box_of(job.item));
    if (shared.jobs.number_of(job) == 0 && is_elected) {
      // This warp has time for the trip to memory. Every block has a first job.
      ptx::griddepcontrol_wait();
      shared.counters.open(params, Counters::take_ticket(params));
    }
    __syncwarp();
    if (job.steps() == 0) return;
    if constexpr (C::kHasFp8Cache && !C::kHasDequantisers) {
      // A job's first values are needed before the job before has ended in all warps.
      dequantise_job(params, shared, job, tiles, [&] { move_on_to(job); });
    } else {
      move_on_to(job);
    }
  });
  if (C::kStagesOutput) finish_previous();
}

}  // namespace rapt::gpu::prefill
