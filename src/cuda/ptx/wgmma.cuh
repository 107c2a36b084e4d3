// Warpgroup matrix products, 64 rows by 32 bytes of the sum, for the widths in use: sm_90a only.
// Accumulator i of thread t is row 16 * (t / 32) + t % 32 / 4 + 8 * (i / 2 % 2),
// and column 8 * (i / 4) + 2 * (t % 4) + i % 2.
// All four warps must run the same copy of an instruction: from different copies they get wrong results.
#pragma once

#include <cstdint>

#include "rapt/tensor.h"

namespace rapt::gpu::ptx {

// The low word of the descriptor of an operand in shared memory. The high word is the same for all of Rapt's tiles:
// the 128-byte swizzle, with 1024 bytes from one group of 8 rows to the next.
struct Operand {
  uint32_t low;

  // `panel_bytes` leads from one run of 64 channels to the next. Only V, whose sum runs over rows, needs it.
  static __device__ Operand at(uint32_t address, uint32_t panel_bytes = 16) {
    return {(address & 0x3FFFF) >> 4 | panel_bytes >> 4 << 16};
  }
  __device__ Operand operator+(uint32_t bytes) const { return {low + (bytes >> 4)}; }
  __device__ uint64_t descriptor() const { return uint64_t{0x40000040} << 32 | low; }
};

__device__ __forceinline__ void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ __forceinline__ void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kPending>
__device__ __forceinline__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// The compiler sees no link between a fence or a wait and the registers that it guards. This makes one.
template <int kCount>
__device__ __forceinline__ void pin(float (&registers)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(registers[i])::"memory");
}

template <int kCount>
__device__ __forceinline__ void pin(uint32_t (&registers)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+r"(registers[i])::"memory");
}

// Plain zeros would be stored by a memset, which keeps a large array out of registers.
template <int kCount>
__device__ __forceinline__ void clear(float (&registers)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("mov.b32 %0, 0;" : "=f"(registers[i]));
}

template <int kCount>
__device__ __forceinline__ void clear(uint32_t (&registers)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("mov.b32 %0, 0;" : "=r"(registers[i]));
}

#define RAPT_NAMES_8 "%0, %1, %2, %3, %4, %5, %6, %7"
#define RAPT_NAMES_32                                                    \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15" \
  ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define RAPT_NAMES_40 RAPT_NAMES_32 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define RAPT_NAMES_48 RAPT_NAMES_40 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define RAPT_NAMES_64 RAPT_NAMES_48 ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define RAPT_NAMES_128                                                                           \
  RAPT_NAMES_64                                                                                  \
  ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79"             \
  ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"             \
  ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111" \
  ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define RAPT_4(c, i) c(d[i]), c(d[i + 1]), c(d[i + 2]), c(d[i + 3])
#define RAPT_8(c, i) RAPT_4(c, i), RAPT_4(c, i + 4)
#define RAPT_32(c, i) RAPT_8(c, i), RAPT_8(c, i + 8), RAPT_8(c, i + 16), RAPT_8(c, i + 24)
#define RAPT_40(c, i) RAPT_32(c, i), RAPT_8(c, i + 32)
#define RAPT_48(c, i) RAPT_40(c, i), RAPT_8(c, i + 40)
#define RAPT_64(c, i) RAPT_32(c, i), RAPT_32(c, i + 32)
#define RAPT_128(c, i) RAPT_64(c, i), RAPT_64(c, i + 64)
#define RAPT_TYPED(type, n, count, constraint, rest, ...)                                                             \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type " {" RAPT_NAMES_##count "}, " rest ";" \
               : RAPT_##count(constraint, 0)                                                                          \
               : __VA_ARGS__)
#define RAPT_WGMMA(...)                     \
  if constexpr (kType == DType::kFloat16) { \
    RAPT_TYPED("f16", __VA_ARGS__);         \
  } else {                                  \
    RAPT_TYPED("bf16", __VA_ARGS__);        \
  }

