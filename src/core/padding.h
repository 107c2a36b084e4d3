// Rows of Q that belong to no request, and what their results get where the caller asks for that.
#pragma once

#include "core/problem.h"

namespace rapt::core {

// The rows that some requests own.
struct OwnedRows {
  int64_t count;
  int end;
  bool has_bad_offsets;  // after which the other requests' rows may be in any order

  static RAPT_HOST_DEVICE OwnedRows of(const Request& request) {
    return {request.q_count, request.q_count > 0 ? request.q_begin + request.q_count : 0,
            request.fault.kind() == FaultKind::kQueryOffsets};
  }

  RAPT_HOST_DEVICE OwnedRows operator+(const OwnedRows& other) const {
    return {count + other.count, greater(end, other.end), has_bad_offsets || other.has_bad_offsets};
  }

  // A Q of up to this many rows has no padding. -1 with bad offsets.
  RAPT_HOST_DEVICE int dense_rows() const { return has_bad_offsets ? -1 : (count == end ? end : 0); }
};

// As for a row that sees no key, so that `merge` passes over it. Thread `thread` of `threads` does its share.
RAPT_HOST_DEVICE void fill_padding_row(const Problem& problem, int row, int thread, int threads) {
  const OutputView& out = problem.out;
  const int heads = problem.dims.q_heads;
  // In units of 16 bits, to which every output is aligned.
  const int row_units = out.fills_out_padding ? problem.dims.v_dim * size_of(out.dtype) / 2 : 0;
  for (int head = 0; head < heads; ++head) {
    auto* units = reinterpret_cast<std::uint16_t*>(out.rows.row(row, head));
    for (int unit = thread; unit < row_units; unit += threads) units[unit] = 0;
    if (out.fills_lse_padding && thread == 0) out.lse_at(row, head) = out.empty_lse;
  }
}

}  // namespace rapt::core
