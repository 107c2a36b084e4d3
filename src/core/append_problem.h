// Writing rows into a cache.
#pragma once

#include "core/problem.h"

namespace rapt::core {

// K, or V.
struct AppendSide {
  RowsView from;
  RowsView to;
  int dim;
  ScaleView scale;
};

// Where the rows go.
struct Placing {
  int rows;
  int64_t pages;
  int64_t page_size;
  IndexArray slots;  // or positions, if there are requests
  IndexArray requests;
  IndexArray indptr;
  IndexArray indices;
};

struct AppendProblem {
  AppendSide k;
  AppendSide v;
  DType from_dtype;
  DType to_dtype;
  int heads;
  Placing placing;

  RAPT_HOST_DEVICE bool copies_bits(const AppendSide& side) const {
    return from_dtype == to_dtype && side.scale.value == 1 && side.scale.per_head == nullptr;
  }
};

struct PackingProblem {
  RowsView k;
  RowsView k_tail;
  int main_dim;
  DType dtype;
  Record record;
  RowsView codes;
  RowsView scales;
  Placing placing;

  RAPT_HOST_DEVICE float channel(int row, int index) const {
    return index < main_dim ? load_wide_number(k.row(row, 0), dtype, index)
                            : load_wide_number(k_tail.row(row, 0), dtype, index - main_dim);
  }
};

struct Destination {
  KeyPlace place;
  bool is_written;
  Fault fault;
};

RAPT_HOST_DEVICE Destination find_destination(const Placing& placing, int row) {
  const auto refused = [&](FaultKind kind, int64_t value) {
    return Destination{{}, false, Fault::of(kind, row, value)};
  };
  const int64_t slot = placing.slots[row];
  KeyPlace place{slot / placing.page_size, static_cast<int>(slot % placing.page_size)};
  if (!placing.requests) {
    if (slot == -1) return {};
    if (slot < 0 || place.page >= placing.pages) return refused(FaultKind::kSlot, slot);
    return {place, true, {}};
  }
  const int64_t request = placing.requests[row];
  if (request == -1) return {};
  if (request < 0 || request >= placing.indptr.size - 1) return refused(FaultKind::kAppendRequest, request);
  const int64_t begin = placing.indptr[request];
  const int64_t end = lesser(placing.indptr[request + 1], placing.indices.size);
  if (slot < 0 || begin < 0 || end < begin || place.page >= end - begin) {
    return refused(FaultKind::kAppendPosition, slot);
  }
  place.page = placing.indices[begin + place.page];
  if (!is_in_pool(place.page, placing.pages)) return refused(FaultKind::kAppendPage, place.page);
  return {place, true, {}};
}

RAPT_HOST_DEVICE void append_element(const AppendProblem& problem, const AppendSide& side, const char* from, char* to,
                                     int channel, float scale) {
  if (problem.copies_bits(side)) {
    const int size = size_of(problem.to_dtype);
    for (int byte = channel * size; byte < (channel + 1) * size; ++byte) to[byte] = from[byte];
  } else {
    store_number(to, problem.to_dtype, channel, load_number(from, problem.from_dtype, channel) / scale);
  }
}

}  // namespace rapt::core