// wgmma_scores is d = or += a b', with the sum running over b's columns; wgmma_values is d += a b, over its rows.
// The first operand is in shared memory, or in four registers.
#define RAPT_SHARED_BY_SHARED(name, over_rows, n, count, operands)                                               \
  template <DType kType, bool kAdds = true>                                                                      \
  __device__ __forceinline__ void name(float(&d)[count], Operand a, Operand b) {                                 \
    if constexpr (kAdds) {                                                                                       \
      RAPT_WGMMA(n, count, "+f", operands ", 1, 1, 1, 0, " #over_rows, "l"(a.descriptor()), "l"(b.descriptor())) \
    } else {                                                                                                     \
      RAPT_WGMMA(n, count, "=f", operands ", 0, 1, 1, 0, " #over_rows, "l"(a.descriptor()), "l"(b.descriptor())) \
    }                                                                                                            \
  }

#define RAPT_FRAGMENT "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b.descriptor())
#define RAPT_REGISTERS_BY_SHARED(name, over_rows, n, count, operands)                    \
  template <DType kType, bool kAdds = true>                                              \
  __device__ __forceinline__ void name(float(&d)[count], const uint32_t* a, Operand b) { \
    if constexpr (kAdds) {                                                               \
      RAPT_WGMMA(n, count, "+f", operands ", 1, 1, 1, " #over_rows, RAPT_FRAGMENT)       \
    } else {                                                                             \
      RAPT_WGMMA(n, count, "=f", operands ", 0, 1, 1, " #over_rows, RAPT_FRAGMENT)       \
    }                                                                                    \
  }

#define RAPT_E4M3(n, count, constraint, rest, ...)                                                            \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k32.f32.e4m3.e4m3 {" RAPT_NAMES_##count "}, " rest ";" \
               : RAPT_##count(constraint, 0)                                                                  \
               : __VA_ARGS__)
// Its sums keep fewer bits than float32: enough for a score, but not for a sum over keys.
#define RAPT_E4M3_SCORES(n, count, First, operands, ...)                                    \
  template <bool kAdds>                                                                     \
  __device__ __forceinline__ void wgmma_e4m3_scores(float(&d)[count], First a, Operand b) { \
    if constexpr (kAdds) {                                                                  \
      RAPT_E4M3(n, count, "+f", operands ", 1, 1, 1", __VA_ARGS__);                         \
    } else {                                                                                \
      RAPT_E4M3(n, count, "=f", operands ", 0, 1, 1", __VA_ARGS__);                         \
    }                                                                                       \
  }
#define RAPT_DESCRIPTORS "l"(a.descriptor()), "l"(b.descriptor())

RAPT_E4M3_SCORES(64, 32, const uint32_t*, "{%32, %33, %34, %35}, %36", RAPT_FRAGMENT)
RAPT_E4M3_SCORES(64, 32, Operand, "%32, %33", RAPT_DESCRIPTORS)
RAPT_E4M3_SCORES(80, 40, Operand, "%40, %41", RAPT_DESCRIPTORS)
RAPT_E4M3_SCORES(96, 48, Operand, "%48, %49", RAPT_DESCRIPTORS)
RAPT_E4M3_SCORES(128, 64, Operand, "%64, %65", RAPT_DESCRIPTORS)
RAPT_SHARED_BY_SHARED(wgmma_scores, 0, 64, 32, "%32, %33")
RAPT_SHARED_BY_SHARED(wgmma_scores, 0, 80, 40, "%40, %41")
RAPT_SHARED_BY_SHARED(wgmma_scores, 0, 96, 48, "%48, %49")
RAPT_SHARED_BY_SHARED(wgmma_scores, 0, 128, 64, "%64, %65")
RAPT_SHARED_BY_SHARED(wgmma_values, 1, 128, 64, "%64, %65")
RAPT_REGISTERS_BY_SHARED(wgmma_scores, 0, 16, 8, "{%8, %9, %10, %11}, %12")
RAPT_REGISTERS_BY_SHARED(wgmma_scores, 0, 64, 32, "{%32, %33, %34, %35}, %36")
RAPT_REGISTERS_BY_SHARED(wgmma_scores, 0, 128, 64, "{%64, %65, %66, %67}, %68")
RAPT_REGISTERS_BY_SHARED(wgmma_values, 1, 64, 32, "{%32, %33, %34, %35}, %36")
RAPT_REGISTERS_BY_SHARED(wgmma_values, 1, 80, 40, "{%40, %41, %42, %43}, %44")
RAPT_REGISTERS_BY_SHARED(wgmma_values, 1, 96, 48, "{%48, %49, %50, %51}, %52")
RAPT_REGISTERS_BY_SHARED(wgmma_values, 1, 128, 64, "{%64, %65, %66, %67}, %68")
RAPT_REGISTERS_BY_SHARED(wgmma_values, 1, 256, 128, "{%128, %129, %130, %131}, %132")

// Over 32 bytes of Q and K, in the queries' type.
template <class C, bool kAdds = true, int kCount, class Queries>
__device__ __forceinline__ void wgmma_scores_of(float (&s)[kCount], Queries q, Operand k) {
  if constexpr (C::kHasFp8Queries) {
    wgmma_e4m3_scores<kAdds>(s, q, k);
  } else {
    wgmma_scores<C::kType, kAdds>(s, q, k);
  }
}

}  // namespace rapt::gpu::ptx
