// The host's side of the plan cache. See common/plan_cache.cuh.
#pragma once

#include "cuda/runtime/device.h"

namespace rapt::gpu {

// For a launch that is complete but for this.
PlanCache plan_cache_for(const DeviceState& device, const AttentionParams& params, const void* kernel);

}  // namespace rapt::gpu
