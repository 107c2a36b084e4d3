// An FP8 tile lands in the first panels of its stage, and becomes float16 there. That would take one warp most of a
// step, so a warpgroup of its own does it. Beside three consumers there is no room for one, and the Q loader does.
#pragma once

#include "cuda/common/dequantise.cuh"
#include "cuda/kernels/prefill/shared.cuh"

namespace rapt::gpu::prefill {

template <class C, Side kSide>
__device__ __forceinline__ void dequantise_stage(const AttentionParams& params, Shared<C>& shared, PipelineState at) {
  constexpr int kPanels = (kSide == kKeys ? C::kDim : C::kVDim) / kPanelChannels;
  constexpr int kWarps = C::kDequantisingWarps;
  constexpr int kLoadsAhead = C::kDim == 256 ? 3 - (C::kStages == 3) : 5;  // what the registers hold
  const uint32_t tile = ptx::shared_address(kSide == kKeys ? shared.k[at.stage] : shared.v[at.stage]);
  shared.has_landed[kSide][at.stage].wait(at.parity);
  with_cache_type<C>(params.problem, [&](auto type) {
    dequantise_tile<type, C::kKvBlockKeys, kPanels, kWarps, kLoadsAhead>(tile,
                                                                         ptx::thread_index() % (kWarps * kWarpSize));
  });
  ptx::fence_proxy_async();
  __syncwarp();
  if (ptx::elect_sync()) shared.pipelines[kSide].publish(at);
}

// In the order of their use. Calls between() once the job's first values are out.
template <class C, class Between>
__device__ __forceinline__ void dequantise_job(const AttentionParams& params, Shared<C>& shared, const Job& job,
                                               PipelineCounter<C::kStages>& tiles, Between between) {
  const int steps = uniform(job.steps());
  constexpr int kLag = C::dequantises(kKeys);  // of the values behind the keys
#pragma unroll 1
  for (int step = 0; step < steps + kLag; ++step) {
    if (kLag > 0 && step < steps) dequantise_stage<C, kKeys>(params, shared, tiles);
    if (step >= kLag) dequantise_stage<C, kValues>(params, shared, kLag > 0 ? tiles.previous() : tiles);
    if (step == kLag) between();
    if (step < steps) ++tiles;
  }
}

template <class C>
__device__ __forceinline__ void run_dequantisers(const AttentionParams& params, Shared<C>& shared) {
  PipelineCounter<C::kStages> tiles;
  shared.jobs.for_each([&](const Job& job) { dequantise_job(params, shared, job, tiles, [] {}); });
}

}  // namespace rapt::gpu::prefill
