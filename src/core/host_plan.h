// The planner, run on the host.
#pragma once

#include <span>
#include <vector>

#include "core/planner.h"

namespace rapt::core {

// Throws the first request's fault. The batch's tensors must be on the CPU. The requests point into `spans`.
std::vector<Request> resolve_requests(const BatchView& batch, std::vector<KeyRange>& spans);

// One entry per part of the tiling.
std::vector<Part> plan_parts(const Tiling& tiling, std::span<const Request> requests);

}  // namespace rapt::core
