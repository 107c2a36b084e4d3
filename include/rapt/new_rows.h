// A step's new tokens: where they go, and what is done to them on the way.
#pragma once

#include <cstdint>
#include <optional>
#include <variant>

#include "rapt/tensor.h"

namespace rapt {

// Row t becomes key positions[t] of request requests[t]. Request -1 skips the row.
struct Positions {
  Tensor requests;
  Tensor positions;
  Tensor indptr;  // with `indices`, the pages of each request, as in PageList
  Tensor indices;
};

// A tensor gives each row's slot, page * page size + slot in the page. Slot -1 skips the row. Rows past the
// last of the slots, or of the positions, are padding and skipped too.
using Slots = std::variant<Tensor, Positions>;

// A rotary embedding by a table. Of row t, the i-th pair (a, b) becomes (a cos - b sin, b cos + a sin), with the
// table's entries [positions[t], i]. Channels outside the pairs stay as they are.
struct Rotary {
  Tensor cos;  // [positions, pairs]
  Tensor sin;
  Tensor positions;          // [rows]
  bool interleaved = false;  // a pair is two neighbours, and not channels that are `pairs` apart
  std::int64_t first_channel = 0;
};

// A head is divided by sqrt(mean square + epsilon), and multiplied by any `weight`, which is [dim].
struct Norm {
  Tensor weight;
  float epsilon = 1e-6F;
};

// What attention stores in its cache before it reads that, with the results of `rotate_and_append`. The batch's lengths
// count these keys too. Q stays as it is.
struct Append {
  Tensor k;  // [rows, KV heads, dim]
  Tensor v;  // not given if V is a part of K
  Slots slots;
  std::optional<Rotary> rotary;  // for Q and K. Its channels are numbered on through any tail
  std::optional<Norm> q_norm;
  std::optional<Norm> k_norm;  // of `k` without its tail
  std::optional<Norm> v_norm;
  Tensor k_tail;  // the channels that follow k's, in place of `v`
};

}  // namespace rapt
