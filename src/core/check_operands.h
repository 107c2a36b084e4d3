// Validation of a run: from the caller's tensors to a Problem.
#pragma once

#include "core/check_batch.h"
#include "core/problem.h"

namespace rapt::core {

Dims check_shape(const Shape& shape);

// The shape that these tensors imply. Only `check_operands` says whether they all agree with it.
Shape shape_of(const Operands& operands, const KeyForm& form);

Problem check_operands(const Operands& operands, const Dims& dims, const CheckedBatch& batch, Device device);

}  // namespace rapt::core
