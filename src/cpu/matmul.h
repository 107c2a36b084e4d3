// The matrix products, on floats that are already in cache.
#pragma once

#include <cstddef>

#include "cpu/simd.h"

namespace rapt::cpu::RAPT_ISA {

struct Matrix {
  float* data;
  std::ptrdiff_t stride;

  float* row(int index) const { return data + index * stride; }
  Matrix from(int first_row, int first_column = 0) const { return {row(first_row) + first_column, stride}; }
};

// A strip of this many rows by this many vectors takes three quarters of the registers.
inline constexpr int kStripRows = 6;
inline constexpr int kStripVectors = kRegisters / 8;

enum class Write : std::uint8_t { kAssign, kAdd };

// Sums start from zero even when they are added to C, so that small terms never meet a large total one by one.
template <Write kWrite, int kRows, int kVectors>
void multiply_in_registers(Matrix a, Matrix b, Matrix c, int depth) {
  std::array<std::array<Floats, kVectors>, kRows> sums{};
#pragma GCC unroll 2
  for (int inner = 0; inner < depth; ++inner) {
#pragma GCC unroll 8
    for (int row = 0; row < kRows; ++row) {
#pragma GCC unroll 8
      for (int vector = 0; vector < kVectors; ++vector) {
        sums[row][vector] += a.row(row)[inner] * load(b.from(inner, vector * kLanes).data);
      }
    }
  }
#pragma GCC unroll 8
  for (int row = 0; row < kRows; ++row) {
#pragma GCC unroll 8
    for (int vector = 0; vector < kVectors; ++vector) {
      float* to = c.from(row, vector * kLanes).data;
      store(to, kWrite == Write::kAdd ? load(to) + sums[row][vector] : sums[row][vector]);
    }
  }
}

// A [rows, depth] times B [depth, columns], for at most kStripRows rows. Columns are rounded up to whole vectors.
template <Write kWrite, int kRows = kStripRows>
[[gnu::noinline, gnu::flatten]] void multiply_strip(Matrix a, Matrix b, Matrix c, int rows, int depth, int columns) {
  if constexpr (kRows > 1) {
    if (rows < kRows) return multiply_strip<kWrite, kRows - 1>(a, b, c, rows, depth, columns);
  }
  constexpr int kVectors = kRows > 2 ? kStripVectors : 4;
  int column = 0;
  for (; column + (kVectors - 1) * kLanes < columns; column += kVectors * kLanes) {
    multiply_in_registers<kWrite, kRows, kVectors>(a, b.from(0, column), c.from(0, column), depth);
  }
  for (; column < columns; column += kLanes) {
    multiply_in_registers<kWrite, kRows, 1>(a, b.from(0, column), c.from(0, column), depth);
  }
}

// Lane i is the dot product of `a` with row i of B.
inline Floats dot_with_rows(const float* a, Matrix b, int depth) {
  constexpr int kAtOnce = core::lesser(kLanes, 8);  // more would run out of address registers
  Square sums{};
#pragma GCC unroll 2
  for (int first = 0; first < kLanes; first += kAtOnce) {
    for (int inner = 0; inner < depth; inner += kLanes) {
#pragma GCC unroll 8
      for (int row = first; row < first + kAtOnce; ++row) sums[row] += load(a + inner) * load(b.row(row) + inner);
    }
  }
  return sum_each_row(sums);
}

// Turns kLanes rows into as many columns.
inline void transpose_rows(Matrix from, Matrix to, int columns) {
  for (int column = 0; column < columns; column += kLanes) {
    Square square;
#pragma GCC unroll 16
    for (int row = 0; row < kLanes; ++row) square[row] = load(from.row(row) + column);
    transpose(square);
#pragma GCC unroll 16
    for (int row = 0; row < kLanes; ++row) store(to.row(column + row), square[row]);
  }
}

}  // namespace rapt::cpu::RAPT_ISA
