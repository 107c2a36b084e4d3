// Asynchronous copies into shared memory, and prefetches into L2.
#pragma once

#include <cstdint>

namespace rapt::gpu::ptx {

inline constexpr int kLineBytes = 128;

struct CachePolicy {
  uint64_t bits;

  // Not evict_normal, which is no absence of a hint: with it, prefill takes up to 12% longer.
  static __device__ CachePolicy of(bool evict_first) {
    uint64_t first, unchanged;
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(first));
    asm("createpolicy.fractional.L2::evict_unchanged.b64 %0, 1.0;" : "=l"(unchanged));
    return {evict_first ? first : unchanged};
  }

  // For a loop. Made before it, the policy would be moved to uniform registers anew for each copy.
  static __device__ CachePolicy evict_first() {
    uint64_t bits;
    asm volatile("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(bits));
    return {bits};
  }
};

__device__ __forceinline__ uint4 ld_shared(uint32_t address) {
  uint4 x;
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(x.x), "=r"(x.y), "=r"(x.z), "=r"(x.w)
               : "r"(address)
               : "memory");
  return x;
}

__device__ __forceinline__ uint2 ld_shared_8(uint32_t address) {
  uint2 x;
  asm volatile("ld.shared.v2.b32 {%0, %1}, [%2];" : "=r"(x.x), "=r"(x.y) : "r"(address) : "memory");
  return x;
}

__device__ __forceinline__ uint32_t ld_shared_4(uint32_t address) {
  uint32_t x;
  asm volatile("ld.shared.b32 %0, [%1];" : "=r"(x) : "r"(address) : "memory");
  return x;
}

__device__ __forceinline__ void st_shared(uint32_t address, uint4 x) {
  asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(x.x), "r"(x.y), "r"(x.z), "r"(x.w)
               : "memory");
}

__device__ __forceinline__ void st_shared(uint32_t address, uint2 x) {
  asm volatile("st.shared.v2.b32 [%0], {%1, %2};" ::"r"(address), "r"(x.x), "r"(x.y) : "memory");
}

// Copies 16 bytes, or writes 16 zeros if `is_valid` is false.
__device__ __forceinline__ void cp_async_16(uint32_t to, const void* from, bool is_valid) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(is_valid ? 16 : 0) : "memory");
}

// Through L1.
template <int kBytes>
__device__ __forceinline__ void cp_async_ca(uint32_t to, const void* from, bool is_valid) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(to), "l"(from), "n"(kBytes),
               "r"(is_valid ? kBytes : 0)
               : "memory");
}

template <int kBytes>
__device__ __forceinline__ void cp_async(uint32_t to, const void* from, bool is_valid) {
  kBytes == 16 ? cp_async_16(to, from, is_valid) : cp_async_ca<kBytes>(to, from, is_valid);
}

// If ptxas 13.0 finds a warp-uniform term in the shared address of a copy with a policy, it emits an illegal
// instruction. Such addresses must be constant offsets from one that has gone through here.
__device__ __forceinline__ uint32_t hide_uniform_terms(uint32_t address, int lane) {
  return __shfl_sync(~0U, address, lane);
}

__device__ __forceinline__ void cp_async_16(uint32_t to, const void* from, bool is_valid, CachePolicy policy) {
  asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;" ::"r"(to), "l"(from),
               "r"(is_valid ? 16 : 0), "l"(policy.bits)
               : "memory");
}

// The policy is for whole chunks only.
template <int kBytes>
__device__ __forceinline__ void cp_async(uint32_t to, const void* from, bool is_valid, CachePolicy policy) {
  kBytes == 16 ? cp_async_16(to, from, is_valid, policy) : cp_async<kBytes>(to, from, is_valid);
}

__device__ __forceinline__ void cp_async_wait_all() { asm volatile("cp.async.wait_all;" ::: "memory"); }

__device__ __forceinline__ void prefetch_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// Both are multiples of 16. Nothing before Hopper.
__device__ __forceinline__ void cp_async_bulk_prefetch_l2(const void* address, uint32_t bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
#endif
}

// The line's contents become undefined, and need not be written back.
__device__ __forceinline__ void discard_l2(const void* line) {
  asm volatile("discard.global.L2 [%0], 128;" ::"l"(line) : "memory");
}

__device__ __forceinline__ void prefetch_bytes(const char* first, int count) {
#pragma unroll 1
  for (int byte = 0; byte < count; byte += kLineBytes) prefetch_l2(first + byte);
}

// From here to the end of the kernel, once tools/finish_kernel.cc has seen it. At most once in a kernel, which must
// use all 64 bits of both.
struct CodeRange {
  const char* begin = nullptr;
  const char* end = nullptr;
};

__device__ __forceinline__ CodeRange own_code() {
  CodeRange code;
#if __CUDA_ARCH__ == 900
  asm volatile("mov.u64 %0, %%pm7_64; mov.u64 %1, %%pm7_64;" : "=l"(code.begin), "=l"(code.end));
#endif
  return code;
}

__device__ __forceinline__ void cp_async_commit_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Closes a group of copies, and waits until at most kGroups groups are in flight.
template <int kGroups>
__device__ __forceinline__ void cp_async_commit_and_wait() {
  asm volatile("cp.async.commit_group; cp.async.wait_group %0;" ::"n"(kGroups) : "memory");
}

}  // namespace rapt::gpu::ptx
