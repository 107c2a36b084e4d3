// TMA copies and warpgroup registers: sm_90a only.
#pragma once

#include "cuda/ptx/barrier.cuh"
#include "cuda/ptx/copy.cuh"

namespace rapt::gpu::ptx {

__device__ __forceinline__ void mbarrier_expect_tx(MBarrier& barrier, int bytes) {
  asm volatile("mbarrier.expect_tx.relaxed.cta.shared::cta.b64 [%0], %1;" ::"r"(shared_address(&barrier)), "r"(bytes)
               : "memory");
}

// Coordinates are innermost first. What lies outside the tensor becomes zeros, and counts towards the barrier's bytes.
__device__ __forceinline__ void tma_load(uint32_t to, const void* map, int4 at, MBarrier& barrier, CachePolicy policy) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(to),
      "l"(map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(shared_address(&barrier)), "l"(policy.bits)
      : "memory");
}

__device__ __forceinline__ void tma_prefetch(const void* map, int4 at) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(map), "r"(at.x), "r"(at.y),
               "r"(at.z), "r"(at.w));
}

// The same with five axes.
struct Corner {
  int4 inner;
  int outermost;
};

#define RAPT_CORNER(at) "r"(at.inner.x), "r"(at.inner.y), "r"(at.inner.z), "r"(at.inner.w), "r"(at.outermost)

__device__ __forceinline__ void tma_load(uint32_t to, const void* map, Corner at, MBarrier& barrier,
                                         CachePolicy policy) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4, %5, %6}], [%7], %8;" ::"r"(to),
      "l"(map), RAPT_CORNER(at), "r"(shared_address(&barrier)), "l"(policy.bits)
      : "memory");
}

__device__ __forceinline__ void tma_prefetch(const void* map, Corner at) {
  asm volatile("cp.async.bulk.prefetch.tensor.5d.L2.global [%0, {%1, %2, %3, %4, %5}];" ::"l"(map), RAPT_CORNER(at));
}

// What lies outside the tensor is dropped.
__device__ __forceinline__ void tma_store(const void* map, Corner at, uint32_t from) {
  asm volatile("cp.async.bulk.tensor.5d.global.shared::cta.bulk_group [%0, {%1, %2, %3, %4, %5}], [%6];" ::"l"(map),
               RAPT_CORNER(at), "r"(from)
               : "memory");
}

#undef RAPT_CORNER

// Until this thread's stores have read their boxes.
__device__ __forceinline__ void tma_store_wait() {
  asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;" ::: "memory");
}

__device__ __forceinline__ void prefetch_tensormap(const void* map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(map) : "memory");
}

__device__ __forceinline__ bool elect_sync() {
  uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }" : "=r"(elected));
  return elected != 0;
}

template <int kRegisters>
__device__ __forceinline__ void setmaxnreg_dec() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ __forceinline__ void setmaxnreg_inc() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

}  // namespace rapt::gpu::ptx
