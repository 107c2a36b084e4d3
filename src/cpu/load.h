// From stored rows of any type to rows of floats.
#pragma once

#ifdef __F16C__
#include <immintrin.h>
#endif

#include "core/key_lists.h"
#include "core/score.h"
#include "cpu/kernel.h"
#include "cpu/matmul.h"
#include "cpu/simd.h"

namespace rapt::cpu::RAPT_ISA {

using Halves = std::uint16_t __attribute__((vector_size(2 * kLanes)));
using Shorts = std::int16_t __attribute__((vector_size(2 * kLanes)));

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
    // The sign also lands in float16's top exponent bit. This clears it there, but sets it for the NaN code, the
    // only one that carries so far.
    const auto shifted = core::bits_as<Halves>(load_extended<Shorts, std::int8_t>(from, Lanes{})) << 7;
    return from_float16(shifted ^ ((shifted + 0x80) & 0x4000)) * 256;
  }
}

template <DType kType>
void widen_as(const char* from, int count, float* to) {
  constexpr std::ptrdiff_t kSize = core::size_of(kType);
  int index = 0;
  for (; index + kLineFloats <= count; index += kLineFloats) {
#pragma GCC unroll 4
    for (int lane = 0; lane < kLineFloats; lane += kLanes) {
      store(to + index + lane, load_as_floats<kType>(from + (index + lane) * kSize));
    }
  }
#pragma GCC unroll 1
  for (; index < count; ++index) to[index] = core::load_number(from, kType, index);
}

// Fills `rows` rows of `to` from the addresses that row_at(0), row_at(1) and so on give.
template <class RowAt>
void widen_rows(RowAt row_at, DType type, int rows, int dim, Matrix to) {
  const auto widen_all = [=](auto known_type) {
    for (int row = 0; row < rows; ++row) widen_as<known_type>(row_at(row), dim, to.row(row));
  };
  switch (type) {
    case DType::kBFloat16:
      return widen_all(std::integral_constant<DType, DType::kBFloat16>{});
    case DType::kFloat16:
      return widen_all(std::integral_constant<DType, DType::kFloat16>{});
    case DType::kE4M3:
      return widen_all(std::integral_constant<DType, DType::kE4M3>{});
    case DType::kE5M2:
      return widen_all(std::integral_constant<DType, DType::kE5M2>{});
    default:
      return widen_all(std::integral_constant<DType, DType::kFloat32>{});
  }
}

[[gnu::noinline, gnu::flatten]] inline void widen(const char* from, DType type, int count, float* to) {
  widen_rows([=](int) { return from; }, type, 1, count, {to, 0});
}

// One head's row at each place.
[[gnu::noinline, gnu::flatten]] inline void gather(const core::RowsView& view, int head, const core::KeyPlace* places,
                                                   DType type, int rows, int dim, Matrix to) {
  widen_rows([=](int row) { return view.row(places[row], head); }, type, rows, dim, to);
}

