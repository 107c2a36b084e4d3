// Vectors of the width that this build is for, and the functions of them that attention needs.
#pragma once

#include <array>
#include <cstdint>
#include <cstring>
#include <utility>

#include "core/number.h"

namespace rapt::cpu::RAPT_ISA {

#if defined(__AVX512F__)
inline constexpr int kLanes = 16;
#elif defined(__AVX2__)
inline constexpr int kLanes = 8;
#else
inline constexpr int kLanes = 4;
#endif

#if defined(__AVX512F__) || defined(__aarch64__)
inline constexpr int kRegisters = 32;
#else
inline constexpr int kRegisters = 16;
#endif

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = std::int32_t __attribute__((vector_size(4 * kLanes)));
using Words = std::uint32_t __attribute__((vector_size(4 * kLanes)));

template <class Vector = Floats>
Vector load(const void* from) {
  Vector vector;
  std::memcpy(&vector, from, sizeof vector);
  return vector;
}

inline void store(float* to, Floats vector) { std::memcpy(to, &vector, sizeof vector); }

// Subtracting zero keeps every value, so it compiles to nothing. Adding it would change -0.
inline Floats splat(float x) { return x - Floats{}; }

using Lanes = std::make_integer_sequence<int, kLanes>;

inline Ints lane_numbers() {
  return []<int... kLane>(std::integer_sequence<int, kLane...>) { return Ints{kLane...}; }
  (Lanes{});
}

// Swaps a's lanes whose number has bit `kBit` set with b's whose number has it clear: one step of a transposition.
template <int kBit, int... kLane>
void exchange(Floats& a, Floats& b, std::integer_sequence<int, kLane...>) {
  const Floats low = __builtin_shufflevector(a, b, ((kLane & kBit) != 0 ? kLanes + kLane - kBit : kLane)...);
  b = __builtin_shufflevector(a, b, ((kLane & kBit) != 0 ? kLanes + kLane : kLane + kBit)...);
  a = low;
}

using Square = std::array<Floats, kLanes>;

template <int kBit = kLanes / 2>
void transpose(Square& square) {
#pragma GCC unroll 16
  for (int row = 0; row < kLanes; ++row) {
    if ((row & kBit) == 0) exchange<kBit>(square[row], square[row + kBit], Lanes{});
  }
  if constexpr (kBit > 1) transpose<kBit / 2>(square);
}

// Lane i is the sum of row i. Destroys the square.
template <int kBit = kLanes / 2>
Floats sum_each_row(Square& square) {
#pragma GCC unroll 16
  for (int row = 0; row < kBit; ++row) {
    exchange<kBit>(square[row], square[row + kBit], Lanes{});
    square[row] += square[row + kBit];
  }
  if constexpr (kBit > 1) return sum_each_row<kBit / 2>(square);
  return square[0];
}

template <int kBit = kLanes / 2, class Combine>
float reduce(Floats x, Combine combine) {
  Floats other = x;
  exchange<kBit>(x, other, Lanes{});
  x = combine(x, other);
  if constexpr (kBit > 1) return reduce<kBit / 2>(x, combine);
  return x[0];
}

// Gives `b` where either is NaN.
inline Floats larger(Floats a, Floats b) { return a > b ? a : b; }

inline float largest_lane(Floats x) {
  return reduce(x, [](Floats a, Floats b) { return larger(a, b); });
}

inline float sum_of_lanes(Floats x) {
  return reduce(x, [](Floats a, Floats b) { return a + b; });
}

// The coefficient of x^power in the series of exp(rate * x).
constexpr float exp_coefficient(double rate, int power) {
  double coefficient = 1;
  for (int factor = 1; factor <= power; ++factor) coefficient *= rate / factor;
  return static_cast<float>(coefficient);
}

// 2^x = whole * (1 + excess), for x from -126 to 0.
struct Power {
  Floats whole;
  Floats excess;

  static Power of(Floats x) {
    // The sum's low bits are the biased exponent of the nearest whole power.
    constexpr float kRounder = 0x1.8p23F + 127;
    const Floats rounded = x + kRounder;
    const Floats fraction = x - (rounded - kRounder);
    return {core::bits_as<Floats>(core::bits_as<Words>(rounded) << 23), series<1>(fraction)};
  }

  template <int kPower>
  static Floats series(Floats x) {
    constexpr float kCoefficient = exp_coefficient(core::kLn2, kPower);
    if constexpr (kPower < 7) return x * (kCoefficient + series<kPower + 1>(x));
    return x * kCoefficient;
  }
};

// For x <= 0 or NaN. Results near the subnormal range become zero, since some processors are very slow there.
inline Floats power_of_two(Floats x) {
  const Power power = Power::of(x);
  return x < -120 ? Floats{} : power.whole * power.excess + power.whole;
}

// By way of exp(-2|x|) - 1, which keeps the relative error small near zero, where a soft cap magnifies it.
inline Floats tanh(Floats x) {
  const Words sign = core::bits_as<Words>(x) & 0x80000000U;
  const auto magnitude = core::bits_as<Floats>(core::bits_as<Words>(x) ^ sign);
  const Power power = Power::of(larger(splat(-60), magnitude * (-2 * core::kLog2E)));
  const Floats less_one = power.whole * power.excess + (power.whole - 1);
  return core::bits_as<Floats>(core::bits_as<Words>(less_one / (-2 - less_one)) ^ sign);
}

}  // namespace rapt::cpu::RAPT_ISA
