// Validation of where the tensors of attention lie.
#pragma once

#include "core/check_batch.h"
#include "core/overlap.h"
#include "core/problem.h"

namespace rapt::core {

void check_scratch(const Tensor& scratch, Device device);

// What the call writes, none of which may overlap what it reads of `operands`.
Writes check_writes(const Operands& operands, const Tensor& scratch);

void require_apart(const Writes& writes, const Batch& batch);

// `scratch` is the plan's.
StandInView check_stand_ins(const StandIns& stand_ins, const CheckedBatch& batch, const Tensor& scratch);

}  // namespace rapt::core
