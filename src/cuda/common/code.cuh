// In a model a kernel's code comes from DRAM in every call, and each jump to new code would be a trip there.
#pragma once

#include "cuda/ptx/barrier.cuh"
#include "cuda/ptx/copy.cuh"

namespace rapt::gpu {

// Of a range whose lines all blocks share: the thread's first.
__device__ __forceinline__ uint32_t own_line_offset() {
  return (ptx::thread_index() * ptx::block_count() + ptx::block_index()) * ptx::kLineBytes;
}

// By every thread, at the kernel's start.
__device__ __forceinline__ void prefetch_code() {
  const auto [begin, end] = ptx::own_code();
  const uint32_t stride = blockDim.x * ptx::block_count() * ptx::kLineBytes;
#pragma unroll 1
  for (const char* line = begin + own_line_offset(); line < end; line += stride) ptx::prefetch_l2(line);
}

}  // namespace rapt::gpu
