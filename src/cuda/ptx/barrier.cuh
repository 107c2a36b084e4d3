// Barriers in shared memory, named barriers, and ordering between kernels.
#pragma once

#include <cstdint>

namespace rapt::gpu::ptx {

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// The same object, but nothing that is computed from it is moved out of a loop, where it would hold registers.
template <class T>
__device__ __forceinline__ T& unhoisted(T& object) {
  int zero;
  asm volatile("mov.u32 %0, 0;" : "=r"(zero));
  return (&object)[zero];
}

__device__ __forceinline__ void forget_memory() { asm volatile("" ::: "memory"); }

__device__ __forceinline__ int unhoisted_value(int value) {
  asm volatile("" : "+r"(value));
  return value;
}

template <class T>
__device__ __forceinline__ T* unhoisted_value(T* address) {
  asm volatile("" : "+l"(address));
  return address;
}

// Stalls until a loaded value is there, by a sleep that no usual value starts.
__device__ __forceinline__ void wait_for_value(uint32_t value) {
  asm volatile("{ .reg .pred p; setp.eq.b32 p, %0, -1; @p nanosleep.u32 1; }" ::"r"(value) : "memory");
}

__device__ __forceinline__ void exit() {
  asm volatile("exit;" ::: "memory");
  __builtin_unreachable();
}

// ptxas moves no instruction across this one, which only raises an event that profilers may count.
__device__ __forceinline__ void keep_order() { asm volatile("pmevent 1;" ::: "memory"); }

#ifdef RAPT_BOUNDED_WAITS
static __device__ volatile int any_wait_timed_out;
__device__ __forceinline__ bool timed_out() { return any_wait_timed_out != 0; }
#else
__device__ __forceinline__ bool timed_out() { return false; }
#endif

// An mbarrier. A phase ends when `arrivals` have come; on a new barrier, waiting for parity 1 passes at once.
class MBarrier {
 public:
  __device__ void init(int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
  }

  __device__ void arrive() {
    asm volatile("{ .reg .b64 state; mbarrier.arrive.shared.b64 state, [%0]; }" ::"r"(shared_address(this)) : "memory");
  }

  // Without a branch, which would end a batch of wgmma.
  __device__ void arrive_if(bool condition) {
    asm volatile(
        "{ .reg .pred p; setp.ne.b32 p, %1, 0; @p mbarrier.arrive.shared.b64 _, [%0]; }" ::"r"(shared_address(this)),
        "r"(static_cast<int>(condition))
        : "memory");
  }

  // One of the expected arrivals, once this thread's cp.async copies have landed.
  __device__ void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(this)) : "memory");
  }

  __device__ void wait(uint32_t parity) {
#ifdef RAPT_BOUNDED_WAITS
    // Gives up after a second or two, and soon once any wait has. A trap would undo setmaxnreg.
    for (const long long start = clock64(); !has_ended(parity);) {
      const long long clocks = clock64() - start;
      if (clocks > 100'000 && (clocks > 3'000'000'000 || timed_out())) {
        any_wait_timed_out = 1;
        return;
      }
    }
#else
    while (!has_ended(parity)) {
    }
#endif
  }

  // Never blocks.
  __device__ bool test(uint32_t parity) {
    uint32_t ended;
    asm volatile("{ .reg .pred p; mbarrier.test_wait.parity.shared.b64 p, [%1], %2; selp.b32 %0, 1, 0, p; }"
                 : "=r"(ended)
                 : "r"(shared_address(this)), "r"(parity)
                 : "memory");
    return ended != 0;
  }

 private:
#if __CUDA_ARCH__ >= 900
#define RAPT_MBARRIER_POLL "try_wait"
#else
#define RAPT_MBARRIER_POLL "test_wait"
#endif
  __device__ bool has_ended(uint32_t parity) {
    uint32_t ended;
    asm volatile("{ .reg .pred p; mbarrier." RAPT_MBARRIER_POLL
                 ".parity.shared.b64 p, [%1], %2; selp.b32 %0, 1, 0, p; }"
                 : "=r"(ended)
                 : "r"(shared_address(this)), "r"(parity)
                 : "memory");
    return ended != 0;
  }
#undef RAPT_MBARRIER_POLL

  uint64_t state_;
};

// Named barriers. `threads` counts those that wait and those that only arrive.
__device__ __forceinline__ void bar_sync(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

__device__ __forceinline__ void bar_arrive(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

__device__ __forceinline__ bool bar_red_or(int id, int threads, bool vote) {
  uint32_t any;
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %3, 0; bar.red.or.pred p, %1, %2, p; selp.b32 %0, 1, 0, p; }"
               : "=r"(any)
               : "r"(id), "r"(threads), "r"(static_cast<int>(vote))
               : "memory");
  return any != 0;
}

// Orders ordinary accesses to shared memory, cp.async's too, with those of wgmma and TMA copies.
__device__ __forceinline__ void fence_proxy_async() {
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}

// Returns the value before. Whoever comes later sees what this thread's block wrote, and it sees what they did.
__device__ __forceinline__ uint32_t atom_add_acq_rel_if(bool condition, uint32_t* counter, uint32_t amount) {
  uint32_t before = 0;
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %3, 0; @p atom.acq_rel.gpu.global.add.u32 %0, [%1], %2; }"
               : "+r"(before)
               : "l"(counter), "r"(amount), "r"(static_cast<int>(condition))
               : "memory");
  return before;
}

__device__ __forceinline__ uint32_t ld_acquire(const uint32_t* counter) {
  uint32_t value;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(counter) : "memory");
  return value;
}

// Past L1, and without a branch.
__device__ __forceinline__ int ld_if(bool condition, const int* from, int otherwise) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.cg.b32 %0, [%1]; }"
               : "+r"(otherwise)
               : "l"(from), "r"(static_cast<int>(condition))
               : "memory");
  return otherwise;
}

__device__ __forceinline__ int lane_index() {
  int index;
  asm("mov.u32 %0, %%laneid;" : "=r"(index));
  __builtin_assume(0 <= index && index < 32);
  return index;
}

// Unlike threadIdx.x, nothing that is computed from this is moved out of a loop.
__device__ __forceinline__ uint32_t thread_index() {
  uint32_t index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  return index;
}

// Unlike blockIdx.x and gridDim.x, these are not kept in registers from one use to the next.
__device__ __forceinline__ uint32_t block_index() {
  uint32_t index;
  asm volatile("mov.u32 %0, %%ctaid.x;" : "=r"(index));
  return index;
}

__device__ __forceinline__ uint32_t block_count() {
  uint32_t count;
  asm volatile("mov.u32 %0, %%nctaid.x;" : "=r"(count));
  return count;
}

__device__ __forceinline__ uint32_t smid() {
  uint32_t index;
  asm volatile("mov.u32 %0, %%smid;" : "=r"(index));
  return index;
}

// A timer that all SMs share.
__device__ __forceinline__ uint64_t globaltimer() {
  uint64_t time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time)::"memory");
  return time;
}

__device__ __forceinline__ void griddepcontrol_wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// The next kernel may start once a thread of every block has come here or exited.
__device__ __forceinline__ void griddepcontrol_launch_dependents() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

}  // namespace rapt::gpu::ptx
