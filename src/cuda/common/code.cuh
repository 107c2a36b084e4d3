// In a model a kernel's code comes from DRAM in every call, and each jump to new code would be a trip there.
#pragma once

#include "cuda/ptx/barrier.cuh"
#include "cuda/ptx/copy.cuh"

namespace rapt::gpu {

// By every thread, at the kernel's start. The blocks share the work.
__device__ __forceinline__ void prefetch_code() {
  const auto [begin, end] = ptx::own_code();
  const uint32_t blocks = ptx::block_count(), first = ptx::thread_index() * blocks + ptx::block_index();
#pragma unroll 1
  for (const char* line = begin + first * ptx::kLineBytes; line < end; line += blockDim.x * blocks * ptx::kLineBytes)
    ptx::prefetch_l2(line);
}

}  // namespace rapt::gpu
