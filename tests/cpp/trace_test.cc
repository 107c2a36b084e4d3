// The words that a trace's writer leaves, as docs/tracing.md describes them.
#include "core/trace.h"

#include <gtest/gtest.h>

#include <array>

namespace rapt::core {
namespace {

constexpr uint64_t kTick = uint64_t{1} << 30, kStart = 7 * kTick + 5;

// Of one event of writer 1 of 2, on SM 9.
std::array<uint64_t, 2> records(uint64_t begin, uint64_t end, uint64_t known_start) {
  std::array<uint64_t, 5> words{};
  const TraceView trace{words.data(), words.size()};
  TraceWriter writer{.since = known_start};
  writer.begin(trace, {1, 2, 9, begin}, Event::kReduction);
  writer.end(trace, {1, 2, 9, end});
  return {words[2], words[4]};
}

uint64_t plain(uint64_t time, uint64_t kind) { return time << 32 | 9 << 24 | 1 << 12 | 2 << 2 | kind; }
uint64_t late(uint64_t time, uint64_t ticks) { return time << 32 | 9 << 24 | ticks << 4 | 2 << 2 | 3; }

TEST(Trace, ARecordWithinTheTimersPeriodIsPlain) {
  const uint64_t end = kStart + 4 * kTick - 1;
  EXPECT_EQ(records(kStart, end, 0), (std::array{plain(kStart, 0), plain(end, 1)}));
}

TEST(Trace, ALaterOneHasTheGap) {
  const uint64_t end = kStart + 1000 * kTick + 17;
  EXPECT_EQ(records(kStart, end, 0), (std::array{plain(kStart, 0), late(end, 1000)}));
}

TEST(Trace, SoHasAFirstOneLongAfterTheCallsStart) {
  const uint64_t begin = kStart + 2 * kTick;
  EXPECT_EQ(records(begin, begin + 1, kStart), (std::array{late(begin, 2), plain(begin + 1, 1)}));
}

}  // namespace
}  // namespace rapt::core
