// Reading a stored plan back from the GPU, to count its items.
#pragma once

#include <span>

#include "core/item_counts.h"
#include "cuda/dispatch/kernel.h"

namespace rapt::gpu {

// Waits for the stream.
core::ItemCounts count_items(std::span<const PlannerParams::Schedule> schedules, const Launch& launch,
                             const core::Problem& problem, const CudaStream& stream);

}  // namespace rapt::gpu
