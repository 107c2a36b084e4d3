// How a kernel sees a request: as units of query rows, each with a cost.
#pragma once

#include "core/problem.h"
#include "core/visibility.h"

namespace rapt::core {

// In clocks of the processor that runs the kernel. Only their ratios matter.
struct Costs {
  int per_unit;  // loading the queries and storing the result; at least 1, or a cut could skip a unit
  // A key costs the larger of its load and its arithmetic, which is paid per started block of rows.
  int per_key_load;
  int per_key_and_row_block;
  int rows_per_block;
  int per_combine;    // what splitting a unit at all adds to the time
  int per_split;      // and what each split adds to the merge
  int least_share;    // no part gets less
  int slack_percent;  // how much longer a share may grow, at no loss, so that cuts fall between units
};

// A unit is a tile of heads by a tile of tokens, at most one kernel tile of packed rows, with all the keys they see.
// A part is one stretch of the sequence of units. It is run by a team of workers, each on its own head tile:
// neighbouring heads share DRAM pages, so reading them side by side is 2 to 4% faster.
struct Tiling {
  int tile_heads;  // query heads of one KV head
  int head_tiles_per_kv_head;
  int tile_tokens;
  int kv_block_keys;  // keys are split at multiples of this from a unit's first key
  int team;
  int rounds;  // head tiles per member of a team
  int parts;
  int splitting_parts;  // how many parts have scratch for partial results
  Costs costs;
  Divisor by_tile_heads;
  Divisor by_head_tiles_per_kv_head;
  Divisor by_tile_tokens;
  Divisor by_team;
  // If not 0, every unit is cut into at most so many chunks, by a rule that looks at its request alone. Each chunk is
  // an item with a partial result, whoever runs it. Parts then decide the speed, and never the bits.
  int most_chunks = 0;
  int least_chunk_keys = 0;
  int section_keys = 0;  // if workers may take units from a queue: the keys of all head tiles that fit L2 together

  static Tiling of(const Dims& dims, int tile_rows, int kv_block_keys, int workers, int max_team, const Costs& costs,
                   int max_tile_heads = kMaxHeads) {
    const int head_tiles_per_kv_head = ceil_div(dims.group, lesser(tile_rows, max_tile_heads));
    const int tile_heads = ceil_div(dims.group, head_tiles_per_kv_head);
    const int head_tiles = dims.kv_heads * head_tiles_per_kv_head;
    int team = max_team;
    while (head_tiles % team != 0 || workers % team != 0) --team;
    const int parts = workers / team;
    const int tile_tokens = dims.group % tile_heads == 0 ? tile_rows / tile_heads : 1;
    return {tile_heads,
            head_tiles_per_kv_head,
            tile_tokens,
            kv_block_keys,
            team,
            head_tiles / team,
            parts,
            parts,
            costs,
            Divisor::of(tile_heads),
            Divisor::of(head_tiles_per_kv_head),
            Divisor::of(tile_tokens),
            Divisor::of(team)};
  }

  RAPT_HOST_DEVICE int workers() const { return parts * team; }
  RAPT_HOST_DEVICE int tile_rows() const { return tile_tokens * tile_heads; }
  // A worker leaves at most two partial results: of its first unit and of its last. With chunks, it has a set of slots
  // for the units that it runs alone, and one for the unit that it hands on.
  int partial_slots() const {
    if (most_chunks > 0) return 2 * workers() * most_chunks;
    return splitting_parts > 1 ? 2 * splitting_parts * team : 0;
  }

  Tiling in_chunks(int most, int least_keys) const {
    Tiling chunked = *this;
    chunked.most_chunks = most;
    chunked.least_chunk_keys = least_keys;
    // Merging costs the same wherever the cuts fall.
    chunked.costs.per_combine = chunked.costs.per_split = 0;
    return chunked;
  }

  // Where a unit's keys may be cut: at multiples of this from the first.
  RAPT_HOST_DEVICE int keys_between_cuts(const Request& request, int unit_keys) const {
    if (most_chunks == 0) return kv_block_keys;
    // Enough for the request to fill a GPU by itself. Short chunks slow a large batch, so only short units get them.
    constexpr uint32_t kEnoughItems = 128;
    const uint32_t units = lesser<int>(tiles(request), kEnoughItems) * rounds * team;
    const uint32_t shortest = static_cast<uint32_t>(unit_keys) / least_chunk_keys;
    const uint32_t wanted = greater(lesser(shortest, 4U), shortest / 2);
    const uint32_t chunks =
        greater(lesser(lesser<uint32_t>(wanted, most_chunks), kEnoughItems / greater(units, 1U)), 1U);
    return static_cast<int>(greater(ceil_div<uint32_t>(unit_keys, chunks * kv_block_keys), 1U)) * kv_block_keys;
  }

  RAPT_HOST_DEVICE int tiles(const Request& request) const { return by_tile_tokens.quotient_up(request.q_count); }

  RAPT_HOST_DEVICE KeyRange tile_keys(const Request& request, int tile) const {
    const int first_token = tile * tile_tokens;
    return keys_of_any(request, first_token, lesser(tile_tokens, request.q_count - first_token));
  }
};

// The sum of clamp(first + t * step, low, high) for t from 0 to count - 1.
RAPT_HOST_DEVICE int64_t clamped_series(int first, Divisor step, int count, int low, int high) {
  if (count <= 1) return count == 1 ? clamped(first, low, high) : 0;
  const int64_t below = lesser(step.quotient_up(greater(low - first, 0)), count);
  const int64_t not_above = lesser(step.quotient_up(greater(high - first, 0)), count);
  const int64_t between = not_above - below;
  return below * low + between * first + (below + not_above - 1) * between / 2 * step.value +
         (count - not_above) * high;
}

// The cost of a request's first `tiles` tiles in one round. It has a closed form, so planning is not O(tiles).
RAPT_HOST_DEVICE int64_t cost_of_tiles(const Tiling& tiling, const Request& request, int tiles) {
  const Costs& costs = tiling.costs;
  const int tokens = lesser(request.q_count, tiling.tile_tokens);
  const int row_blocks = ceil_div(tokens * tiling.tile_heads, costs.rows_per_block);
  const int per_key = greater(costs.per_key_load, costs.per_key_and_row_block * row_blocks);
  const auto sum_from = [&](int first) {
    return clamped_series(first, tiling.by_tile_tokens, tiles, request.first_key, request.end_key());
  };
  const int position = request.position(0);
  const int64_t keys = sum_from(position + tokens + request.right) - sum_from(position - request.left);
  // Only wild offsets reach the cap, which keeps sums of costs from overflowing.
  return int64_t{tiles} * costs.per_unit + lesser(keys, int64_t{1} << 36) * per_key;
}

// Requests without queries cost a little too, so that a long run of them is spread over the parts.
RAPT_HOST_DEVICE int64_t cost_of_request(const Tiling& tiling, const Request& request) {
  if (request.q_count == 0) return 1 + tiling.costs.per_unit / 8;
  return tiling.rounds * cost_of_tiles(tiling, request, tiling.tiles(request));
}

}  // namespace rapt::core
