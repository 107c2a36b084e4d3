// Inputs beyond these are refused. docs/limits.md lists them.
#pragma once

#include "core/portable.h"

namespace rapt::core {

inline constexpr int kMaxRequests = (1 << 24) - 1;  // a fault report has 24 bits for the request
inline constexpr int kMaxKeys = 1 << 28;            // per request; sums of a few positions still fit an int
inline constexpr int kMaxRows = 1 << 30;            // of Q, and of fresh keys
inline constexpr int kMaxSpans = 1 << 24;           // per batch
inline constexpr int kMaxHeads = 1 << 12;
inline constexpr int kMaxDim = 576;
inline constexpr int kMaxPartials = 16;
inline constexpr double kMaxScale = 0x1p100;     // leaves room for the change of base and the temperature
inline constexpr int kUnbounded = 2 * kMaxKeys;  // a window this wide hides nothing

}  // namespace rapt::core
