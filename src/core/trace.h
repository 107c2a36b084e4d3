// Records of when each block, or CPU thread, began and ended its items. docs/tracing.md has the format.
#pragma once

#include <atomic>

#include "core/portable.h"

namespace rapt::core {

// Up to this many query rows per KV head, a request counts as decode: its time is that of reading its keys.
inline constexpr int kMostDecodeRows = 32;

enum class Event : uint8_t { kPrefill, kDecode, kReduction };

RAPT_HOST_DEVICE Event event_of_request(int q_count, int group) {
  return int64_t{q_count} * group > kMostDecodeRows ? Event::kPrefill : Event::kDecode;
}

struct TraceView {
  uint64_t* words;  // null for none
  int64_t size;

  RAPT_HOST_DEVICE explicit operator bool() const { return words != nullptr; }
};

// Who writes a record, where and when.
struct Stamp {
  uint32_t writer;
  uint32_t writers;
  uint32_t sm;
  uint64_t nanoseconds;
};

// One writer's state, which starts as zeros. Its events never overlap.
struct TraceWriter {
  uint32_t records;  // odd during an event
  Event event;
  uint64_t since;  // the time of the last record. Before the first, that of the call's start, or 0 if it is unknown

  // Ends the present event, if there is one. An event whose end would have no room is left out whole.
  RAPT_HOST_DEVICE void begin(const TraceView& trace, const Stamp& stamp, Event next) {
    end(trace, stamp);
    constexpr uint64_t kOneGroup = uint64_t{1} << 32;
    constexpr uint64_t kHasLostEvents = uint64_t{1} << 63;
    const bool fits = place(stamp, records + 1) < trace.size;
    if (records == 0 || !fits) set_bits(trace.words[0], stamp.writers | kOneGroup | (fits ? 0 : kHasLostEvents));
    event = next;
    if (fits) write(trace, stamp);
  }

  RAPT_HOST_DEVICE void end(const TraceView& trace, const Stamp& stamp) {
    if (records % 2 == 1) write(trace, stamp);
  }

 private:
  static RAPT_HOST_DEVICE int64_t place(const Stamp& stamp, uint32_t record) {
    return 1 + int64_t{record} * stamp.writers + stamp.writer;
  }

  static RAPT_HOST_DEVICE void set_bits(uint64_t& word, uint64_t bits) {
#ifdef __CUDA_ARCH__
    atomicOr(reinterpret_cast<unsigned long long*>(&word), bits);
#else
    std::atomic_ref(word).fetch_or(bits);
#endif
  }

  RAPT_HOST_DEVICE void write(const TraceView& trace, const Stamp& stamp) {
    // A record has 32 bits of the time, so one that comes too late for those to tell also has the gap, coarsely.
    constexpr uint32_t kLate = 3;
    const auto ticks = static_cast<uint32_t>(since == 0 ? 0 : (stamp.nanoseconds - since) >> 30);
    const bool is_late = ticks >= (records == 0 ? 1 : 4);
    const uint32_t own = is_late ? kLate | lesser(ticks, 0xFFFFFU) << 4 : records % 2 | stamp.writer % 4096 << 12;
    trace.words[place(stamp, records++)] =
        stamp.nanoseconds << 32 | stamp.sm << 24 | own | static_cast<uint32_t>(event) << 2;
    since = stamp.nanoseconds;
  }
};

}  // namespace rapt::core
