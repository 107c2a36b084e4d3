// Attention chunks and spans: the windows that they leave, and what the planner takes them to cost.
#include <gtest/gtest.h>

#include "core/costs.h"
#include "support.h"

namespace rapt::core {
namespace {

using test::Random;

bool sees_by_definition(const Request& request, const std::vector<KeyRange>& spans, int token, int key) {
  const int position = request.position(token), first = request.first_key, chunk = request.attention_chunk;
  bool sees = position - request.left <= key && key <= position + request.right;
  if (chunk > 0) sees &= position >= first && (position - first) / chunk == (key - first) / chunk;
  for (const KeyRange span : spans)
    sees |= span.contains(position) && span.contains(key) && key >= position - request.span_left;
  return sees && first <= key && key < request.end_key();
}

Request with_spans(Request request, const std::vector<KeyRange>& spans, int span_left = kUnbounded) {
  request.spans = spans.data(), request.span_count = static_cast<int>(spans.size()), request.span_left = span_left;
  return request;
}

Request prompt(int queries, int keys) {
  return {.left = kUnbounded, .q_count = queries, .cached_count = keys, .key_count = keys};
}

Tiling tiles_of(int tokens) {
  const Costs per_key{.per_key_load = 1, .rows_per_block = tokens};
  return Tiling::of({.q_heads = 1, .kv_heads = 1, .group = 1}, tokens, 64, 1, 1, per_key);
}

TEST(Blocks, WindowsAreAsDefinedAndNeverFall) {
  for (int seed = 0; seed < 2000; ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    std::vector<KeyRange> spans(random.between(0, 9));
    for (int at = 0; KeyRange & span : spans)
      span.begin = at += random.between(0, 6), span.end = at += random.between(0, 9);
    Request request =
        with_spans(prompt(random.between(1, 50), random.between(0, 60)), spans, random.one_of({kUnbounded, 0, 3}));
    request.left = random.one_of({kUnbounded, 0, 5}), request.right = random.one_of({kUnbounded, 0, 0, 2});
    request.attention_chunk = random.one_of({0, 1, 7, 16});
    request.first_key = random.between(0, request.key_count / 3);
    request.hidden_at_end = random.between(0, request.key_count / 3);
    const int first = random.between(0, request.q_count - 1), tokens = random.between(1, request.q_count - first);
    request.keep_spans_of(first, tokens);
    KeyRange before{};
    int64_t cost_before = 0;
    for (int token = first; token < first + tokens; ++token) {
      const KeyRange keys = keys_in_window(request, token);
      for (int key = 0; key < request.key_count; ++key)
        ASSERT_EQ(keys.contains(key), sees_by_definition(request, spans, token, key)) << token << " " << key;
      ASSERT_TRUE(before.begin <= keys.begin && before.end <= keys.end && keys.begin <= keys.end) << token;
      before = keys;
    }
    const Tiling tiling = tiles_of(random.one_of({1, 4, 16}));
    for (int tiles = 0; tiles <= tiling.tiles(request); ++tiles)
      ASSERT_LE(std::exchange(cost_before, cost_of_tiles(tiling, request, tiles)),
                cost_of_tiles(tiling, request, tiles));
  }
}

void expect_cost_near_that_of_the_tiles(const Request& request) {
  const Tiling tiling = tiles_of(32);
  std::vector<double> keys_before = {0};
  for (int tile = 0; tile < tiling.tiles(request); ++tile)
    keys_before.push_back(keys_before.back() + tiling.tile_keys(request, tile).size());
  for (int tiles = 0; tiles <= tiling.tiles(request); ++tiles)
    ASSERT_NEAR(static_cast<double>(cost_of_tiles(tiling, request, tiles)), keys_before[tiles],
                0.05 * keys_before.back());
}

TEST(Blocks, AttentionChunksCostTheirKeys) {
  for (const int right : {0, kUnbounded}) {
    for (const int left : {300, kUnbounded}) {
      Request request = prompt(8000, 20'480);
      request.attention_chunk = 2048, request.left = left, request.right = right;
      expect_cost_near_that_of_the_tiles(request);
    }
  }
}

TEST(Blocks, SpansCostTheirKeys) {
  expect_cost_near_that_of_the_tiles(with_spans(prompt(4096, 4096), {{0, 4000}}));
  std::vector<KeyRange> images;
  for (int begin = 10; begin < 30'000; begin += 1130) images.push_back({begin, begin + 1120});
  for (const int span_left : {511, kUnbounded}) {
    Request request = with_spans(prompt(30'600, 30'600), images, span_left);
    request.left = 511;
    expect_cost_near_that_of_the_tiles(request);
  }
}

}  // namespace
}  // namespace rapt::core
