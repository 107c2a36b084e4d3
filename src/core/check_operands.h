// Validation of a run: from the caller's tensors to a Problem.
#pragma once

#include "core/check_batch.h"
#include "core/problem.h"

namespace rapt::core {

Dims check_shape(const Shape& shape);

// The shape that these tensors imply. Only `check_operands` says whether they all agree with it.
Shape shape_of(const Operands& operands, const KeyForm& form);

// [rows, heads, V dim], within the limits, for callers who allocate the results before the other checks.
ResultShape result_shape(const Tensor& q, const Dims& dims);

Problem check_operands(const Operands& operands, const Dims& dims, const CheckedBatch& batch, Device device);

}  // namespace rapt::core
