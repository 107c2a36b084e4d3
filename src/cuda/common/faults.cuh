// Telling the host about a bad index.
#pragma once

#include "cuda/common/params.h"
#include "cuda/ptx/barrier.cuh"

namespace rapt::gpu {

// The slot is in host memory, where not every system has atomics. Of faults that race, any one will do, and one store
// writes it whole.
__device__ __forceinline__ void report(FaultSlot* slot, core::Fault fault) {
  if (__ldcv(&slot->fault.what) == 0)
    __stwt(reinterpret_cast<uint4*>(slot), {fault.what, fault.value_low, fault.value_high, 0});
}

// Only with RAPT_BOUNDED_WAITS.
__device__ __forceinline__ void report_any_time_out(FaultSlot* slot) {
  if (ptx::timed_out()) report(slot, core::Fault::of(core::FaultKind::kTimeOut, blockIdx.x, 0));
}

// That of some lane, if any has one. Unlike a report under a branch, it lets ptxas see that the lanes stay together.
__device__ __forceinline__ void report_by_warp(FaultSlot* slot, core::Fault own) {
  const uint32_t lanes = __ballot_sync(~0U, static_cast<bool>(own));
  if (lanes == 0) return;
  const auto of_first = [&](uint32_t word) { return __shfl_sync(~0U, word, __ffs(lanes) - 1); };
  report(slot, {of_first(own.what), of_first(own.value_low), of_first(own.value_high)});
}

}  // namespace rapt::gpu
