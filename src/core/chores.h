// What a call of attention does for its layer besides attention.
#pragma once

#include <optional>
#include <vector>

#include "core/overlap.h"
#include "core/rotation.h"

namespace rapt::core {

// The steps that bring new rows into the cache, in this order.
struct NewRows {
  std::vector<RotationProblem> rotations;
  std::optional<AppendProblem> append;
  std::optional<PackingProblem> packing;

  int steps() const { return static_cast<int>(rotations.size()) + (append ? 1 : 0) + (packing ? 1 : 0); }
};

struct Chores {
  NewRows new_rows;
  ByteRange prefetch{};  // which the caller reads next
};

}  // namespace rapt::core
