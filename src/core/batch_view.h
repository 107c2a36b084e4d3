// A batch with its many forms reduced to one, and the requests that follow from it.
#pragma once

#include <array>

#include "core/fault.h"
#include "core/limits.h"

namespace rapt::core {

// An index tensor of either width. An absent one has null data.
struct IndexArray {
  const void* data;
  int64_t size;
  int stride;
  bool wide;

  RAPT_HOST_DEVICE explicit operator bool() const { return data != nullptr; }
  RAPT_HOST_DEVICE int64_t operator[](int64_t index) const { return at_offset(index * stride); }

  RAPT_HOST_DEVICE int64_t at_offset(int64_t offset) const { return value_of(fetch(offset)); }

  // An element in two steps: a GPU thread stalls at a load's first use, and widening is one.
  struct Fetched {
    int low;
    int high;
  };

  RAPT_HOST_DEVICE const int* address(int64_t offset) const {
    return static_cast<const int*>(data) + (wide ? 2 * offset : offset);
  }

  RAPT_HOST_DEVICE Fetched fetch(int64_t offset) const {
    const int* words = address(offset);
#ifdef __CUDA_ARCH__
    // Past L1, which may hold what was read, for prefetching, before the previous kernel had ended.
    return {__ldcg(words), wide ? __ldcg(words + 1) : 0};
#else
    return {words[0], wide ? words[1] : 0};
#endif
  }

  RAPT_HOST_DEVICE int64_t value_of(Fetched element) const {
    return wide ? int64_t{element.high} << 32 | static_cast<uint32_t>(element.low) : element.low;
  }
};

// Where each request's pages are in a list. Ragged rows count as pages of one row.
struct Spans {
  IndexArray indptr;  // without it, request b has `pages` pages from b * stride on
  IndexArray lengths;
  int64_t stride;
  int64_t pages;
  int64_t list_size;  // no offset may exceed it
  bool lengths_of_last_page;
};

// What reading a request's keys needs besides the request.
struct Lookup {
  IndexArray page_ids;  // absent for ragged keys, whose "page id" is the row
  Divisor page_size;
  const uint8_t* mask;
  bool mask_is_packed;
  bool mask_is_fresh_only;
};

struct BatchView {
  int requests;
  bool has_fresh;
  Spans queries;
  Spans cached;
  Spans fresh;
  IndexArray first_keys;
  IndexArray end_keys;
  IndexArray causal_flags;
  IndexArray left_windows;
  IndexArray right_windows;
  IndexArray mask_offsets;
  IndexArray mask_columns;
  int64_t mask_bytes;
  int left;  // as in Request, for all of them
  int right;
  Lookup lookup;
};

inline constexpr int kRequestTensors = 13;

// Every index tensor that has an entry per request. The binding makes a new member an error here.
template <class View>
auto request_tensors(View& view) {
  auto& [requests, has_fresh, queries, cached, fresh, first_keys, end_keys, causal_flags, left_windows, right_windows,
         mask_offsets, mask_columns, mask_bytes, left, right, lookup] = view;
  return std::array<decltype(&first_keys), kRequestTensors>{
      &queries.indptr, &queries.lengths, &cached.indptr, &cached.lengths, &fresh.indptr, &fresh.lengths, &first_keys,
      &end_keys,       &causal_flags,    &left_windows,  &right_windows,  &mask_offsets, &mask_columns};
}

// A negative window is no bound.
RAPT_HOST_DEVICE int narrowed(int reach, int64_t window) {
  return window < 0 ? reach : static_cast<int>(lesser<int64_t>(window, reach));
}

// Keys are numbered through both sources, the cached ones first.
struct Request {
  int64_t page_begin;  // offset into the page ids, or the first row of ragged keys
  int64_t mask_begin;  // the entry for query 0 and key 0
  Fault fault;         // a faulty request has no keys, and its rows become NaN
  int mask_row_length;
  int left;   // how many keys before its own a query sees; kUnbounded for all
  int right;  // and after it; 0 if the request is causal
  int q_begin;
  int q_count;
  int first_key;
  int cached_count;
  int key_count;
  int fresh_begin;
  int hidden_at_end;
  int index;  // in the batch

  RAPT_HOST_DEVICE bool is_same_as(const Request& other) const {
    return fault.is_same_as(other.fault) && page_begin == other.page_begin && mask_begin == other.mask_begin &&
           mask_row_length == other.mask_row_length && q_begin == other.q_begin && q_count == other.q_count &&
           first_key == other.first_key && cached_count == other.cached_count && key_count == other.key_count &&
           fresh_begin == other.fresh_begin && hidden_at_end == other.hidden_at_end && left == other.left &&
           right == other.right;
  }

