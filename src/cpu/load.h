// From stored rows of any type to rows of floats.
#pragma once

#ifdef __F16C__
#include <immintrin.h>
#endif

#include "core/score.h"
#include "cpu/kernel.h"
#include "cpu/simd.h"

namespace rapt::cpu::RAPT_ISA {

using Halves = std::uint16_t __attribute__((vector_size(2 * kLanes)));

// Compilers turn this into one widening load, which they do not for __builtin_convertvector.
template <class Vector, class Element, int... kLane>
Vector load_extended(const char* from, std::integer_sequence<int, kLane...>) {
  return Vector{load<Element>(from + kLane * sizeof(Element))...};
}

inline Floats from_float16(Halves codes) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(0xFFFF, core::bits_as<__m256i>(codes));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(core::bits_as<__m128i>(codes));
#else
  const Words wide = __builtin_convertvector(codes, Words);
  const Words shifted = (wide & 0x7FFF) << 13;
  const auto finite = core::bits_as<Words>(core::bits_as<Floats>(shifted) * 0x1p112F);
  return core::bits_as<Floats>((shifted >= 0x0F800000 ? shifted | 0x7F800000 : finite) | (wide & 0x8000) << 16);
#endif
}

template <DType kType>
Floats load_as_floats(const char* from) {
  if constexpr (kType == DType::kFloat32) {
    return load(from);
  } else if constexpr (kType == DType::kBFloat16) {
    return core::bits_as<Floats>(load_extended<Words, std::uint16_t>(from, Lanes{}) << 16);
  } else if constexpr (kType == DType::kFloat16) {
    return from_float16(load<Halves>(from));
  } else if constexpr (kType == DType::kE5M2) {
    return from_float16(load_extended<Halves, std::uint8_t>(from, Lanes{}) << 8);
  } else {
    // Only the NaN code carries into float16's top exponent bit, which makes it NaN there too.
    const Halves codes = load_extended<Halves, std::uint8_t>(from, Lanes{});
    const Halves magnitude = (codes & 0x7F) << 7;
    return from_float16((codes & 0x80) << 8 | magnitude | ((magnitude + 0x80) & 0x4000)) * 256;
  }
}

template <DType kType>
void widen_as(const char* from, int count, float* to) {
  int index = 0;
#pragma GCC unroll 4
  for (; index + kLanes <= count; index += kLanes) {
    store(to + index, load_as_floats<kType>(from + std::ptrdiff_t{index} * core::size_of(kType)));
  }
  for (; index < count; ++index) to[index] = core::load_number(from, kType, index);
}

inline void widen(const char* from, DType type, int count, float* to) {
  switch (type) {
    case DType::kBFloat16:
      return widen_as<DType::kBFloat16>(from, count, to);
    case DType::kFloat16:
      return widen_as<DType::kFloat16>(from, count, to);
    case DType::kE4M3:
      return widen_as<DType::kE4M3>(from, count, to);
    case DType::kE5M2:
      return widen_as<DType::kE5M2>(from, count, to);
    default:
      return widen_as<DType::kFloat32>(from, count, to);
  }
}

inline void zero_padding(float* row, int dim) {
  for (int channel = dim; channel < padded(dim); ++channel) row[channel] = 0;
}

// Into L2. The hardware cannot guess where the next page, or even the next slot's row for this head, begins.
inline void prefetch(const char* row, int bytes) {
  for (int offset = 0; offset < bytes; offset += kLineBytes) __builtin_prefetch(row + offset, 0, 2);
  __builtin_prefetch(row + bytes - 1, 0, 2);
}

// For -1/4 to 1/4 of a turn.
inline float sine_of_turns(float turns) {
  const float angle = turns * 6.283185307179586F;
  float series = 1;
#pragma GCC unroll 6
  for (int power = 13; power > 1; power -= 2) {
    series = 1 - series * (angle * angle) * (1 / static_cast<float>(power * (power - 1)));
  }
  return angle * series;
}

inline void rotate(float* row, int dim, const double* frequencies, int position) {
  const int pairs = dim / 2;
#pragma omp simd
  for (int pair = 0; pair < pairs; ++pair) {
    const float turns = core::rope_turns(frequencies[pair], position);
    const float sine = sine_of_turns(copysignf(core::lesser(fabsf(turns), 0.5F - fabsf(turns)), turns));
    const float cosine = sine_of_turns(0.25F - fabsf(turns));
    const float first = row[pair];
    const float second = row[pair + pairs];
    row[pair] = first * cosine - second * sine;
    row[pair + pairs] = second * cosine + first * sine;
  }
}

// A pass's rows of Q, K and V as padded floats, with tails joined and RoPE applied.
class Loader {
 public:
  explicit Loader(const Pass& pass)
      : pass_(pass),
        is_fresh_(pass.keys.begin >= pass.item.request.cached_count),
        kv_type_(is_fresh_ ? pass.problem.dims.dtype : pass.problem.dims.kv_dtype) {}

  void query(int token, int head, float* to) const {
    const core::Problem& problem = pass_.problem;
    const core::Request& request = pass_.item.request;
    join(problem.q, problem.q_tail, {request.q_begin + token, 0}, head, problem.dims.dtype, to);
    if (problem.score.has_rope) rotate(to, problem.dims.head_dim, pass_.rope_frequencies, request.position(token));
  }

  // A block's keys are loaded and then its values, so each prefetches what is needed half a block of work later.
  void key(int key, float* to) const {
    const core::Problem& problem = pass_.problem;
    const core::KeyPlace place = locate(key);
    prefetch_row(pass_.source.v, place, problem.dims.v_dim);
    join(pass_.source.k, pass_.source.k_tail, place, pass_.item.kv_head, kv_type_, to);
    if (problem.score.has_rope) rotate(to, problem.dims.head_dim, pass_.rope_frequencies, key);
  }

  void value(int key, float* to) const {
    const core::Problem& problem = pass_.problem;
    if (key + kBlockKeys < pass_.keys.end) {
      const core::KeyPlace ahead = locate(key + kBlockKeys);
      prefetch_row(pass_.source.k, ahead, problem.main_dim);
      if (tail_dim() > 0) prefetch_row(pass_.source.k_tail, ahead, tail_dim());
    }
    widen(pass_.source.v.row(locate(key), pass_.item.kv_head), kv_type_, problem.dims.v_dim, to);
    zero_padding(to, problem.dims.v_dim);
  }

 private:
  int tail_dim() const { return pass_.problem.dims.head_dim - pass_.problem.main_dim; }

  core::KeyPlace locate(int key) const {
    const core::Request& request = pass_.item.request;
    if (is_fresh_) return {request.fresh_begin + key - request.cached_count, 0};
    return core::locate_key(pass_.lookup, request.page_begin, key);
  }

  void prefetch_row(const core::RowsView& rows, core::KeyPlace place, int dim) const {
    prefetch(rows.row(place, pass_.item.kv_head), dim * core::size_of(kv_type_));
  }

  void join(const core::RowsView& main, const core::RowsView& tail, core::KeyPlace place, int head, DType type,
            float* to) const {
    const int main_dim = pass_.problem.main_dim;
    widen(main.row(place, head), type, main_dim, to);
    if (tail_dim() > 0) widen(tail.row(place, head), type, tail_dim(), to + main_dim);
    zero_padding(to, pass_.problem.dims.head_dim);
  }

  const Pass& pass_;
  bool is_fresh_;
  DType kv_type_;
};

}  // namespace rapt::cpu::RAPT_ISA
