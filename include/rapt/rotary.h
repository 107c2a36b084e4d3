#pragma once

#include <optional>

#include "rapt/append.h"

namespace rapt {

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
