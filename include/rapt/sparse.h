// Sparse attention: each query attends to a list of keys, in a cache of plain rows or of packed records.
#pragma once

#include <cstdint>

#include "rapt/tensor.h"

namespace rapt {

// An entry is the number of a key in its request, or with Pool a slot of the cache. -1 is none, and a key that is
// listed twice counts twice. The tensors are int32 or int64, on the call's device, and may have more rows than Q.
struct KeyLists {
  Tensor indices;               // [rows, entries], or [rows, KV heads, entries]
  Tensor lengths;               // [rows], optional: later entries are ignored
  std::int64_t block_size = 1;  // entry e stands for this many keys from e * block_size on, as far as there are any
  bool skip_invalid = false;    // an entry that is out of range is none too, and no fault
};

// A packed cache is bytes, [pages, slots, 1, bytes of a record]. A key is its e4m3 codes times their scales, and then
// any channels in bfloat16. V is its first 512 channels. docs/sparse.md has the layouts.
enum class KvFormat : std::uint8_t {
  kPlain,
  kV32,            // 656 bytes for 576 channels
  kV32NoRope,      // 528 bytes for 512, as all below
  kV4,             // 584 bytes; a page has its scales last
  kV41,            // 528 bytes
  kV41ScalesLast,  // the same, with a page's scales last
};

}  // namespace rapt
