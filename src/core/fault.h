// A bad value in an index tensor, in a form that a kernel can hand to the host.
#pragma once

#include "core/portable.h"

namespace rapt::core {

enum class FaultKind : uint8_t {
  kNone,
  kQueryOffsets,
  kQueryLength,
  kKeyOffsets,
  kKeyLength,
  kLastPageLength,
  kFreshOffsets,
  kFreshLength,
  kFirstKey,
  kEndKey,
  kMaskRange,
  kQueryRows,
  kFreshRows,
  kScaleRows,
  kPageId,
  kKeyRow,
  kSlot,
  kAppendRequest,
  kAppendPosition,
  kAppendPage,
  kTimeOut,
};

// One word, so that a report is never seen half written.
struct Fault {
  uint64_t word = 0;

  // `subject` is the request, or the appended row.
  static RAPT_SHARED Fault of(FaultKind kind, int64_t subject, int64_t value) {
    const auto saturated = static_cast<uint32_t>(clamped<int64_t>(value, INT32_MIN, INT32_MAX));
    return {uint64_t{saturated} << 32 | lesser<uint64_t>(subject, 0xFFFFFF) << 8 | static_cast<uint8_t>(kind)};
  }

  RAPT_SHARED explicit operator bool() const { return word != 0; }
  FaultKind kind() const { return static_cast<FaultKind>(word & 0xFF); }
  int subject() const { return static_cast<int>(word >> 8 & 0xFFFFFF); }
  int value() const { return static_cast<int>(word >> 32); }

  // Throws the Error that explains this fault, if it is one.
  void raise(const char* context = "") const;
};

}  // namespace rapt::core
