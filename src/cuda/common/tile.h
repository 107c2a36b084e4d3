// The tiles of the kernels that are built on wgmma, for the host and the device.
#pragma once

#include "cuda/common/params.h"

namespace rapt::gpu::tile {

inline constexpr int kGroupThreads = 128;
inline constexpr int kGroupWarps = kGroupThreads / kWarpSize;
inline constexpr int kGroupRows = 64;
inline constexpr int kPanelChannels = 64;  // a tile is a row of panels, each of 128-byte rows under the 128B swizzle
inline constexpr int kPanelRowBytes = 128;

// The box of a clipped tensor map is a tile of rows, of which only the first n may be the job's. So the map has three
// axes for the row. In `clip`, of size kClippingRows, the box starts n rows before the end. `end` is the row after
// those n. `back` is always at kClippingRows, and its stride makes that as many rows backwards, modulo 2^64. The map's
// address cannot be moved back instead: it must be valid memory. Q and the output are (channel, head, clip, end, back),
// and ragged K and V (channel, clip, head, end, back).
inline constexpr int kClippingRows = 1 << 30;

// From an instantiation's key. One for e4m3 caches serves e5m2 too, and unless its Q is e4m3, both types of 16 bits.
template <DType kQueryType, DType kCache, Sparsity kSparsity = Sparsity::kDense>
struct Types {
  static constexpr bool kHasLists = kSparsity != Sparsity::kDense;
  static constexpr bool kIsPacked = kSparsity == Sparsity::kPacked;
  static constexpr bool kHasFp8Cache = kCache == DType::kE4M3;
  static constexpr bool kHasFp8Queries = kQueryType == DType::kE4M3;
  static constexpr int kPerChannel = kHasFp8Cache ? 2 : 1;                     // copies take two codes for a channel
  static constexpr DType kType = kHasFp8Cache ? DType::kFloat16 : kQueryType;  // of all that is not multiplied in FP8
  static constexpr DType kOutType = kHasFp8Cache ? kAnyType : kQueryType;
};

enum Source : core::uint8_t { kCached, kFresh };
enum Side : core::uint8_t { kKeys, kValues };

}  // namespace rapt::gpu::tile
