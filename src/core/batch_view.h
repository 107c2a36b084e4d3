// A batch with its many forms reduced to one, and the requests that follow from it.
#pragma once

#include <array>

#include "core/fault.h"
#include "core/limits.h"

namespace rapt::core {

struct KeyRange {
  int begin;
  int end;

  RAPT_HOST_DEVICE bool contains(int key) const { return begin <= key && key < end; }
  RAPT_HOST_DEVICE bool covers(int first, int count) const { return begin <= first && first + count <= end; }
  RAPT_HOST_DEVICE int size() const { return end - begin; }
};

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
struct Slices {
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

struct SpansView {
  Slices owners;
  IndexArray begins;  // absent without spans
  int to_end;         // from a span's begin, in elements
  int left;
};

struct TableRows {
  IndexArray picks;  // each request's row of a block table; absent if that is its own number
  int64_t count;
};

struct BatchView {
  int requests;
  bool has_fresh;
  Slices queries;
  Slices cached;
  Slices fresh;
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
  int attention_chunk;
  Lookup lookup;
  SpansView spans;
  TableRows table_rows;

  // Whether blocks cannot plan it for themselves: see planned_request.h.
  bool needs_planner() const { return spans.begins || table_rows.picks; }
};

inline constexpr int kRequestTensors = 13;

// Every index tensor with an entry per request that blocks read. The binding makes a new member an error here.
template <class View>
auto request_tensors(View& view) {
  auto& [requests, has_fresh, queries, cached, fresh, first_keys, end_keys, causal_flags, left_windows, right_windows,
         mask_offsets, mask_columns, mask_bytes, left, right, attention_chunk, lookup, spans, table_rows] = view;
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
  union {
    int64_t mask_begin;     // the entry for query 0 and key 0
    const KeyRange* spans;  // a batch cannot have both
  };
  Fault fault;  // a faulty request has no keys, and its rows become NaN
  union {
    int mask_row_length;
    int span_left;  // as `left`, for the keys that a span adds
  };
  int left;   // how many keys before its own a query sees; kUnbounded for all
  int right;  // and after it; 0 if the request is causal
  int q_begin;
  int q_count;
  int first_key;
  int cached_count;
  int key_count;
  int fresh_begin;
  int hidden_at_end;
  int index;            // in the batch
  int attention_chunk;  // 0 for none
  int span_count;

  RAPT_HOST_DEVICE int end_key() const { return key_count - hidden_at_end; }
  RAPT_HOST_DEVICE int position(int token) const { return token + key_count - q_count; }
  RAPT_HOST_DEVICE void drop_keys() { first_key = cached_count = key_count = hidden_at_end = 0; }

  // Whether attention chunks or spans move the ends of any window.
  RAPT_HOST_DEVICE bool has_blocks() const { return (attention_chunk | span_count) != 0; }

  // The last span that begins at or before a position, or else the first. All positions take as many turns.
  RAPT_HOST_DEVICE int span_near(int position) const {
    int found = 0;
    RAPT_ROLLED
    for (int count = span_count; count > 1; count -= count >> 1)
      found += spans[found + (count >> 1)].begin <= position ? count >> 1 : 0;
    return found;
  }

  // Forgets the spans before and after these queries, which shortens every later search.
  RAPT_HOST_DEVICE void keep_spans_of(int first_token, int tokens) {
    if (span_count == 0) return;
    const int first = position(first_token), last = first + tokens - 1;
    const int before = span_near(first), final = span_near(last);
    const int begin = before + (spans[before].end <= first), end = final + (spans[final].begin <= last);
    spans += begin, span_count = greater(end - begin, 0);
  }
};

static_assert(sizeof(Request) == 80, "without padding, so that a copy writes all of the words that kernels read");

struct Slice {
  int64_t begin;
  int count;
  Fault fault;
};

struct SliceEntries {
  IndexArray::Fetched begin;
  IndexArray::Fetched end;
  IndexArray::Fetched length;
};

RAPT_HOST_DEVICE SliceEntries fetch_slice(const Slices& slices, int request) {
  const auto fetch = [](const IndexArray& array, int index) {
    return array ? array.fetch(int64_t{index} * array.stride) : IndexArray::Fetched{};
  };
  return {fetch(slices.indptr, request), fetch(slices.indptr, request + 1), fetch(slices.lengths, request)};
}

RAPT_HOST_DEVICE Slice resolve_slice(const Slices& slices, const SliceEntries& entries, int request, int page_size,
                                     FaultKind bad_offsets, FaultKind bad_length) {
  const int64_t begin = slices.indptr ? slices.indptr.value_of(entries.begin) : request * slices.stride;
  const int64_t end = slices.indptr ? slices.indptr.value_of(entries.end) : begin + slices.pages;
  const int64_t length = slices.lengths.value_of(entries.length);
  if (begin < 0 || end < begin || end > slices.list_size) {
    return {0, 0, Fault::of(bad_offsets, request, begin < 0 ? begin : end)};
  }
  const int64_t room = page_size == 1 ? end - begin : lesser<int64_t>(end - begin, int64_t{1} << 34) * page_size;
  int64_t count = slices.lengths ? length : room;
  if (slices.lengths_of_last_page) {
    if (room == 0) return {begin, 0, {}};
    if (length < 1 || length > page_size) return {0, 0, Fault::of(FaultKind::kLastPageLength, request, length)};
    count = room - page_size + length;
  }
  if (count < 0 || count > lesser<int64_t>(room, kMaxKeys)) return {0, 0, Fault::of(bad_length, request, count)};
  return {begin, static_cast<int>(count), {}};
}

// A page list's offsets count entries, which may be strided; a table's rows already come with their stride.
RAPT_HOST_DEVICE int64_t page_offset(const BatchView& batch, const Slice& cached) {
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
  const SliceEntries query_entries = fetch_slice(batch.queries, index);
  const SliceEntries cached_entries = fetch_slice(batch.cached, index);
  const SliceEntries fresh_entries = fetch_slice(batch.fresh, index);
  const Slice queries =
      resolve_slice(batch.queries, query_entries, index, 1, FaultKind::kQueryOffsets, FaultKind::kQueryLength);
  const Slice cached = resolve_slice(batch.cached, cached_entries, index, batch.lookup.page_size.value,
                                     FaultKind::kKeyOffsets, FaultKind::kKeyLength);
  const Slice fresh = batch.has_fresh ? resolve_slice(batch.fresh, fresh_entries, index, 1, FaultKind::kFreshOffsets,
                                                      FaultKind::kFreshLength)
                                      : Slice{};
  const auto observe_slice = [&](const Slices& slices, const SliceEntries& entries) {
    observe(slices.indptr, 0, slices.indptr.value_of(entries.begin));
    observe(slices.indptr, 1, slices.indptr.value_of(entries.end));
    observe(slices.lengths, 0, slices.lengths.value_of(entries.length));
  };
  observe_slice(batch.queries, query_entries);
  observe_slice(batch.cached, cached_entries);
  observe_slice(batch.fresh, fresh_entries);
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
  if (fault) request.drop_keys();

  request.left = batch.left, request.right = batch.right, request.attention_chunk = batch.attention_chunk;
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
