// The striped kernel's tiles, for the host and the device. Its rows are those of the latent kernel.
#pragma once

#include "cuda/kernels/latent/config.h"

namespace rapt::gpu::striped {

using latent::kRowVectors;

inline constexpr int kRows = 16;
inline constexpr int kKvBlockKeys = kWarpSize;

// Each math warp has a stripe of the main channels, and one of the tail.
inline constexpr int kMathWarps = 8;
inline constexpr int kStripeChannels = latent::kMainChannels / kMathWarps;
inline constexpr int kTailStripeChannels = latent::kTailChannels / kMathWarps;
inline constexpr int kMathThreads = kMathWarps * kWarpSize;
inline constexpr int kThreads = kMathThreads + kWarpSize;
inline constexpr int kSharedBytes = 103 * 1024;
inline constexpr latent::SlotShape kSlotShape{kRows, kRowVectors / kMathWarps};

}  // namespace rapt::gpu::striped
