// The CPU's choices: the rows of a tile, and the split policy.
#pragma once

#include <optional>
#include <vector>

#include "cpu/cpu.h"

namespace rapt::cpu {

// The same requests, divided anew. Empty if there is no choice, or the CPU cannot do as it says.
std::optional<Schedule> tuned_schedule(const Schedule& usual, const core::Dims& dims, const tuning::Choice* choice);

// A choice for each other way to divide these requests.
std::vector<tuning::Choice> candidates(const Schedule& usual, const core::Dims& dims);

}  // namespace rapt::cpu