inline Floats rounded_to_bfloat16(Floats x) {
  const auto bits = core::bits_as<Words>(x);
  const auto rounded = core::bits_as<Floats>((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000);
  return (bits & 0x7FFFFFFF) > 0x7F800000 ? x : rounded;
}

// The first `dim` channels of a record, which are at least its codes.
[[gnu::noinline, gnu::flatten]] inline void unpack(const core::Record& record, const char* row, const char* scales,
                                                   int dim, float* to) {
  for (int channel = 0; channel < record.codes; channel += kLanes)
    store(to + channel,
          rounded_to_bfloat16(load_as_floats<DType::kE4M3>(row + channel) * record.scale(scales, channel)));
  widen(row + record.wide_offset, DType::kBFloat16, dim - record.codes, to + record.codes);
}

inline void zero_padding(Matrix matrix, int rows, int dim) {
  if (dim == matrix.stride) return;
  for (int row = 0; row < rows; ++row) std::memset(matrix.row(row) + dim, 0, sizeof(float) * (matrix.stride - dim));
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

[[gnu::noinline, gnu::flatten]] inline void rotate(float* row, int dim, const double* frequencies, int position) {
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
        problem_(pass.problem),
        has_lists_(problem_.dims.listed_keys > 0),
        is_fresh_(!has_lists_ && pass.keys.begin >= pass.item.request.cached_count),
        kv_type_(is_fresh_ ? problem_.dims.dtype : problem_.dims.kv_dtype),
        tail_dim_(problem_.dims.head_dim - problem_.main_dim) {
    locate_block(pass.keys.begin);
  }

  void query(int token, int head, Matrix to) const {
    const int row = pass_.item.request.q_begin + token;
    widen(problem_.q.row(row, head), problem_.dims.dtype, problem_.main_dim, to.data);
    if (tail_dim_ > 0)
      widen(problem_.q_tail.row(row, head), problem_.dims.dtype, tail_dim_, to.data + problem_.main_dim);
    finish_rows(to, 1, pass_.item.request.position(token));
  }

  // The calls below take keys of one block, which must be one of the last two located.
  void locate_block(int first) {
    if (has_lists_) return locate_listed(first);
    const core::Request request = pass_.item.request;
    const core::Lookup lookup = pass_.lookup;
    core::KeyPlace* places = &places_[ring_index(first)];
    for (int key = first, end = core::lesser(first + kBlockKeys, pass_.keys.end); key < end; ++key) {
      places[key - first] = is_fresh_ ? core::KeyPlace{request.fresh_begin + key - request.cached_count, 0}
                                      : core::locate_key(lookup, request.page_begin, key);
    }
  }

  bool has_key(int place) const { return !has_lists_ || places_[ring_index(place)].slot != core::Pick::kNone; }

  void keys(core::KeyRange keys, Matrix to) const {
    const bool is_packed = static_cast<bool>(problem_.sparse.record);
    read(&core::SourceView::k, keys, is_packed ? problem_.dims.head_dim : problem_.main_dim, to);
    if (tail_dim_ > 0 && !is_packed) read(&core::SourceView::k_tail, keys, tail_dim_, to.from(0, problem_.main_dim));
    finish_rows(to, keys.size(), keys.begin);
  }

  void values(core::KeyRange keys, Matrix to) const {
    read(&core::SourceView::v, keys, problem_.dims.v_dim, to);
    zero_padding(to, keys.size(), problem_.dims.v_dim);
  }

  // The hardware cannot guess where the next page, or even the next slot's row for this head, begins.
  void prefetch_keys(core::KeyRange keys) const {
    prefetch(&core::SourceView::k, keys, problem_.main_dim);
    if (tail_dim_ > 0 && !problem_.sparse.record) prefetch(&core::SourceView::k_tail, keys, tail_dim_);
  }

  void prefetch_values(core::KeyRange keys) const { prefetch(&core::SourceView::v, keys, problem_.dims.v_dim); }

 private:
  using Rows = core::RowsView core::SourceView::*;

  unsigned ring_index(int key) const { return static_cast<unsigned>(key - pass_.keys.begin) % (2 * kBlockKeys); }

  core::ItemLists<> lists() const { return {problem_, pass_.lookup, pass_.item}; }
  const core::SourceView& source_of(int key) const {
    return has_lists_ ? lists().source(key < problem_.sparse.first_places ? 0 : 1) : pass_.source;
  }
  const char* row_of(Rows rows, int key) const {
    return (source_of(key).*rows).row(places_[ring_index(key)], pass_.item.kv_head);
  }

  // The lists have been checked.
  void locate_listed(int first) {
    const auto own = lists();
    const core::ListLengths lengths = own.lengths();
    for (int place = first; place < core::lesser(first + kBlockKeys, pass_.keys.end); ++place)
      places_[ring_index(place)] = own.pick(place, own.fetch(place), lengths).place();
  }

  void read(Rows rows, core::KeyRange keys, int dim, Matrix to) const {
    if (!has_lists_)
      return gather(pass_.source.*rows, pass_.item.kv_head, &places_[ring_index(keys.begin)], kv_type_, keys.size(),
                    dim, to);
    for (int key = keys.begin; key < keys.end; ++key) {
      float* row = to.row(key - keys.begin);
      if (!has_key(key)) {
        std::memset(row, 0, sizeof(float) * dim);
      } else if (problem_.sparse.record) {
        unpack(problem_.sparse.record, row_of(rows, key), row_of(&core::SourceView::k_tail, key), dim, row);
      } else {
        widen(row_of(rows, key), kv_type_, dim, row);
      }
    }
  }

  void prefetch(Rows rows, core::KeyRange keys, int dim) const {
    const int bytes = dim * core::size_of(kv_type_);
    for (int key = keys.begin; key < core::lesser(keys.end, pass_.keys.end); ++key) {
      if (!has_key(key)) continue;
      const char* row = row_of(rows, key);
      const auto skew = static_cast<int>(reinterpret_cast<std::uintptr_t>(row) % kLineBytes);
      for (int offset = -skew; offset < bytes; offset += kLineBytes) __builtin_prefetch(row + offset, 0, 2);
    }
    asm volatile("");  // GCC drops calls of a function that only prefetches, as being without effect
  }

  void finish_rows(Matrix matrix, int rows, int first_position) const {
    zero_padding(matrix, rows, problem_.dims.head_dim);
    if (!problem_.score.has_rope) return;
    for (int row = 0; row < rows; ++row) {
      rotate(matrix.row(row), problem_.dims.head_dim, pass_.rope_frequencies, first_position + row);
    }
  }

  const Pass& pass_;
  const core::Problem& problem_;
  bool has_lists_;
  bool is_fresh_;
  DType kv_type_;
  int tail_dim_;
  std::array<core::KeyPlace, 2 * kBlockKeys> places_;
};

}  // namespace rapt::cpu::RAPT_ISA
