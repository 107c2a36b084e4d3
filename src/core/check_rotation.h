#pragma once

#include "core/rotation.h"
#include "rapt/rotary.h"

namespace rapt::core {

RotationProblem check_rotation(const Rotation& rotation, const std::optional<Rotary>& rotary);
// `k_first_channel` is where K's pairs begin, if not where those of Q do.
RotationProblem check_rotation(const Rotation& queries, const NewKeys& keys, const std::optional<Rotary>& rotary,
                               const Cache& cache, const Slots& slots, std::optional<int64_t> k_first_channel = {});

}  // namespace rapt::core
