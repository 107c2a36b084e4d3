#pragma once

#include <span>

#include "rapt/context.h"
#include "rapt/tensor.h"

namespace rapt {

// The result of attending to some of the keys. A stack of them has an axis of parts after the first.
struct Partial {
  Tensor out;  // [rows, heads, dim] or [rows, parts, heads, dim]
  Tensor lse;  // [rows, heads] or [rows, parts, heads], float32
};

struct MergeOptions {
  float lse_factor = 1;  // what the natural logarithms have been multiplied by, as in Operands
  Tensor rows;           // [rows] bytes, optional: rows with a zero stay untouched
};

// Combines up to 16 partial results or stacks, in order, into the result over all their keys.
// A part whose LSE is infinite is empty. `result` may be one of the parts, and overlaps them in no other way.
void merge(std::span<const Partial> partials, const Partial& result, const MergeOptions& options = {},
           Stream stream = {});

ResultShape merged_shape(std::span<const Partial> partials);

}  // namespace rapt
