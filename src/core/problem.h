// The tensors and score options of one run, checked and in the form that every back end reads.
#pragma once

#include "core/batch_view.h"
#include "core/number.h"
#include "core/record.h"
#include "core/trace.h"

namespace rapt::core {

enum class Sparsity : uint8_t { kDense, kListed, kPacked };  // packed keys are listed too

struct Dims {
  int q_heads;
  int kv_heads;
  int group;     // query heads per KV head
  int head_dim;  // a tail included
  int v_dim;
  DType dtype;
  DType kv_dtype;
  Sparsity sparsity = Sparsity::kDense;
  int listed_keys = 0;
};

// Rows of channels at [page][slot][head], with strides in bytes. Q, the output and ragged keys have a row per page.
struct RowsView {
  char* data;
  int64_t page_stride;
  int64_t slot_stride;
  int64_t head_stride;

  RAPT_HOST_DEVICE char* row(int64_t page, int head) const { return data + page * page_stride + head * head_stride; }
  RAPT_HOST_DEVICE char* row(KeyPlace place, int head) const {
    return row(place.page, head) + place.slot * slot_stride;
  }

  bool operator==(const RowsView&) const = default;

  bool is_aligned_to(int64_t bytes) const {
    return ((reinterpret_cast<std::intptr_t>(data) | page_stride | slot_stride | head_stride) & (bytes - 1)) == 0;
  }
};

struct ScaleView {
  const float* per_head;
  float value = 1;
  int requests = kMaxRequests;  // a graph may outlive the batch for which the tensor was checked
  int request_stride;
  int head_stride;

  bool operator==(const ScaleView&) const = default;

  RAPT_HOST_DEVICE float at(int request, int kv_head) const {
    if (per_head == nullptr || request >= requests) return value;
    return value * per_head[int64_t{request} * request_stride + int64_t{kv_head} * head_stride];
  }
};

struct SourceView {
  RowsView k;
  RowsView k_tail;  // or the scales of records
  RowsView v;
  int64_t pages;  // in the pool
  ScaleView k_scale;
  ScaleView v_scale;
};

// A number per query head, of any float type.
struct HeadValues {
  const void* data;
  int stride;
  DType dtype;

  RAPT_HOST_DEVICE explicit operator bool() const { return data != nullptr; }
  RAPT_HOST_DEVICE float operator[](int head) const { return load_wide_number(data, dtype, int64_t{head} * stride); }
};

// A number for each row, head and distance from a query back to a key.
struct BiasView {
  RowsView rows;
  int distances;  // 0 for none
  DType dtype;

  RAPT_HOST_DEVICE explicit operator bool() const { return distances > 0; }
  RAPT_HOST_DEVICE bool covers(int distance) const {
    return static_cast<uint32_t>(distance) < static_cast<uint32_t>(distances);
  }
};

struct ScoreView {
  float scale;
  float soft_cap;
  int temperature_length;
  bool alibi_by_row;
  bool has_rope;
  HeadValues alibi_slopes;
  HeadValues sinks;
  double rope_log2_theta;
  double rope_scale;
  BiasView bias;
};

struct OutputView {
  RowsView rows;
  float* lse;
  int64_t lse_row_stride;
  int64_t lse_head_stride;
  float lse_factor;  // of the base-2 logarithm
  float empty_lse;
  DType dtype;
  bool fills_out_padding;
  bool fills_lse_padding;

  RAPT_HOST_DEVICE float& lse_at(int64_t row, int head) const {
    return lse[row * lse_row_stride + head * lse_head_stride];
  }
};

// Where a run finds what its plan holds by reference. Null for the planned place.
struct StandInView {
  const void* page_ids;
  const uint8_t* mask;
  void* scratch;
};

// The lists of one cache. An index array's size is the entries of a list.
struct ListView {
  IndexArray indices;
  IndexArray lengths;
  int64_t row_stride;
  int head_stride;
  int slots;  // of the cache, if entries are those; -1 if they are keys of a request
  Divisor block_size;
  Divisor page_size;
  bool skips_invalid;
};

// A query's lists have a place for each key that they have room for, those of the second cache last.
struct SparseView {
  ListView lists[2];
  int first_places;
  Record record;
  bool lse_is_without_sinks;
  float* max_logits;
  int64_t max_row_stride;
  int64_t max_head_stride;

