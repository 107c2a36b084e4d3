// What only a planner reads of a request: its row of a table, and its spans. That keeps the code out of the kernels.
#pragma once

#include "core/batch_view.h"

namespace rapt::core {

RAPT_HOST_DEVICE Fault find_table_row(const BatchView& batch, int index, int64_t& page_begin) {
  const int64_t row = batch.table_rows.picks[index];
  if (row < 0 || row >= batch.table_rows.count) return Fault::of(FaultKind::kTableRow, index, row);
  page_begin = row * batch.cached.stride;
  return {};
}

// `copies` has room for all the batch's. Each keeps its place, so whatever the offsets say, nobody writes another's.
RAPT_HOST_DEVICE Fault copy_spans(const SpansView& spans, Request& request, KeyRange* copies) {
  const Slice own = resolve_slice(spans.owners, fetch_slice(spans.owners, request.index), request.index, 1,
                                  FaultKind::kSpanOffsets, FaultKind::kSpanOffsets);
  if (own.fault) return own.fault;
  int64_t earliest = 0;
  for (int64_t nth = own.begin; nth < own.begin + own.count; ++nth) {
    const int64_t begin = spans.begins[nth], end = spans.begins.at_offset(nth * spans.begins.stride + spans.to_end);
    if (begin < earliest || end < begin)
      return Fault::of(FaultKind::kSpanOrder, request.index, begin < earliest ? begin : end);
    earliest = end;
    copies[nth] = {static_cast<int>(lesser<int64_t>(begin, kMaxKeys)),
                   static_cast<int>(lesser<int64_t>(end, kMaxKeys))};
  }
  request.spans = copies + own.begin, request.span_count = own.count, request.span_left = spans.left;
  request.keep_spans_of(0, request.q_count);
  return {};
}

RAPT_HOST_DEVICE Request resolve_in_planner(const BatchView& batch, int index, KeyRange* copies) {
  Request request = resolve_request(batch, index);
  if (batch.table_rows.picks) {
    request.page_begin = 0;
    if (!request.fault) request.fault = find_table_row(batch, index, request.page_begin);
  }
  if (batch.spans.begins && !request.fault) request.fault = copy_spans(batch.spans, request, copies);
  if (request.fault) request.drop_keys();
  return request;
}

}  // namespace rapt::core
