// From the caller's spans to a request's. Only a planner reads those, so the kernels meet sound ones, in its memory.
#pragma once

#include "core/batch_view.h"

namespace rapt::core {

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

RAPT_HOST_DEVICE Request resolve_request_with_spans(const BatchView& batch, int index, KeyRange* copies) {
  Request request = resolve_request(batch, index);
  if (!batch.spans.begins || request.fault) return request;
  request.fault = copy_spans(batch.spans, request, copies);
  if (request.fault) request.drop_keys();
  return request;
}

}  // namespace rapt::core
