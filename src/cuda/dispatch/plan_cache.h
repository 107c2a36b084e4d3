// The host's side of the plan cache. See common/plan_cache.cuh.
#pragma once

#include "cuda/runtime/device.h"

namespace rapt::gpu {

// For a launch that is complete but for this.
void attach_plan_cache(const DeviceState& device, AttentionParams& params, const void* kernel);

}  // namespace rapt::gpu
