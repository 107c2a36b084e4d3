// Telling the host about a bad index.
#pragma once

#include "cuda/params.h"

namespace rapt::gpu {

// The word is in host memory, where not every system has atomics. Of faults that race, any one will do.
__device__ __forceinline__ void report(uint64_t* fault_word, core::Fault fault) {
  volatile uint64_t& word = *fault_word;
  if (word == 0) word = fault.word;
}

}  // namespace rapt::gpu
