// Finding out who has finished the last piece of a split unit, and so must merge it. Nobody waits.
#pragma once

#include "cuda/params.h"
#include "cuda/ptx/barrier.cuh"

namespace rapt::gpu {

// By the `threads` that meet at `barrier`, once they have stored the item's partial result. One of them counts.
__device__ __forceinline__ bool completes_unit(const core::Item& item, uint32_t* counter, int barrier, int threads,
                                               bool counts) {
  if (item.arrivals == 0) return false;
  ptx::sync_threads(barrier, threads);
  if (item.arrivals == item.pieces) return true;
  const bool is_last = counts && ptx::add_in_order(counter, item.arrivals) + item.arrivals == item.pieces;
  if (is_last) *counter = 0;
  return ptx::sync_threads_or(barrier, threads, is_last);
}

}  // namespace rapt::gpu
