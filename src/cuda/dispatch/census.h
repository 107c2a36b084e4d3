// Reading a stored plan back from the GPU, to count its items.
#pragma once

#include <span>

#include "core/item_counts.h"
#include "cuda/runtime/device.h"
#include "cuda/dispatch/instances.h"

namespace rapt::gpu {

// Waits for the queue.
core::ItemCounts count_items(std::span<const PlannerParams::Schedule> schedules, Family family,
                             const core::Problem& problem, const Queue& queue);

}  // namespace rapt::gpu
