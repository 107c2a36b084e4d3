// Telling the host about a bad index.
#pragma once

#include "cuda/common/params.h"

namespace rapt::gpu {

// The slot is in host memory, where not every system has atomics. Of faults that race, any one will do, and one store
// writes it whole.
__device__ __forceinline__ void report(FaultSlot* slot, core::Fault fault) {
  if (__ldcv(&slot->fault.what) == 0)
    __stwt(reinterpret_cast<uint4*>(slot), {fault.what, fault.value_low, fault.value_high, 0});
}

}  // namespace rapt::gpu
