// The other way to hand out a batch: workers take whole units from a queue.
// Workers that run a part each read different keys. That suits a kernel bound by memory, but with many tiles of rows
// per head the same keys would come from DRAM once per tile. In the queue those tiles are neighbours, and share them in
// L2.
#pragma once

#include "core/items.h"

namespace rapt::core {

// A request without queries has an entry too, so that some worker looks at it and reports its fault.
RAPT_HOST_DEVICE int64_t queue_entries(const Tiling& tiling, const Request& request) {
  return request.q_count == 0 ? 1 : int64_t{tiling.rounds} * tiling.tiles(request);
}

// About the keys of a request's heaviest unit.
RAPT_HOST_DEVICE int most_keys(const Tiling& tiling, const Request& request) {
  if (request.q_count == 0) return 0;
  const int keys = tiling.tile_keys(request, request.right == kUnbounded ? 0 : tiling.tiles(request) - 1).size();
  const bool meets_chunks = request.attention_chunk > 0 && request.q_count > tiling.tile_tokens;
  return meets_chunks ? lesser(lesser(request.attention_chunk, request.key_count), request.left + tiling.tile_tokens)
                      : keys;
}

// Parts remain for batches that whole units cannot balance: a few tiles over many keys.
RAPT_HOST_DEVICE bool prefers_queue(const Tiling& tiling, int64_t total_cost, int64_t entries, int most_keys) {
  // Only a wild offset has more. A part skips its tiles at once, where a queue would hand out each.
  constexpr int kMostEntries = 1 << 20;
  if (tiling.section_keys == 0 || entries == 0 || entries > kMostEntries) return false;
  const Costs& costs = tiling.costs;
  const auto workers = static_cast<float>(tiling.parts);
  const float even = static_cast<float>(total_cost) / workers;
  const float mean = static_cast<float>(total_cost) / static_cast<float>(entries);
  const float heaviest = static_cast<float>(most_keys) * static_cast<float>(costs.per_key_load);
  const float waves = ceilf(static_cast<float>(entries) / workers);
  const float queued = fmaxf(heaviest + static_cast<float>(costs.per_unit), waves <= 4 ? waves * mean : even);
  // Units too short for a part ever to cut them end sooner than the next can be claimed.
  if (waves > 1 && heaviest <= static_cast<float>(2 * costs.per_combine - costs.per_unit)) return false;
  // Each of n splits of the heaviest unit adds to its merge.
  const float split = fmaxf(1.1F * even, 2 * sqrtf(heaviest * static_cast<float>(costs.per_split)));
  return tiling.splitting_parts < tiling.parts ||
         queued - split <= static_cast<float>(costs.per_combine + costs.per_unit);
}

// A request's nth entry, as a part. Its head tiles go one after the other, so that few keys are in use at a time. But
// under a causal mask the last tiles are the heaviest, and one that starts late ends after all else. So the last head
// tiles, as many as have their keys in L2 together, then form a section that goes tile by tile, from the last.
RAPT_HOST_DEVICE Part queued_part(const Tiling& tiling, const Request& request, int index, uint32_t nth) {
  const auto tiles = static_cast<uint32_t>(tiling.tiles(request));
  if (tiles == 0) return {{index, 0, 0, 0, 0, 0}, {index + 1, 0, 0, 0, 0, 0}, request};
  const int section_rounds =
      request.right == kUnbounded ? 1 : clamped(tiling.section_keys / greater(request.key_count, 1), 1, tiling.rounds);
  const uint32_t rounds_before_section = tiling.rounds - section_rounds;
  const uint32_t first_round = lesser(nth / tiles, rounds_before_section);
  const uint32_t width = first_round < rounds_before_section ? 1 : section_rounds;
  const uint32_t within = nth - first_round * tiles;
  const Cut unit{
      index, static_cast<int>(first_round + within % width), static_cast<int>(tiles - 1 - within / width), 0, 0, 0};
  return {unit, start_of_next_unit(tiling, unit, static_cast<int>(tiles)), request};
}

// Without chunks, such a part is one item at most. This gives what a Walk would, in much less code.
RAPT_HOST_DEVICE bool take_queued_item(WorkItem& item, const Extents& extents, const Tiling& tiling,
                                       const Lookup& lookup, const Cut& unit, int worker) {
  if (!item.take_rows(extents, tiling, unit.round, unit.tile)) return false;
  const KeyRange keys = item.keys_of_unit(tiling, unit.tile);
  item.keys = {lesser(tiling.start_of_run(item.request, keys, lookup.page_size.value), keys.end), keys.end};
  item.splits = item.arrivals = 1, item.split = 0;
  item.first_worker = worker, item.first_slot = 2 * worker;
  item.is_final = true, item.follows_chunks = item.begins_inside_chunk = item.has_unseen_keys = false;
  return true;
}

// The part for an entry of the whole batch.
RAPT_HOST_DEVICE Part find_queued_part(const Tiling& tiling, const CostedBatch& batch, const uint32_t* entries_before,
                                       int entry) {
  const Stretch all{0, 0, entries_before[batch.count]};
  if (entry >= all.end) return make_part(batch, {batch.count, 0, 0, 0, 0, 0}, {batch.count, 0, 0, 0, 0, 0});
  const Stretch found = find_stretch(batch.count, all, entry, [&](int index) { return entries_before[index]; });
  return queued_part(tiling, batch.requests[found.index], found.index, static_cast<uint32_t>(entry - found.begin));
}

}  // namespace rapt::core
