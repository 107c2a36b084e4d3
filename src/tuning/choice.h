// One way to run a call. It is named by words that keep their meaning when the cost model changes.
#pragma once

#include <array>
#include <optional>
#include <string>
#include <string_view>

#include "core/tiling.h"

namespace rapt::tuning {

// How readily the keys of a unit are shared out among workers.
enum class Split : core::uint8_t { kDefault, kNever, kLess, kMore, kNoQueue };

inline constexpr auto kSplitNames = std::to_array<std::string_view>({"default", "never", "less", "more", "no-queue"});
inline constexpr std::array kSplits = {Split::kDefault, Split::kNever, Split::kLess, Split::kMore, Split::kNoQueue};

struct Choice {
  std::string kernel;  // as `describe` begins
  int tile_rows = 0;   // on the CPU; 0 for the usual number
  Split split = Split::kDefault;

  bool operator==(const Choice&) const = default;
  std::string describe() const;
};

// Empty if the policy means nothing to this tiling.
std::optional<core::Tiling> with_split(core::Tiling tiling, Split split);

// What a launch's description gains from a table's choice, if it took one.
std::string describe_use(const Choice* choice);

}  // namespace rapt::tuning