  bool has_second_cache() const { return static_cast<bool>(lists[1].indices); }
};

struct Problem {
  Dims dims;
  int main_dim;  // the channels of Q and K that are not in their tails
  int q_rows;
  RowsView q;
  RowsView q_tail;
  SourceView cached;
  SourceView fresh;  // or the second cache of sparse attention
  ScoreView score;
  OutputView out;
  TraceView trace;
  StandInView stand_ins;
  ScaleView q_scale;  // 1 unless the queries are FP8
  bool q_scale_is_per_query_head;
  bool has_fresh;
  SparseView sparse;
};

// Whether V is anything but the leading channels of K.
inline bool has_own_values(const Problem& problem) {
  return problem.cached.v != problem.cached.k || problem.fresh.v != problem.fresh.k ||
         problem.dims.v_dim > problem.main_dim;
}

inline bool has_like_sources(const Problem& problem) {
  const SourceView &cached = problem.cached, &fresh = problem.fresh;
  return !problem.has_fresh || (fresh.k_scale == cached.k_scale && fresh.v_scale == cached.v_scale);
}

// All of a run's tensors that decides what its items are.
struct Extents {
  int64_t cached_pages;
  int fresh_rows;
  int q_rows;
  int scaled_requests;
  int group;

  // What a planner assumes, as it knows no run.
  static RAPT_HOST_DEVICE Extents unbounded(int group) { return {INT64_MAX, INT32_MAX, INT32_MAX, INT32_MAX, group}; }

  static Extents of(const Problem& problem) {
    const auto scaled = [](const SourceView& source) {
      return lesser(source.k_scale.requests, source.v_scale.requests);
    };
    return {problem.cached.pages, static_cast<int>(lesser<int64_t>(problem.fresh.pages, INT32_MAX)), problem.q_rows,
            lesser(lesser(scaled(problem.cached), scaled(problem.fresh)), problem.q_scale.requests),
            problem.dims.group};
  }
};

// Whether `request_fault` finds nothing, without the branches.
RAPT_HOST_DEVICE bool fits(const Extents& extents, const Lookup& lookup, const Request& request) {
  const bool lacks_rows = !lookup.page_ids & (request.page_begin + request.cached_count > extents.cached_pages);
  const int fresh_end = request.fresh_begin + request.key_count - request.cached_count;
  return !request.fault & !lacks_rows & (request.q_begin + request.q_count <= extents.q_rows) &
         (fresh_end <= extents.fresh_rows) & (request.index < extents.scaled_requests);
}

// What is wrong with a request, given the tensors that it runs on. Page ids are checked as they are read.
RAPT_HOST_DEVICE Fault request_fault(const Extents& extents, const Lookup& lookup, const Request& request) {
  const int index = request.index;
  if (request.fault) return request.fault;
  const int q_end = request.q_begin + request.q_count;
  if (request.q_count > 0 && q_end > extents.q_rows) return Fault::of(FaultKind::kQueryRows, index, q_end);
  const int64_t last_row = request.page_begin + request.cached_count - 1;
  if (!lookup.page_ids && request.cached_count > 0 && last_row >= extents.cached_pages) {
    return page_fault(lookup, index, last_row);
  }
  const int fresh_count = request.key_count - request.cached_count;
  const int fresh_end = request.fresh_begin + fresh_count;
  if (fresh_count > 0 && fresh_end > extents.fresh_rows) return Fault::of(FaultKind::kFreshRows, index, fresh_end);
  return index < extents.scaled_requests ? Fault{} : Fault::of(FaultKind::kScaleRows, index, extents.scaled_requests);
}

}  // namespace rapt::core
