// What lets one definition serve the CPU back end and the kernels.
#pragma once

#include <cstdint>
#include <limits>

#ifdef __CUDACC__
#define RAPT_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define RAPT_HOST_DEVICE inline
#endif

#ifdef __CUDA_ARCH__
#define RAPT_ROLLED _Pragma("unroll 1")
#else
#define RAPT_ROLLED
#endif

namespace rapt::core {

using std::int64_t;
using std::uint32_t;
using std::uint64_t;
using std::uint8_t;

inline constexpr float kInfinity = std::numeric_limits<float>::infinity();
inline constexpr float kNaN = std::numeric_limits<float>::quiet_NaN();
inline constexpr float kLog2E = 1.4426950408889634F;
inline constexpr float kLn2 = 0.6931471805599453F;

// std::min and its kin are host functions.
template <class T>
RAPT_HOST_DEVICE constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}

template <class T>
RAPT_HOST_DEVICE constexpr T greater(T a, T b) {
  return a < b ? b : a;
}

template <class T>
RAPT_HOST_DEVICE constexpr T clamped(T x, T low, T high) {
  return lesser(greater(x, low), high);
}

template <class T>
RAPT_HOST_DEVICE constexpr T ceil_div(T a, T b) {
  return (a + b - 1) / b;
}

template <class T>
RAPT_HOST_DEVICE constexpr T round_up(T a, T multiple) {
  return ceil_div(a, multiple) * multiple;
}

// Divides numbers from 0 to 2^31 - 1 with one multiplication, where the GPU's division takes some 25 instructions.
struct Divisor {
  int value;
  uint32_t multiplier;
  int shift;

  static constexpr Divisor of(int value) {
    int shift = 31;
    while ((int64_t{1} << (shift - 31)) < value) ++shift;
    return {value, static_cast<uint32_t>(ceil_div<uint64_t>(uint64_t{1} << shift, value)), shift};
  }

  RAPT_HOST_DEVICE int quotient(int n) const {
    return static_cast<int>(uint64_t{static_cast<uint32_t>(n)} * multiplier >> shift);
  }
  RAPT_HOST_DEVICE int remainder(int n) const { return n - quotient(n) * value; }
  RAPT_HOST_DEVICE int quotient_up(int n) const { return quotient(n + value - 1); }
};

}  // namespace rapt::core
