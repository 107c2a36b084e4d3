#pragma once

#include "core/rotation.h"
#include "rapt/rotary.h"

namespace rapt::core {

RotationProblem check_rotation(const Rotation& rotation, const std::optional<Rotary>& rotary);
RotationProblem check_rotation(const Rotation& queries, const NewKeys& keys, const std::optional<Rotary>& rotary,
                               const Cache& cache, const Slots& slots);

}  // namespace rapt::core
