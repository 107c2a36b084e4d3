// The norm and the rotary embedding of a head, on its way to a tensor or a cache.
//
// A head is cut into pieces of 16 channels that each hold whole pairs, so a piece can be changed in place. Every
// rounding is spelled out, which gives all paths of a device the same bits.
#pragma once

#include "core/append_problem.h"

namespace rapt::core {

inline constexpr int kRunChannels = 8;
inline constexpr int kPieceChannels = 2 * kRunChannels;

using PieceValues = float[kPieceChannels];
using Angles = float[kRunChannels];  // the cosines or the sines of a piece's pairs

struct Run {
  int first;
  int count;
};

struct Piece {
  Run runs[2];
  Run pairs;  // columns of the table; none unless the piece is rotated
};

// Which channels of a head are rotated, and with which.
struct Pairing {
  int first_channel;
  int pairs;
  bool is_interleaved;
};

struct RotaryTable {
  RowsView cos;  // a row per position
  RowsView sin;
  int64_t size;
  IndexArray positions;
  DType dtype;

  RAPT_HOST_DEVICE bool has(int64_t position) const { return 0 <= position && position < size; }
};

struct NormView {
  const char* weight;  // or null
  DType dtype;
  float epsilon;
  bool is_on;

  RAPT_HOST_DEVICE float factor(float sum_of_squares, int dim) const {
    return 1 / sqrtf(sum_of_squares / static_cast<float>(dim) + epsilon);
  }
};

// Q, K or V.
struct RotationSide : AppendSide {
  RowsView copy;  // if it has data, takes the result as it is, by rows
  NormView norm;
  Pairing pairing;
  DType to_dtype;
  int heads;
  bool is_cached;  // `to` is a cache, and not a tensor of rows

  RAPT_HOST_DEVICE int rotated_pieces() const { return ceil_div(pairing.pairs, kRunChannels); }
  RAPT_HOST_DEVICE int leading_pieces() const { return ceil_div(pairing.first_channel, kPieceChannels); }
  RAPT_HOST_DEVICE int end_of_pairs() const { return pairing.first_channel + 2 * pairing.pairs; }
  RAPT_HOST_DEVICE int pieces() const {
    return rotated_pieces() + leading_pieces() + ceil_div(dim - end_of_pairs(), kPieceChannels);
  }

  // Past the last, one without channels.
  RAPT_HOST_DEVICE Piece piece(int nth) const {
    const auto run = [](int first, int end) { return Run{first, clamped(end - first, 0, kRunChannels)}; };
    const Run pairs = run(nth * kRunChannels, pairing.pairs);
    int first = (nth - rotated_pieces()) * kPieceChannels, end = pairing.first_channel;
    if (pairs.count > 0) {
      first = pairing.first_channel + (pairing.is_interleaved ? 2 : 1) * pairs.first, end = end_of_pairs();
      if (!pairing.is_interleaved) return {{{first, pairs.count}, {first + pairing.pairs, pairs.count}}, pairs};
    } else if (first >= end) {
      first += end_of_pairs() - leading_pieces() * kPieceChannels, end = dim;
    }
    return {{run(first, end), run(first + kRunChannels, end)}, pairs};
  }
};

struct RotationProblem {
  enum Side { kQueries, kKeys, kValues, kSides };

  RotationSide sides[kSides];  // without a cache, the last two have no heads
  RotaryTable table;
  Placing placing;
  DType dtype;
  int rows;

  RAPT_HOST_DEVICE Destination destination_of(const RotationSide& side, int row) const {
    if (!side.is_cached) return {{row, 0}, true, {}};
    return row < placing.rows ? find_destination(placing, row) : Destination{};
  }

  // The side that reports a row's fault: it knows whether the row is padding, whose position may be anything.
  RAPT_HOST_DEVICE Side reporting_side() const { return sides[kKeys].heads > 0 ? kKeys : kQueries; }

  RAPT_HOST_DEVICE Fault fault_of(int row, const Destination& destination, int64_t position) const {
    const bool is_outside = table.positions && destination.is_written && !table.has(position);
    return is_outside ? Fault::of(FaultKind::kRotaryPosition, row, position) : destination.fault;
  }

