// Which rows and keys belong to which request. Index tensors are int32 or int64. For a GPU call each may be on that
// GPU, where it is read without synchronising, or on the CPU, where it is checked and copied.
#pragma once

#include <cstdint>
#include <optional>
#include <variant>

#include "rapt/tensor.h"

namespace rapt {

// Request b has the rows from indptr[b] to indptr[b + 1], or only the first lengths[b] of them.
struct Ragged {
  Tensor indptr;   // [requests + 1]
  Tensor lengths;  // [requests], optional
};

// Every request has `length` rows, back to back.
struct Uniform {
  std::int64_t requests = 0;
  std::int64_t length = 0;
};

// Request b owns the pages indices[indptr[b] : indptr[b + 1]]. Without either kind of length they are all full.
struct PageList {
  Tensor indptr;   // [requests + 1]
  Tensor indices;  // page ids
  Tensor lengths;  // [requests] keys in all, optional
  std::int64_t page_size = 1;
  Tensor last_page_lengths;  // [requests] keys in the last page, in place of `lengths`
};

// Request b owns the leading pages of table[b], or of table[rows[b]]. Entries past its length are never read.
struct BlockTable {
  Tensor table;    // [requests, max pages]
  Tensor lengths;  // [requests] keys in all
  std::int64_t page_size = 1;
  Tensor rows = {};  // [requests], optional. With it the table may have any number of rows
};

// For lists of keys that give slots of the whole cache, page * page size + slot in the page. They have no positions.
struct Pool {};

using Rows = std::variant<Ragged, Uniform>;
using Keys = std::variant<PageList, BlockTable, Ragged, Uniform, Pool>;

// A row-major [queries, keys] block per request, shared by all heads; a set entry is visible.
// It replaces the causal rule. Windows still apply.
struct Mask {
  Tensor data;              // 1-D bytes
  Tensor offsets;           // the byte at which each block starts; optional for a single request
  bool packed = false;      // eight entries to a byte, lowest bit first, rows not padded
  Tensor column_offsets;    // [requests] unused columns in front of each row, optional
  bool fresh_only = false;  // cached keys keep their columns but are visible whatever those hold
};

// Stretches of a request whose tokens see each other both ways, such as an image or a prefix. A query in one sees its
// keys, on top of those that the visibility allows. A request's spans ascend and do not overlap. They may be empty, or
// reach past its keys.
struct Spans {
  Tensor bounds;                  // [spans, 2]: the first position, and the one after the last
  Tensor indptr;                  // request b has the spans from indptr[b] to indptr[b + 1]; optional for a single one
  std::int64_t window_left = -1;  // a span adds no key before p - window_left. A negative bound is no bound
};

struct Batch {
  Rows queries;
  Keys keys;                  // in the cache
  std::optional<Rows> fresh;  // keys in tensors of their own, which follow the cached ones in the same softmax
  Tensor first_keys;          // [requests] keys before this one are hidden (left padding), optional
  Tensor end_keys;            // [requests] keys from this one on are hidden, but still count for positions, optional
  std::optional<Mask> mask;
  // Hints for the choice of kernel, 0 if unknown: no request has more queries, or more keys. A graph takes them for all
  // the batches that it will meet.
  std::int64_t max_q_len = 0;
  std::int64_t max_kv_len = 0;
  Tensor causal_flags;  // [requests], optional: a request whose flag is not 0 is causal, whatever the visibility says
  // [requests], optional: each request's own bounds, which narrow those of the visibility. A negative one is no bound.
  Tensor left_windows;
  Tensor right_windows;
  std::optional<Spans> spans;  // not with a mask
};

}  // namespace rapt
