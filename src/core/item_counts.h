// How many events of each kind a plan stands for.
#pragma once

#include <array>

#include "core/items.h"
#include "core/require.h"

namespace rapt::core {

class ItemCounts {
 public:
  // A split unit is merged once, or else a head tile by each of its splits.
  void add_part(const Extents& extents, const Tiling& tiling, const Lookup& lookup, const Request* requests,
                const Part& part, int worker, bool splits_share_combine) {
    Walk walk{};
    const auto count = [&](const WorkItem& item) {
      ++of(event_of_request(item.request.q_count, extents.group));
      if (item.splits > 1 && ((splits_share_combine && !tiling.has_chunks()) || item.split == item.splits - 1))
        ++of(Event::kReduction);
    };
    for_each_item(extents, tiling, lookup, requests, part, worker, walk, count, [](Fault) {});
  }

  std::string describe() const {
    const auto [prefill, decode, reduction] = counts_;
    return text(prefill, " prefill, ", decode, " decode and ", reduction, " reduction items");
  }

 private:
  int64_t& of(Event event) { return counts_.at(static_cast<size_t>(event)); }

  std::array<int64_t, 3> counts_{};
};

}  // namespace rapt::core