  RAPT_HOST_DEVICE int64_t position_of(int row) const { return table.positions ? table.positions[row] : 0; }
};

RAPT_HOST_DEVICE float sum_of_squares(const PieceValues& x) {
  float sum = 0;
  for (const float value : x) sum = fmaf(value, value, sum);
  return sum;
}

RAPT_HOST_DEVICE void rotate_piece(PieceValues& x, const Angles& cos, const Angles& sin, bool is_interleaved) {
  const auto turn = [&](float& a, float& b, int pair) {
    const float turned = fmaf(a, cos[pair], -(b * sin[pair]));
    b = fmaf(b, cos[pair], a * sin[pair]), a = turned;
  };
  if (is_interleaved) {
    for (int pair = 0, even = 0; pair < kRunChannels; ++pair, even += 2) turn(x[even], x[even + 1], pair);
  } else {
    for (int pair = 0; pair < kRunChannels; ++pair) turn(x[pair], x[kRunChannels + pair], pair);
  }
}

// The rest takes an element at a time, so any type, size and address will do.

// Calls visit(index in the piece, channel).
template <class Visit>
RAPT_HOST_DEVICE void for_each_channel(const Piece& piece, Visit visit) {
  for (int index = 0; index < kPieceChannels; ++index) {
    const Run& run = piece.runs[index / kRunChannels];
    if (index % kRunChannels < run.count) visit(index, run.first + index % kRunChannels);
  }
}

RAPT_HOST_DEVICE void load_piece(PieceValues& x, const Piece& piece, const char* row, DType dtype) {
  for (float& value : x) value = 0;
  for_each_channel(piece, [&](int index, int channel) { x[index] = load_wide_number(row, dtype, channel); });
}

// The pieces' sums are added as the lanes of a warp add theirs.
RAPT_HOST_DEVICE float norm_factor(const RotationSide& side, const char* row, DType dtype) {
  float sums[kMaxDim / kPieceChannels + 3] = {};
  const int pieces = side.pieces();
  for (int nth = 0; nth < pieces; ++nth) {
    PieceValues x;
    load_piece(x, side.piece(nth), row, dtype);
    sums[nth] = sum_of_squares(x);
  }
  for (int apart = 1; apart < pieces; apart *= 2) {
    for (int nth = 0; nth + apart < pieces; nth += 2 * apart) sums[nth] += sums[nth + apart];
  }
  return side.norm.factor(sums[0], side.dim);
}

// A position outside the table gives NaN.
RAPT_HOST_DEVICE void load_angles(Angles& angles, const RotaryTable& table, const RowsView& rows, int64_t position,
                                  Run pairs) {
  for (int nth = 0; nth < kRunChannels; ++nth) {
    const bool is_there = table.has(position) && nth < pairs.count;
    angles[nth] = is_there ? load_wide_number(rows.row(position, 0), table.dtype, pairs.first + nth) : kNaN;
  }
}

RAPT_HOST_DEVICE void rotate_head(const RotationProblem& problem, const RotationSide& side, int row, int head,
                                  const Destination& destination) {
  const char* from = side.from.row(row, head);
  const NormView& norm = side.norm;
  const float factor = norm.is_on ? norm_factor(side, from, problem.dtype) : 1, scale = side.scale.at(0, head);
  const int64_t position = problem.position_of(row);
  for (int nth = 0; nth < side.pieces(); ++nth) {
    const Piece piece = side.piece(nth);
    PieceValues x;
    load_piece(x, piece, from, problem.dtype);
    for_each_channel(piece, [&](int index, int channel) {
      x[index] = x[index] * factor * (norm.weight != nullptr ? load_wide_number(norm.weight, norm.dtype, channel) : 1);
    });
    if (piece.pairs.count > 0) {
      Angles cos, sin;
      load_angles(cos, problem.table, problem.table.cos, position, piece.pairs);
      load_angles(sin, problem.table, problem.table.sin, position, piece.pairs);
      rotate_piece(x, cos, sin, side.pairing.is_interleaved);
    }
    for_each_channel(piece, [&](int index, int channel) {
      const float result = rounded_to(problem.dtype, x[index]);
      if (side.copy.data != nullptr) store_wide_number(side.copy.row(row, head), problem.dtype, channel, result);
      if (destination.is_written)
        store_number(side.to.row(destination.place, head), side.to_dtype, channel, result / scale);
    });
  }
}

}  // namespace rapt::core
