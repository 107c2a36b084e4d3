// An FP8 tile lands in the first panels of its stage, and becomes float16 there. A tile takes one warp most of a step,
// and the warp that has asked for it could not ask for the next meanwhile. So the Q loader takes V, and K too unless
// the V loader has the registers for that.
#pragma once

#include "cuda/common/dequantise.cuh"
#include "cuda/kernels/prefill/shared.cuh"

namespace rapt::gpu::prefill {

template <class C, Side kSide>
__device__ __forceinline__ void dequantise_stage(const AttentionParams& params, Shared<C>& shared, PipelineState at) {
  constexpr int kChannels = kSide == kKeys ? C::kDim : C::kVDim;
  constexpr int kChunksAhead =
      C::value_loader_dequantises(kSide) ? 4 : (C::kDim == 128 ? 6 : 4);  // what the registers hold
  const uint32_t tile = ptx::shared_address(kSide == kKeys ? shared.k[at.stage] : shared.v[at.stage]);
  shared.has_landed[kSide][at.stage].wait(at.parity);
  with_cache_type<C>(params.problem, [&](auto type) {
#pragma unroll 1
    for (uint32_t row = ptx::thread_index() % kWarpSize; row < C::kKvBlockKeys; row += kWarpSize)
      dequantise_row<type, kChannels, C::kKeyPanelBytes, kChunksAhead>(tile, row);
  });
  ptx::fence_proxy_async();
  __syncwarp();
  shared.pipelines[kSide].publish(at);
}

}  // namespace rapt::gpu::prefill
