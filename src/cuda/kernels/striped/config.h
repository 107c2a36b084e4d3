// The striped kernel's tiles, for the host and the device. A row has the latent kernel's channels.
#pragma once

#include "cuda/kernels/latent/config.h"

namespace rapt::gpu::striped {

using latent::kRowVectors;

inline constexpr int kRows = 16;

// Records take so long to unpack that a step's barriers and its softmax had better serve twice the keys.
RAPT_HOST_DEVICE constexpr int kv_block_keys(Sparsity sparsity) {
  return (sparsity == Sparsity::kPacked ? 2 : 1) * kWarpSize;
}
RAPT_HOST_DEVICE constexpr int shared_bytes(Sparsity sparsity) {
  return (sparsity == Sparsity::kPacked ? 130 : 105) << 10;
}

// Each math warp has a stripe of the main channels, and one of the tail.
inline constexpr int kMathWarps = 8;
inline constexpr int kStripeChannels = latent::kMainChannels / kMathWarps;
inline constexpr int kTailStripeChannels = latent::kTailChannels / kMathWarps;
inline constexpr int kMathThreads = kMathWarps * kWarpSize;
inline constexpr int kThreads = kMathThreads + kWarpSize;
inline constexpr latent::SlotShape kSlotShape{kRows, kRowVectors / kMathWarps};

}  // namespace rapt::gpu::striped
