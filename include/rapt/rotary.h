#pragma once

#include <optional>

#include "rapt/append.h"

namespace rapt {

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

// What `rotate` reads and writes. The result is rounded to the type of `x`, and then stored as `append` would.
struct Rotation {
  Tensor x;    // [rows, heads, dim]
  Tensor out;  // of that shape, in any float type; it may be `x`
  std::optional<Norm> norm;
  float scale = 1;     // stored value = real value / scale
  Tensor head_scales;  // as in Cache
};

// Any norm, and then any rotary embedding. All tensors share a device.
void rotate(const Rotation& rotation, const std::optional<Rotary>& rotary, Stream stream = {});

struct NewKeys {
  Tensor k;  // as for `append`, with the rows and the type of the queries
  Tensor v;
  std::optional<Norm> k_norm;
  std::optional<Norm> v_norm;
  Tensor k_out;  // optional: takes the rotated keys too, in their own type; it may be `k`
};

// In one launch, the bits of `rotate` on Q and on K, of V's norm, and of `append`.
void rotate_and_append(const Rotation& queries, const NewKeys& keys, const std::optional<Rotary>& rotary,
                       const Cache& cache, const Slots& slots, Stream stream = {});

}  // namespace rapt