  RAPT_HOST_DEVICE int end_key() const { return key_count - hidden_at_end; }
  RAPT_HOST_DEVICE int position(int token) const { return token + key_count - q_count; }
};

static_assert(sizeof(Request) == 72, "without padding, so that a copy writes all of the words that kernels read");

struct Span {
  int64_t begin;
  int count;
  Fault fault;
};

struct SpanEntries {
  IndexArray::Fetched begin;
  IndexArray::Fetched end;
  IndexArray::Fetched length;
};

RAPT_HOST_DEVICE SpanEntries fetch_span(const Spans& spans, int request) {
  const auto fetch = [](const IndexArray& array, int index) {
    return array ? array.fetch(int64_t{index} * array.stride) : IndexArray::Fetched{};
  };
  return {fetch(spans.indptr, request), fetch(spans.indptr, request + 1), fetch(spans.lengths, request)};
}

RAPT_HOST_DEVICE Span resolve_span(const Spans& spans, const SpanEntries& entries, int request, int page_size,
                                   FaultKind bad_offsets, FaultKind bad_length) {
  const int64_t begin = spans.indptr ? spans.indptr.value_of(entries.begin) : request * spans.stride;
  const int64_t end = spans.indptr ? spans.indptr.value_of(entries.end) : begin + spans.pages;
  const int64_t length = spans.lengths.value_of(entries.length);
  if (begin < 0 || end < begin || end > spans.list_size) {
    return {0, 0, Fault::of(bad_offsets, request, begin < 0 ? begin : end)};
  }
  const int64_t room = page_size == 1 ? end - begin : lesser<int64_t>(end - begin, int64_t{1} << 34) * page_size;
  int64_t count = spans.lengths ? length : room;
  if (spans.lengths_of_last_page) {
    if (room == 0) return {begin, 0, {}};
    if (length < 1 || length > page_size) return {0, 0, Fault::of(FaultKind::kLastPageLength, request, length)};
    count = room - page_size + length;
  }
  if (count < 0 || count > lesser<int64_t>(room, kMaxKeys)) return {0, 0, Fault::of(bad_length, request, count)};
  return {begin, static_cast<int>(count), {}};
}

// A page list's offsets count entries, which may be strided; a table's rows already come with their stride.
RAPT_HOST_DEVICE int64_t page_offset(const BatchView& batch, const Span& cached) {
  return batch.cached.indptr && batch.lookup.page_ids ? cached.begin * batch.lookup.page_ids.stride : cached.begin;
}

template <class Read>
RAPT_HOST_DEVICE Fault resolve_mask(const BatchView& batch, int index, Request& request, Read read) {
  const int64_t offset = read(batch.mask_offsets);
  const int64_t columns = read(batch.mask_columns);
  if (offset < 0 || offset > batch.mask_bytes) return Fault::of(FaultKind::kMaskRange, index, offset);
  if (columns < 0 || columns > kMaxKeys) return Fault::of(FaultKind::kMaskRange, index, columns);
  const int64_t entries_per_byte = batch.lookup.mask_is_packed ? 8 : 1;
  request.mask_begin = offset * entries_per_byte + columns;
  request.mask_row_length = static_cast<int>(columns) + request.key_count;
  const int64_t end = offset * entries_per_byte + int64_t{request.q_count} * request.mask_row_length;
  if (end <= batch.mask_bytes * entries_per_byte) return {};
  return Fault::of(FaultKind::kMaskRange, index, batch.lookup.mask_is_packed ? (end + 7) / 8 : end);
}

template <class Read>
RAPT_HOST_DEVICE void resolve_windows(const BatchView& batch, Request& request, Read read) {
  if (batch.left_windows) request.left = narrowed(request.left, read(batch.left_windows));
  if (batch.right_windows) request.right = narrowed(request.right, read(batch.right_windows));
  if (read(batch.causal_flags) != 0 && batch.lookup.mask == nullptr) request.right = 0;
}

// Reads one request's entries from the index tensors, and checks all that needs no Q, K or V. It shows each to
// observe(array, shift, value), where `shift` leads from the request's number to the entry's.
template <class Observe>
RAPT_HOST_DEVICE Request resolve_request(const BatchView& batch, int index, Observe observe) {
  // All loads first: a GPU thread then waits for memory once.
  const SpanEntries query_entries = fetch_span(batch.queries, index);
  const SpanEntries cached_entries = fetch_span(batch.cached, index);
  const SpanEntries fresh_entries = fetch_span(batch.fresh, index);
  const Span queries =
      resolve_span(batch.queries, query_entries, index, 1, FaultKind::kQueryOffsets, FaultKind::kQueryLength);
  const Span cached = resolve_span(batch.cached, cached_entries, index, batch.lookup.page_size.value,
                                   FaultKind::kKeyOffsets, FaultKind::kKeyLength);
  const Span fresh = batch.has_fresh ? resolve_span(batch.fresh, fresh_entries, index, 1, FaultKind::kFreshOffsets,
                                                    FaultKind::kFreshLength)
                                     : Span{};
  const auto observe_span = [&](const Spans& spans, const SpanEntries& entries) {
    observe(spans.indptr, 0, spans.indptr.value_of(entries.begin));
    observe(spans.indptr, 1, spans.indptr.value_of(entries.end));
    observe(spans.lengths, 0, spans.lengths.value_of(entries.length));
  };
  observe_span(batch.queries, query_entries);
  observe_span(batch.cached, cached_entries);
  observe_span(batch.fresh, fresh_entries);
  const auto read = [&](const IndexArray& array) {
    const int64_t value = array ? array[index] : 0;
    observe(array, 0, value);
    return value;
  };
  const int64_t first_key = read(batch.first_keys);

  Request request{};
  request.index = index;
  request.page_begin = page_offset(batch, cached);
  request.q_begin = static_cast<int>(queries.begin);
  request.q_count = queries.count;
  request.first_key = static_cast<int>(first_key);
  request.cached_count = cached.count;
  request.key_count = cached.count + fresh.count;
  request.fresh_begin = static_cast<int>(fresh.begin);

  Fault& fault = request.fault;
  fault = queries.fault ? queries.fault : (cached.fault ? cached.fault : fresh.fault);
  if (!fault && request.key_count > kMaxKeys) fault = Fault::of(FaultKind::kKeyLength, index, request.key_count);
  if (!fault && (first_key < 0 || first_key > request.key_count)) {
    fault = Fault::of(FaultKind::kFirstKey, index, first_key);
  }
  if (!fault && batch.end_keys) {
    const int64_t end_key = read(batch.end_keys);
    if (end_key < first_key || end_key > request.key_count) fault = Fault::of(FaultKind::kEndKey, index, end_key);
    request.hidden_at_end = fault ? 0 : request.key_count - static_cast<int>(end_key);
  }
  if (!fault && batch.lookup.mask != nullptr) fault = resolve_mask(batch, index, request, read);
  if (fault) request.first_key = request.cached_count = request.key_count = request.hidden_at_end = 0;

  request.left = batch.left, request.right = batch.right;
  if (batch.left_windows || batch.right_windows || batch.causal_flags) resolve_windows(batch, request, read);
  return request;
}

RAPT_HOST_DEVICE Request resolve_request(const BatchView& batch, int index) {
  return resolve_request(batch, index, [](const IndexArray&, int, int64_t) {});
}

// Where a cached key lives. The page id is as the caller wrote it: see `page_fault`.
struct KeyPlace {
  int64_t page;
  int slot;
};

RAPT_HOST_DEVICE int64_t page_id_offset(const Lookup& lookup, int64_t page_begin, int key) {
  return page_begin + int64_t{lookup.page_size.quotient(key)} * lookup.page_ids.stride;
}

RAPT_HOST_DEVICE IndexArray::Fetched fetch_page_id(const Lookup& lookup, int64_t page_begin, int key) {
  if (!lookup.page_ids) return {};
  return lookup.page_ids.fetch(page_id_offset(lookup, page_begin, key));
}

RAPT_HOST_DEVICE KeyPlace locate_key(const Lookup& lookup, int64_t page_begin, int key, IndexArray::Fetched page_id) {
  if (!lookup.page_ids) return {page_begin + key, 0};
  return {lookup.page_ids.value_of(page_id), lookup.page_size.remainder(key)};
}

RAPT_HOST_DEVICE KeyPlace locate_key(const Lookup& lookup, int64_t page_begin, int key) {
  return locate_key(lookup, page_begin, key, fetch_page_id(lookup, page_begin, key));
}

// Of a key of either source.
RAPT_HOST_DEVICE KeyPlace locate_key(const Lookup& lookup, const Request& request, int key,
                                     IndexArray::Fetched page_id) {
  if (key >= request.cached_count) return {request.fresh_begin + key - request.cached_count, 0};
  return locate_key(lookup, request.page_begin, key, page_id);
}

RAPT_HOST_DEVICE bool is_in_pool(int64_t page, int64_t pool_pages) {
  return static_cast<uint64_t>(page) < static_cast<uint64_t>(pool_pages);
}

RAPT_HOST_DEVICE Fault page_fault(const Lookup& lookup, int request, int64_t page) {
  return Fault::of(lookup.page_ids ? FaultKind::kPageId : FaultKind::kKeyRow, request, page);
}

}  // namespace rapt::core
