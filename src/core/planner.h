// Cuts the sequence of units into parts that end together. Every cut is a pure function of the running sums of the
// requests' costs, so the host, a planner kernel and a block that plans only for itself all arrive at the same cuts.
#pragma once

#include <cmath>

#include "core/chunks.h"
#include "core/costs.h"

namespace rapt::core {

// A place in the sequence. If it lies inside a unit, `splits` consecutive parts from `first_part` on share that unit.
struct Cut {
  int request;
  int round;
  int tile;
  int step;  // from the unit's first key, in steps or in chunks
  int first_part;
  int splits;  // 0 at the start of a unit

  RAPT_HOST_DEVICE bool is_in_unit_of(const Cut& other) const {
    return request == other.request && round == other.round && tile == other.tile;
  }
};

struct Part {
  Cut begin;
  Cut end;
  Request first_request;  // saves the workers a dependent load
};

// A batch's resolved requests, with the cost before each of them and, as one more entry, of all.
struct CostedBatch {
  const Request* requests;
  const int64_t* cost_before;
  int count;

  // Whether one of every `stride` requests costs over an eighth more than the mean. If none does, they are alike.
  RAPT_HOST_DEVICE bool has_outlier(int first, int stride) const {
    const float limit = static_cast<float>(cost_before[count]) * 1.125F;
    bool found = false;
    for (int index = first; index < count && !found; index += stride)
      found = static_cast<float>(cost_before[index + 1] - cost_before[index]) * static_cast<float>(count) > limit;
    return found;
  }
};

// Part j begins at cost j * share, or at a unit's edge if one is within `snap`.
struct Division {
  int64_t share;
  int64_t snap;
};

RAPT_HOST_DEVICE Division divide(const Tiling& tiling, int64_t total_cost, int64_t units, bool are_alike) {
  const Costs& costs = tiling.costs;
  const bool short_of_scratch = tiling.splitting_parts < tiling.parts;
  const bool may_split = tiling.splitting_parts > 1 && !(short_of_scratch && units >= tiling.splitting_parts);
  const int parts = may_split ? tiling.splitting_parts : tiling.parts;

  // The choice needs no precision, as long as everyone makes the same one.
  const auto total = static_cast<float>(total_cost);
  const float mean_unit = total / static_cast<float>(greater<int64_t>(units, 1));
  // A unit in n splits takes mean_unit / n + n * per_split, which is least at this share.
  const float combine_bound = sqrtf(mean_unit * static_cast<float>(costs.per_split));
  const float even =
      fmaxf(total / static_cast<float>(parts), fmaxf(combine_bound, static_cast<float>(costs.least_share)));

  // In a batch of like requests, a share of whole units needs no merge, and one of 1/n unit a single item per part.
  const float tolerated = even * static_cast<float>(100 + costs.slack_percent) * 0.01F;
  const float whole_units = ceilf(even / mean_unit - 1e-4F);
  const float splits = floorf(mean_unit / even + 1e-4F);
  int64_t share = static_cast<int64_t>(even);
  const bool has_like_units = are_alike && units > 0;
  if (has_like_units && fmaf(whole_units, mean_unit, -tolerated) <= static_cast<float>(costs.per_combine)) {
    share = ceil_div(total_cost, units) * greater<int64_t>(static_cast<int64_t>(whole_units), 1);
  } else if (has_like_units && splits >= 2 && mean_unit / splits - static_cast<float>(costs.per_unit) <= tolerated) {
    share = ceil_div(total_cost, units * static_cast<int64_t>(splits));
  }
  if (share * parts < total_cost) share = ceil_div<int64_t>(total_cost, parts);
  share = greater<int64_t>(share, 1);
  return {share, may_split ? lesser<int64_t>(costs.per_combine, share / 2) : total_cost};
}

// The stretch of the cost axis that one request, round or tile takes.
struct Stretch {
  int index;
  int64_t begin;
  int64_t end;
};

// Of `count` stretches that fill `whole`, the one that holds `cost`. begin_of(index) must not fall.
template <class BeginOf>
RAPT_HOST_DEVICE Stretch find_stretch(int count, const Stretch& whole, int64_t cost, BeginOf begin_of) {
  Stretch found{0, whole.begin, whole.end};
  for (int limit = count; limit - found.index > 1;) {
    const int middle = (found.index + limit) >> 1;
    const int64_t edge = whole.begin + begin_of(middle);
    if (edge <= cost) {
      found = {middle, edge, found.end};
    } else {
      limit = middle;
      found.end = edge;
    }
  }
  return found;
}

RAPT_HOST_DEVICE Cut start_of_next_unit(const Tiling& tiling, const Cut& cut, int tiles) {
  if (cut.tile + 1 < tiles) return {cut.request, cut.round, cut.tile + 1, 0, 0, 0};
  if (cut.round + 1 < tiling.rounds) return {cut.request, cut.round + 1, 0, 0, 0, 0};
  return {cut.request + 1, 0, 0, 0, 0, 0};
}

// Where a part begins; for `part == tiling.parts`, the end of the batch.
RAPT_HOST_DEVICE Cut find_cut(const Tiling& tiling, const CostedBatch& batch, const Division& division, int part) {
  const int64_t at = part * division.share;
  const Stretch all{0, 0, batch.cost_before[batch.count]};
  if (at >= all.end || part == tiling.parts) return {batch.count, 0, 0, 0, 0, 0};
  const Stretch whole = find_stretch(batch.count, all, at, [&](int index) { return batch.cost_before[index]; });
  const Request& request = batch.requests[whole.index];
  if (request.q_count == 0 || at == whole.begin) return {whole.index, 0, 0, 0, 0, 0};

  const int tiles = tiling.tiles(request);
  const int64_t round_cost = tiling.rounds == 1 ? 0 : (whole.end - whole.begin) / tiling.rounds;
  const Stretch round = find_stretch(tiling.rounds, whole, at, [&](int index) { return index * round_cost; });
  const Stretch unit = find_stretch(tiles, round, at, [&](int tile) { return cost_of_tiles(tiling, request, tile); });
  Cut cut{whole.index, round.index, unit.index, 0, 0, 0};
  if (at - unit.begin <= division.snap || unit.end - at <= division.snap) {
    return at - unit.begin <= unit.end - at ? cut : start_of_next_unit(tiling, cut, tiles);
  }

  const auto part_at = [&](int64_t cost) {
    return static_cast<int>(lesser<int64_t>(cost / division.share, tiling.parts - 1));
  };
  cut.first_part = part_at(unit.begin + division.snap);
  cut.splits = part_at(unit.end - division.snap - 1) - cut.first_part + 1;
  // With the widest snap, a cut has moved to each edge of the unit, or to one near it. So its splits had best be equal.
  const bool has_own_parts = division.snap == division.share / 2;
  const float fraction = has_own_parts
                             ? static_cast<float>(part - cut.first_part) / static_cast<float>(cut.splits)
                             : static_cast<float>(at - unit.begin) / static_cast<float>(unit.end - unit.begin);
  // Two cuts may round to one step. The empty split between them still counts, so this needs no other cut.
  const KeyRange keys = tiling.tile_keys(request, cut.tile);
  const int steps = static_cast<int>(ceil_div<uint32_t>(keys.size(), tiling.kv_block_keys));
  cut.step = tiling.has_chunks() ? Chunks(tiling, request, keys, cut.splits).cut_near(fraction)
                                 : lesser(static_cast<int>(rintf(fraction * static_cast<float>(steps))), steps);
  return cut;
}

RAPT_HOST_DEVICE Part make_part(const CostedBatch& batch, const Cut& begin, const Cut& end) {
  return {begin, end, begin.request < batch.count ? batch.requests[begin.request] : Request{}};
}

}  // namespace rapt::core
