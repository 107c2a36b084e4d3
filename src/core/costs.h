// What a request costs a kernel. That has a closed form, so planning is not O(tiles).
#pragma once

#include "core/tiling.h"

namespace rapt::core {

// The sum of clamp(first + t * step, low, high) for t from 0 to count - 1.
RAPT_HOST_DEVICE int64_t clamped_series(int first, Divisor step, int count, int low, int high) {
  if (count <= 1) return count == 1 ? clamped(first, low, high) : 0;
  const int64_t below = lesser(step.quotient_up(greater(low - first, 0)), count);
  const int64_t not_above = lesser(step.quotient_up(greater(high - first, 0)), count);
  const int64_t between = not_above - below;
  return below * low + between * first + (below + not_above - 1) * between / 2 * step.value +
         (count - not_above) * high;
}

// The sum of min(offset, reach) for the offsets from 0 to count - 1.
RAPT_HOST_DEVICE int64_t ramp(int count, int reach) {
  const int rising = lesser(count, reach);
  return (int64_t{rising} * (2 * count - rising - 1)) >> 1;
}

// The pairs that queries at these positions see within their attention chunks, if the request's keys do not end there.
RAPT_HOST_DEVICE int64_t pairs_in_chunks(const Request& request, KeyRange positions) {
  const int chunk = request.attention_chunk;
  const int64_t of_chunk = ramp(chunk, request.left) + ramp(chunk, request.right);
  int64_t pairs = 0;
  RAPT_ROLLED
  for (int side = 0; side < 2; ++side) {
    const int offset = (side == 0 ? positions.begin : positions.end) - request.first_key;
    const int chunks = static_cast<int>(static_cast<uint32_t>(offset) / chunk), rest = offset - chunks * chunk;
    pairs = chunks * of_chunk + ramp(rest, request.left) - ramp(chunk - rest, request.right) + offset - pairs;
  }
  return pairs;
}

// The pairs that spans add to the windows of queries at these positions. Of many spans, some stand for the others.
RAPT_HOST_DEVICE int64_t pairs_in_spans(const Request& request, KeyRange positions) {
  constexpr int kMostSamples = 32;
  const int stride = ceil_div(request.span_count, kMostSamples);
  int64_t pairs = 0;
  RAPT_ROLLED
  for (int turn = 0; turn / 2 * stride < request.span_count; ++turn) {
    const int nth = turn / 2 * stride;
    const int begin = greater(request.spans[nth].begin, request.first_key);
    const int size = greater(lesser(request.spans[nth].end, request.end_key()) - begin, 0);
    const int before = clamped((turn % 2 == 0 ? positions.begin : positions.end) - begin, 0, size);
    const int64_t to_left = ramp(before, greater(request.span_left, request.left)) - ramp(before, request.left);
    const int64_t to_right = ramp(size - before, kUnbounded) - ramp(size - before, request.right);
    pairs += (to_left - to_right) * (turn % 2 == 0 ? -1 : 1) * lesser(stride, request.span_count - nth);
  }
  return pairs;
}

// From the `keys` of some first tiles of so many tokens, under the windows alone. A tile's keys are about those of its
// mean query, and one for each further token. The result never falls as tiles are added.
RAPT_HOST_DEVICE int64_t keys_with_blocks(const Request& request, int tiles, int tokens, int64_t keys) {
  const KeyRange positions{greater(request.position(0), request.first_key),
                           greater(request.position(tiles * tokens), request.first_key)};
  int64_t pairs = lesser(keys, int64_t{1} << 36) * tokens;
  if (request.attention_chunk > 0)
    pairs = lesser(pairs, pairs_in_chunks(request, positions) + int64_t{tiles} * tokens * (tokens - 1));
  return (pairs + pairs_in_spans(request, positions)) / tokens;
}

// The cost of a request's first `tiles` tiles in one round.
RAPT_HOST_DEVICE int64_t cost_of_tiles(const Tiling& tiling, const Request& request, int tiles) {
  const Costs& costs = tiling.costs;
  const int tokens = lesser(request.q_count, tiling.tile_tokens);
  const int row_blocks = ceil_div(tokens * tiling.tile_heads, costs.rows_per_block);
  const int per_key = greater(costs.per_key_load, costs.per_key_and_row_block * row_blocks);
  const auto sum_from = [&](int first) {
    return clamped_series(first, tiling.by_tile_tokens, tiles, request.first_key, request.end_key());
  };
  const int position = request.position(0);
  int64_t keys = tiling.listed_keys > 0
                     ? int64_t{tiles} * tiling.listed_keys
                     : sum_from(position + tokens + request.right) - sum_from(position - request.left);
  if (request.has_blocks()) keys = keys_with_blocks(request, tiles, tokens, keys);
  // Only wild offsets reach the cap, which keeps sums of costs from overflowing.
  return int64_t{tiles} * costs.per_unit + lesser(keys, int64_t{1} << 36) * per_key;
}

// Requests without queries cost a little too, so that a long run of them is spread over the parts.
RAPT_HOST_DEVICE int64_t cost_of_request(const Tiling& tiling, const Request& request) {
  if (request.q_count == 0) return 1 + tiling.costs.per_unit / 8;
  return tiling.rounds * cost_of_tiles(tiling, request, tiling.tiles(request));
}

}  // namespace rapt::core
