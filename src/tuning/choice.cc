#include "tuning/choice.h"

#include "core/require.h"

namespace rapt::tuning {

std::string Choice::describe() const {
  return core::text(kernel, tile_rows > 0 ? core::text(", ", tile_rows, " rows") : "", ", split ",
                    kSplitNames.at(static_cast<size_t>(split)));
}

std::optional<core::Tiling> with_split(core::Tiling tiling, Split split) {
  constexpr int kFactor = 4;
  const std::array deterrents = {&tiling.costs.per_combine, &tiling.costs.per_split, &tiling.costs.least_share};
  switch (split) {
    case Split::kDefault:
      break;
    case Split::kNever:
      tiling.splitting_parts = 0;
      break;
    case Split::kLess:
      for (int* cost : deterrents) *cost *= kFactor;
      break;
    case Split::kMore:
      for (int* cost : deterrents) *cost = core::ceil_div(*cost, kFactor);
      break;
    case Split::kNoQueue:
      if (tiling.section_keys == 0) return std::nullopt;
      tiling.section_keys = 0;
      break;
  }
  return tiling;
}

std::string describe_use(const Choice* choice) { return choice != nullptr ? "; tuned to " + choice->describe() : ""; }

}  // namespace rapt::tuning
