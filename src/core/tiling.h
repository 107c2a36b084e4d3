// How a kernel sees a request: as units of query rows.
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
  int chunk_slots = 0;  // per worker, for the units that workers share. If not 0, keys go in chunks: see chunks.h
  Divisor least_chunk_keys = {};
  int section_keys = 0;  // if workers may take units from a queue: the keys of all head tiles that fit L2 together
  int listed_keys = 0;   // if not 0, a tile is one token, and its keys are the places of that token's lists
  int page_run = 1;      // a power of two: in pages of a multiple of it, TMA copies so many keys at a time

  static Tiling of(const Dims& dims, int tile_rows, int kv_block_keys, int workers, int max_team, const Costs& costs,
                   int max_tile_heads = kMaxHeads) {
    const int head_tiles_per_kv_head = ceil_div(dims.group, lesser(tile_rows, max_tile_heads));
    const int tile_heads = ceil_div(dims.group, head_tiles_per_kv_head);
    const int head_tiles = dims.kv_heads * head_tiles_per_kv_head;
    int team = max_team;
    while (head_tiles % team != 0 || workers % team != 0) --team;
    const int parts = workers / team;
    const int tile_tokens = dims.group % tile_heads == 0 && dims.listed_keys == 0 ? tile_rows / tile_heads : 1;
    return {.tile_heads = tile_heads,
            .head_tiles_per_kv_head = head_tiles_per_kv_head,
            .tile_tokens = tile_tokens,
            .kv_block_keys = kv_block_keys,
            .team = team,
            .rounds = head_tiles / team,
            .parts = parts,
            .splitting_parts = parts,
            .costs = costs,
            .by_tile_heads = Divisor::of(tile_heads),
            .by_head_tiles_per_kv_head = Divisor::of(head_tiles_per_kv_head),
            .by_tile_tokens = Divisor::of(tile_tokens),
            .by_team = Divisor::of(team),
            .listed_keys = dims.listed_keys};
  }

  RAPT_HOST_DEVICE int workers() const { return parts * team; }
  RAPT_HOST_DEVICE int tile_rows() const { return tile_tokens * tile_heads; }
  // A worker leaves at most two partial results: of its first unit and of its last.
  int partial_slots() const {
    if (has_chunks()) return own_slot(workers());
    return splitting_parts > 1 ? 2 * splitting_parts * team : 0;
  }

  RAPT_HOST_DEVICE bool has_chunks() const { return chunk_slots > 0; }
  // Where a worker folds the units that it has to itself, and where a chunk may wait for that.
  RAPT_HOST_DEVICE int own_slot(int worker) const { return chunk_slots * workers() + 2 * worker; }
  RAPT_HOST_DEVICE int spare_slot(int worker) const { return own_slot(worker) + 1; }

  // The bits follow from `least_keys`, and only the speed from `slots`. A list is short, and stays whole.
  Tiling in_chunks(int least_keys, int slots) const {
    Tiling chunked = *this;
    if (listed_keys > 0) {
      chunked.splitting_parts = 1;
      return chunked;
    }
    chunked.chunk_slots = slots;
    chunked.least_chunk_keys = Divisor::of(round_up(least_keys, kv_block_keys));
    return chunked;
  }

  RAPT_HOST_DEVICE int tiles(const Request& request) const { return by_tile_tokens.quotient_up(request.q_count); }

  // Where a window begins inside a run, a unit takes the hidden keys before it too, or none of its steps would be runs.
  RAPT_HOST_DEVICE int start_of_run(const Request& request, KeyRange keys, int page_size) const {
    const bool has_runs = (page_size & (page_run - 1)) == 0 && keys.begin < lesser(keys.end, request.cached_count);
    return has_runs ? greater(keys.begin & -page_run, request.first_key) : keys.begin;
  }

  RAPT_HOST_DEVICE KeyRange tile_keys(const Request& request, int tile) const {
    if (listed_keys > 0) return {0, listed_keys};
    const int first_token = tile * tile_tokens;
    return keys_of_any(request, first_token, lesser(tile_tokens, request.q_count - first_token));
  }
};

}  // namespace rapt::core
