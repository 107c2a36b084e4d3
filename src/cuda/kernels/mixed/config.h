// What the mixed kernel holds, for the host and the device.
#pragma once

namespace rapt::gpu::mixed {

// Above this, FP8 decode needs more registers than it gets beside the prefill program.
inline constexpr int kLargestFp8Dim = 128;

}  // namespace rapt::gpu::mixed
