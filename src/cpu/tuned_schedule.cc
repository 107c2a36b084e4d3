#include "cpu/tuned_schedule.h"

#include <algorithm>
#include <set>

#include "core/host_plan.h"
#include "cpu/kernel.h"

namespace rapt::cpu {
namespace {

// Schedules with the same outline have the same items, in the same parts.
std::vector<int> outline_of(const Schedule& schedule) {
  std::vector<int> outline = {schedule.tiling.tile_heads, schedule.most_tokens_of_an_item()};
  for (const core::Part& part : schedule.parts)
    outline.insert(outline.end(), {part.end.request, part.end.round, part.end.tile, part.end.step});
  return outline;
}

}  // namespace

std::optional<Schedule> tuned_schedule(const Schedule& usual, const core::Dims& dims, const tuning::Choice* choice) {
  if (choice == nullptr || choice->tile_rows > kTileRows) return std::nullopt;
  const core::Tiling& before = usual.tiling;
  const int rows = choice->tile_rows > 0 ? choice->tile_rows : kTileRows;
  const std::optional<core::Tiling> tiling = tuning::with_split(
      core::Tiling::of(dims, rows, before.kv_block_keys, before.workers(), before.team, before.costs), choice->split);
  if (!tiling) return std::nullopt;
  return Schedule{*tiling,      usual.lookup, usual.requests, core::plan_parts(*tiling, usual.requests),
                  usual.policy, usual.spans};
}

std::vector<tuning::Choice> candidates(const Schedule& usual, const core::Dims& dims) {
  std::vector<tuning::Choice> choices;
  std::set<std::vector<int>> outlines = {outline_of(usual)};
  for (const int rows : {0, kTileRows / 2, kTileRows / 4, kTileRows / 8}) {
    for (const tuning::Split split : tuning::kSplits) {
      const tuning::Choice choice{.kernel = std::string(kKernelName), .tile_rows = rows, .split = split};
      const std::optional<Schedule> schedule = tuned_schedule(usual, dims, &choice);
      if (schedule && outlines.insert(outline_of(*schedule)).second) choices.push_back(choice);
    }
  }
  return choices;
}

}  // namespace rapt::cpu
