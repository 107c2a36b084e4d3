// The tiles of the kernels that are built on wgmma, for the host and the device.
#pragma once

#include "cuda/params.h"

namespace rapt::gpu::tile {

inline constexpr int kGroupThreads = 128;
inline constexpr int kGroupWarps = kGroupThreads / kWarpSize;
inline constexpr int kGroupRows = 64;
inline constexpr int kPanelChannels = 64;  // a tile is a row of panels, each of 128-byte rows under the 128B swizzle
inline constexpr int kPanelRowBytes = 128;

enum Source : core::uint8_t { kCached, kFresh };
enum Side : core::uint8_t { kKeys, kValues };

}  // namespace rapt::gpu::tile
