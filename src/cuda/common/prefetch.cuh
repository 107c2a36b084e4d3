// In a model nothing of a call is in L2 when it starts. What it will need soon, and can find without its plan, the
// blocks ask for together and first of all.
#pragma once

#include "cuda/common/params.h"
#include "cuda/ptx/barrier.cuh"
#include "cuda/ptx/copy.cuh"

namespace rapt::gpu {

// Every block has some of the first.
__device__ __forceinline__ uint32_t index_across_blocks(uint32_t thread = ptx::thread_index()) {
  return thread * ptx::block_count() + ptx::block_index();
}

// Or each jump to new code would be a trip to DRAM.
__device__ __forceinline__ void prefetch_code() {
  const auto [begin, end] = ptx::own_code();
  const uint32_t stride = blockDim.x * ptx::block_count() * ptx::kLineBytes;
#pragma unroll 1
  for (const char* line = begin + index_across_blocks() * ptx::kLineBytes; line < end; line += stride)
    ptx::prefetch_l2(line);
}

// In a graph these may be the page ids of an earlier plan, and their memory gone. A prefetch from there is dropped.
__device__ __forceinline__ void prefetch_page_ids(const PageIdLines& lines, uint32_t thread) {
  const int index = index_across_blocks(thread), in_row = lines.rows.quotient(index);
  const char* line = lines.first + (index - in_row * lines.rows.value) * lines.row_bytes + in_row * ptx::kLineBytes;
  if (index < lines.count) ptx::prefetch_l2(line);
}

}  // namespace rapt::gpu
