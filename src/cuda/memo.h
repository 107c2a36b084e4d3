// The host's side of the memo of plans. See parts/block_start.cuh.
#pragma once

#include "cuda/device.h"

namespace rapt::gpu {

// For a launch that is complete but for this.
Memo memo_for(const DeviceState& device, const AttentionParams& params, const void* kernel);

}  // namespace rapt::gpu
