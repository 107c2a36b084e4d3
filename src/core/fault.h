// A bad value in an index tensor, in a form that a kernel can hand to the host.
#pragma once

#include "core/portable.h"
#include "rapt/fault.h"

namespace rapt::core {

enum class FaultKind : uint8_t {
  kNone,
  kQueryOffsets,
  kQueryLength,
  kKeyOffsets,
  kKeyLength,
  kLastPageLength,
  kTableRow,
  kFreshOffsets,
  kFreshLength,
  kFirstKey,
  kEndKey,
  kMaskRange,
  kSpanOffsets,
  kSpanOrder,
  kQueryRows,
  kFreshRows,
  kScaleRows,
  kPageId,
  kKeyRow,
  kListEntry,
  kSecondListEntry,
  kSlot,  // this and the next four are of rows, not of requests
  kAppendRequest,
  kAppendPosition,
  kAppendPage,
  kRotaryPosition,
  kTimeOut,
};

// In words of 32 bits, so that a request takes no more room for it.
struct Fault {
  uint32_t what = 0;  // the kind, then the subject
  uint32_t value_low = 0;
  uint32_t value_high = 0;

  // `subject` is the request, or the row.
  static RAPT_HOST_DEVICE Fault of(FaultKind kind, int64_t subject, int64_t value) {
    return {static_cast<uint32_t>(lesser<uint64_t>(subject, 0xFFFFFF)) << 8 | static_cast<uint8_t>(kind),
            static_cast<uint32_t>(value), static_cast<uint32_t>(value >> 32)};
  }

  RAPT_HOST_DEVICE explicit operator bool() const { return what != 0; }
  RAPT_HOST_DEVICE FaultKind kind() const { return static_cast<FaultKind>(what & 0xFF); }
  int subject() const { return static_cast<int>(what >> 8); }
  int64_t value() const { return static_cast<int64_t>(uint64_t{value_high} << 32 | value_low); }

  // Throws the Error that explains this fault, if it is one.
  void raise(const char* context = "") const;
  rapt::Fault describe(Device device) const;
};

}  // namespace rapt::core
