// With batch invariance, a row's keys are summed in chunks, each from an empty state, and those sums are folded from
// left to right. Steps and chunks count from the request's first key, and one in which a row sees nothing changes none
// of its bits. So a token meets the same arithmetic in any tile, and whichever workers run its chunks.
#pragma once

#include "core/tiling.h"

namespace rapt::core {

// The chunks that hold a unit's keys: one at least.
class Chunks {
 public:
  // `parts` share the unit; 0 if one has it to itself.
  RAPT_HOST_DEVICE Chunks(const Tiling& tiling, const Request& request, KeyRange unit, int parts)
      : least_keys_(tiling.least_chunk_keys), origin_(request.first_key), keys_(unit), first_(number_at(unit.begin)) {
    if (unit.size() > 0) {
      keys_.begin -= static_cast<int>(static_cast<uint32_t>(unit.begin - origin_) % tiling.kv_block_keys);
      count_ = number_at(unit.end - 1) - first_ + 1;
    }
    // The next shared unit begins at least parts - 1 parts later.
    last_in_first_slot_ = greater(count_ - greater(tiling.chunk_slots * (parts - 1), 1), 0);
  }

  RAPT_HOST_DEVICE int count() const { return count_; }
  RAPT_HOST_DEVICE KeyRange keys(int nth) const { return {begin_of(nth), begin_of(nth + 1)}; }
  RAPT_HOST_DEVICE bool begins_inside(int nth) const { return nth == 0 && keys_.begin > border(first_); }

  // The last chunks have a slot each. One worker runs all before them, and folds each into the first slot at once.
  RAPT_HOST_DEVICE int slot_of(int nth) const { return greater(nth - last_in_first_slot_, 0); }
  RAPT_HOST_DEVICE bool ends_slot(int nth) const { return nth >= last_in_first_slot_; }

  // The chunk that begins a slot, or the end, nearest to this fraction of the keys.
  RAPT_HOST_DEVICE int cut_near(float fraction) const {
    const int key = keys_.begin + static_cast<int>(fraction * static_cast<float>(keys_.size()));
    const int nth = lesser(number_at(key) - first_, count_ - 1);
    const int before = slot_of(nth) == 0 ? 0 : nth, after = greater(nth, last_in_first_slot_) + 1;
    return key - begin_of(before) <= begin_of(after) - key ? before : after;
  }

 private:
  // Twice this many chunks have the least size, and then it doubles after every so many. A long request so still
  // spreads over the workers, while a long prompt spends ever less of its time on folding.
  static constexpr int kPerSize = 4;

  RAPT_HOST_DEVICE int number_at(int key) const {
    int number = 0, sizes = least_keys_.quotient(key - origin_);
    for (; sizes >= 2 * kPerSize; sizes >>= 1) number += kPerSize;
    return number + sizes;
  }

  RAPT_HOST_DEVICE int border(int number) const {
    const int doublings = greater(number / kPerSize - 1, 0);
    return origin_ + ((number - doublings * kPerSize) << doublings) * least_keys_.value;
  }

  RAPT_HOST_DEVICE int begin_of(int nth) const { return clamped(border(first_ + nth), keys_.begin, keys_.end); }

  Divisor least_keys_;
  int origin_;
  KeyRange keys_;  // from the beginning of a step
  int first_;      // its number among the request's
  int count_ = 1;
  int last_in_first_slot_;
};

}  // namespace rapt::core
