#include <gtest/gtest.h>

#include <algorithm>
#include <map>
#include <numeric>
#include <set>
#include <tuple>

#include "core/dynamic_scheduler.h"
#include "core/host_plan.h"
#include "core/items.h"
#include "support.h"

namespace rapt::core {
namespace {

using test::index_array;
using test::Random;

constexpr int kSeeds = 3000;
constexpr int kRoom = 1 << 20;  // keys that each request could hold

struct Scenario {
  Dims dims{};
  Tiling tiling{};
  Lookup lookup{.page_size = Divisor::of(1)};
  int left = kUnbounded;
  int right = kUnbounded;
  std::vector<int> q_indptr = {0};
  std::vector<int> q_lengths;
  std::vector<int> cached_lengths;
  std::vector<int> fresh_lengths;
  std::vector<int> first_keys;
  int q_rows = 0;

  int requests() const { return static_cast<int>(q_lengths.size()); }

  void add(int queries, int cached, int fresh = 0, int first_key = 0, int unused_rows = 0) {
    q_rows += queries + unused_rows;
    q_indptr.push_back(q_rows);
    q_lengths.push_back(queries);
    cached_lengths.push_back(cached);
    fresh_lengths.push_back(fresh);
    first_keys.push_back(first_key);
  }

  std::vector<Request> resolve() const {
    const auto keys = [](const std::vector<int>& lengths) {
      return Slices{.lengths = index_array(lengths), .pages = kRoom, .list_size = kRoom};
    };
    const BatchView batch{
        .requests = requests(),
        .has_fresh = true,
        .queries = {.indptr = index_array(q_indptr), .lengths = index_array(q_lengths), .list_size = kMaxRows},
        .cached = keys(cached_lengths),
        .fresh = keys(fresh_lengths),
        .first_keys = index_array(first_keys),
        .left = left,
        .right = right,
        .lookup = lookup};
    std::vector<Request> resolved(requests());
    for (int index = 0; index < requests(); ++index) resolved[index] = resolve_request(batch, index);
    return resolved;
  }

  // As the API's documentation has it. The range may be inverted.
  KeyRange visible_keys(int request, int token) const {
    const int keys = cached_lengths[request] + fresh_lengths[request];
    const int position = token + keys - q_lengths[request];
    return {std::max(first_keys[request], position - left), std::min(keys, position + right + 1)};
  }
};

Dims heads(int kv_heads, int group) { return {.q_heads = kv_heads * group, .kv_heads = kv_heads, .group = group}; }

Scenario random_scenario(Random& random) {
  Scenario scenario;
  const int kv_heads = random.one_of({1, 2, 3, 4});
  scenario.dims = heads(kv_heads, random.one_of({1, 1, 2, 4, 7, 19}));
  const Costs costs{.per_unit = random.one_of({1, 50, 3000}),
                    .per_key_load = random.one_of({0, 1, 40}),
                    .per_key_and_row_block = random.one_of({0, 3, 100}),
                    .rows_per_block = random.one_of({1, 8, 64}),
                    .per_combine = random.one_of({0, 30, 5000}),
                    .per_split = random.one_of({0, 10, 1000}),
                    .least_share = random.one_of({0, 0, 100, 20'000}),
                    .slack_percent = random.one_of({0, 3, 50})};
  const int tile_rows = random.one_of({1, 4, 16, 64});
  const int kv_block_keys = random.one_of({1, 16, 64});
  const int workers = random.one_in(2) ? random.between(1, 12) : random.between(1, 300);
  scenario.tiling = Tiling::of(scenario.dims, tile_rows, kv_block_keys, workers, random.between(1, 8), costs);
  if (random.one_in(3)) scenario.tiling.splitting_parts = random.between(0, scenario.tiling.parts);
  if (random.one_in(3)) scenario.left = random.between(0, 200);
  if (random.one_in(2)) scenario.right = random.one_in(3) ? random.between(0, 50) : 0;

  const bool are_alike = random.one_in(4);
  int queries = 0;
  int cached = 0;
  for (int index = 0, count = random.between(0, random.one_of({2, 12})); index < count; ++index) {
    if (index == 0 || !are_alike) {
      queries = random.between(0, random.one_of({1, 4, 40}));
      cached = random.between(0, random.one_of({0, 10, 300, 20'000}));
    }
    const int fresh = !are_alike && random.one_in(3) ? random.between(0, 60) : 0;
    const int first_key = !are_alike && random.one_in(4) ? random.between(0, cached + fresh) : 0;
    scenario.add(queries, cached, fresh, first_key, random.one_of({0, 0, 3}));
  }
  scenario.tiling.page_run = random.one_of({1, 16});
  scenario.lookup.page_size = Divisor::of(random.one_of({1, 24, 32}));
  return scenario;
}

struct Split {
  int worker;
  WorkItem item;
};

// What the workers do, gathered in the workers' order.
struct Trace {
  std::map<std::tuple<int, int, int>, std::vector<Split>> units;  // by request, first token and first head
  std::set<int> reported;
};

// Every entry of the queue, each as if a worker of its own had claimed it.
std::vector<Part> queued_parts(const Tiling& tiling, const std::vector<Request>& requests) {
  std::vector<uint32_t> entries_before = {0};
  for (const Request& request : requests)
    entries_before.push_back(entries_before.back() + queue_entries(tiling, request));
  const CostedBatch batch{requests.data(), nullptr, static_cast<int>(requests.size())};
  std::vector<Part> parts(entries_before.back() + 1);  // the one past the end must be empty
  for (int entry = 0; entry < std::ssize(parts); ++entry) {
    parts[entry] = find_queued_part(tiling, batch, entries_before.data(), entry);
  }
  return parts;
}

Trace trace_of(const Scenario& scenario) {
  const Tiling& tiling = scenario.tiling;
  const std::vector<Request> requests = scenario.resolve();
  const std::vector<Part> parts =
      tiling.section_keys > 0 ? queued_parts(tiling, requests) : plan_parts(tiling, requests);
  const Problem problem{
      .dims = scenario.dims, .q_rows = scenario.q_rows, .cached = {.pages = kRoom}, .fresh = {.pages = kRoom}};
  Trace trace;
  for (int worker = 0; worker < std::ssize(parts) * tiling.team; ++worker) {
    Walk walk{};
    for_each_item(
        Extents::of(problem), tiling, scenario.lookup, requests.data(), parts[worker / tiling.team], worker, walk,
        [&](const WorkItem& item) {
          trace.units[{item.request.index, item.first_token, item.first_head}].push_back({worker, item});
        },
        [&](Fault fault) { trace.reported.insert(fault.subject()); });
  }
  return trace;
}

// A unit's splits are all there, agree with each other, and pass the keys on without gap or overlap.
void check_splits(const Tiling& tiling, const std::vector<Split>& splits, std::set<int>& used_slots) {
  const WorkItem& first = splits.front().item;
  int next_key = first.keys.begin;
  for (int nth = 0; nth < std::ssize(splits); ++nth) {
    const auto& [worker, item] = splits[nth];
    ASSERT_EQ(item.splits, std::ssize(splits));
    ASSERT_EQ(item.split, nth);
    ASSERT_EQ(item.first_worker, splits.front().worker);
    ASSERT_EQ(worker, item.first_worker + nth * tiling.team);
    ASSERT_EQ(std::tie(item.tokens, item.heads), std::tie(first.tokens, first.heads));
    ASSERT_EQ(item.keys.begin, next_key);
    ASSERT_GE(item.keys.size(), 0);
    if (item.keys.size() > 0) {
      ASSERT_EQ((item.keys.begin - first.keys.begin) % tiling.kv_block_keys, 0);
    }
    next_key = item.keys.end;
    if (item.splits == 1) continue;
    const int slot = item.partial_slot(nth);
    ASSERT_GE(slot, 0);
    ASSERT_LT(slot, tiling.partial_slots());
    ASSERT_TRUE(used_slots.insert(slot).second);
  }
}

// A unit has the keys that its rows see, and no others but those of its first run.
void check_keys(const Scenario& scenario, const WorkItem& item, KeyRange keys) {
  KeyRange needed{kMaxKeys, 0};
  for (int token = item.first_token; token < item.first_token + item.tokens; ++token) {
    const KeyRange visible = scenario.visible_keys(item.request.index, token);
    if (visible.size() > 0) needed = {std::min(needed.begin, visible.begin), std::max(needed.end, visible.end)};
  }
  const int run = scenario.tiling.page_run;
  const int cached = scenario.cached_lengths[item.request.index];
  if (scenario.lookup.page_size.value % run == 0 && needed.size() > 0 && needed.begin < cached &&
      !scenario.tiling.has_chunks())
    needed.begin = std::max(needed.begin / run * run, item.request.first_key);
  ASSERT_EQ(keys.size(), std::max(needed.size(), 0));
  if (keys.size() > 0) {
    ASSERT_EQ(keys.begin, needed.begin);
  }
}

// Returns how many units were split.
int check_plan(const Scenario& scenario, const std::set<int>& faulty) {
  const Trace trace = trace_of(scenario);
  EXPECT_EQ(trace.reported, faulty);
  const Dims& dims = scenario.dims;
  std::map<std::pair<int, int>, int> times_finished;  // by row and head
  std::set<int> used_slots;
  int split_units = 0;
  for (const auto& [name, splits] : trace.units) {
    const WorkItem& item = splits.front().item;
    const KeyRange keys{item.keys.begin, splits.back().item.keys.end};
    check_splits(scenario.tiling, splits, used_slots);
    EXPECT_LE(item.rows(), scenario.tiling.tile_rows());
    EXPECT_EQ(item.first_head / dims.group, item.kv_head);
    EXPECT_EQ((item.first_head + item.heads - 1) / dims.group, item.kv_head);
    EXPECT_EQ(static_cast<bool>(item.request.fault), faulty.contains(item.request.index));
    if (item.request.fault) {
      EXPECT_EQ(keys.size(), 0);
    } else {
      check_keys(scenario, item, keys);
    }
    for (int row = 0; row < item.rows(); ++row) {
      ++times_finished[{item.request.q_begin + item.first_token + row / item.heads,
                        item.first_head + row % item.heads}];
    }
    split_units += splits.size() > 1 ? 1 : 0;
  }

  std::map<std::pair<int, int>, int> once_each;
  for (int request = 0; request < scenario.requests(); ++request) {
    const int end = std::min(scenario.q_indptr[request] + scenario.q_lengths[request], scenario.q_rows);
    for (int row = scenario.q_indptr[request]; row < end; ++row) {
      for (int head = 0; head < dims.q_heads; ++head) once_each[{row, head}] = 1;
    }
  }
  EXPECT_EQ(times_finished, once_each);
  return split_units;
}

// `spoil` may damage a scenario, and returns the requests that are then faulty.
template <class Spoil>
void check_random_plans(Spoil spoil) {
  int plans_with_splits = 0;
  for (int seed = 0; seed < kSeeds && !testing::Test::HasFailure(); ++seed) {
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    Random random(seed);
    Scenario scenario = random_scenario(random);
    const std::set<int> faulty = spoil(scenario, random);
    plans_with_splits += check_plan(scenario, faulty) > 0 ? 1 : 0;
  }
  EXPECT_GT(plans_with_splits, kSeeds / 20);
}

std::set<int> requests_beyond_q(const Scenario& scenario) {
  std::set<int> beyond;
  for (int request = 0; request < scenario.requests(); ++request) {
    const int queries = scenario.q_lengths[request];
    if (queries > 0 && scenario.q_indptr[request] + queries > scenario.q_rows) beyond.insert(request);
  }
  return beyond;
}

TEST(Planner, CoversEveryVisibleKeyOnce) {
  check_random_plans([](Scenario&, Random&) { return std::set<int>{}; });
}

// A unit's chunks are folded in order, counted in once each, and have slots that nothing else uses.
void check_chunks(const Tiling& tiling, const std::vector<Split>& chunks, std::set<int>& shared_slots) {
  const int slots = chunks.back().item.splits;
  int slot = -1;
  int arrivals = 0;
  for (int nth = 0; nth < std::ssize(chunks); ++nth) {
    const auto& [worker, item] = chunks[nth];
    const bool is_last = nth + 1 == std::ssize(chunks);
    slot += item.follows_chunks ? 0 : 1;
    arrivals += item.arrivals;
    EXPECT_EQ(item.split, slot);
    EXPECT_TRUE(!item.follows_chunks ||
                (slot == 0 && worker == chunks[0].worker && chunks[nth - 1].item.arrivals == 0));
    EXPECT_EQ(item.splits == 1, is_last && slots == 1);
    EXPECT_EQ(item.arrivals > 0, is_last || chunks[nth + 1].worker != worker);
    EXPECT_TRUE(item.arrivals == 0 || (arrivals == slot + 1 && item.splits == slots));
    EXPECT_EQ(item.first_slot, chunks[0].item.first_slot);
    EXPECT_TRUE(slots == 1 || item.first_worker == chunks[0].item.first_worker);
    if (item.first_slot == tiling.own_slot(worker)) {
      EXPECT_EQ(slots, 1);
    } else if (!item.follows_chunks) {
      EXPECT_LT(item.partial_slot(slot), tiling.own_slot(0));
      EXPECT_TRUE(shared_slots.insert(item.partial_slot(slot)).second);
    }
  }
  EXPECT_EQ(slot + 1, slots);
}

// From a request's first key, one size after the other.
std::set<int> chunk_borders(int least_keys) {
  std::set<int> borders = {0};
  for (int size = least_keys, left = 8; *borders.rbegin() < kRoom;) {
    borders.insert(*borders.rbegin() + size);
    if (--left == 0) size *= 2, left = 4;
  }
  return borders;
}

void check_chunk_keys(const Scenario& scenario, const std::vector<Split>& chunks) {
  const WorkItem& first = chunks.front().item;
  const KeyRange seen = keys_of_any(first.request, first.first_token, first.tokens);
  check_keys(scenario, first, seen);
  const int origin = first.request.first_key;
  const int step = scenario.tiling.kv_block_keys;
  const std::set<int> borders = chunk_borders(scenario.tiling.least_chunk_keys.value);
  int key = seen.size() == 0 ? seen.begin : origin + (seen.begin - origin) / step * step;
  for (const auto& [worker, item] : chunks) {
    EXPECT_EQ(item.keys.begin, key);
    EXPECT_EQ(item.begins_inside_chunk, !borders.contains(key - origin));
    EXPECT_TRUE(seen.size() == 0 || item.has_unseen_keys == (key < scenario.visible_keys(item.request.index, 0).begin));
    key = std::min(origin + *borders.upper_bound(key - origin), seen.end);
    EXPECT_EQ(item.keys.end, key);
  }
  EXPECT_EQ(key, seen.end);
}

TEST(Planner, ChunksCoverEveryKeyOnceAndFollowFromPositionAlone) {
  int shared_units = 0;
  int of_those_with_folds = 0;
  for (int seed = 0; seed < kSeeds / 3 && !HasFailure(); ++seed) {
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    Random random(seed);
    Scenario scenario = random_scenario(random);
    scenario.tiling.splitting_parts = scenario.tiling.parts;
    scenario.tiling = scenario.tiling.in_chunks(random.one_of({1, 40, 256}), random.between(2, 16));
    std::set<int> shared_slots;
    for (const auto& [name, chunks] : trace_of(scenario).units) {
      check_chunks(scenario.tiling, chunks, shared_slots);
      check_chunk_keys(scenario, chunks);
      if (chunks.front().worker == chunks.back().worker) continue;
      ++shared_units;
      of_those_with_folds += chunks[1].item.follows_chunks ? 1 : 0;
    }
  }
  EXPECT_GT(shared_units, kSeeds / 10);
  EXPECT_GT(of_those_with_folds, kSeeds / 30);
}

TEST(Queue, CoversEveryVisibleKeyOnceAndReportsFaults) {
  for (int seed = 0; seed < kSeeds / 3 && !HasFailure(); ++seed) {
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    Random random(seed);
    Scenario scenario = random_scenario(random);
    scenario.tiling = Tiling::of(scenario.dims, random.one_of({1, 4, 64}), 16, 132, 1, scenario.tiling.costs);
    scenario.tiling.section_keys = random.one_of({1, 500, 30'000, INT32_MAX});
    std::set<int> faulty;
    if (scenario.requests() > 0 && random.one_in(3)) {
      const int request = random.between(0, scenario.requests() - 1);
      scenario.q_lengths[request] = -1;
      faulty.insert(request);
    }
    EXPECT_EQ(check_plan(scenario, faulty), 0);
  }
}

TEST(Queue, HasAShortWayToTheItemsOfAWalk) {
  const auto fields = [](const WorkItem& item) {
    return std::tie(item.kv_head, item.first_head, item.heads, item.first_token, item.tokens, item.keys.begin,
                    item.keys.end, item.splits, item.split, item.arrivals, item.first_worker, item.first_slot,
                    item.is_final, item.follows_chunks, item.begins_inside_chunk, item.has_unseen_keys);
  };
  int items = 0;
  for (int seed = 0; seed < kSeeds / 10 && !HasFailure(); ++seed) {
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    Random random(seed);
    Scenario scenario = random_scenario(random);
    Tiling tiling = Tiling::of(scenario.dims, random.one_of({1, 4, 64}), 16, 132, 1, scenario.tiling.costs);
    tiling.section_keys = 500, tiling.page_run = 16;
    Extents extents = Extents::unbounded(scenario.dims.group);
    extents.q_rows = std::max(scenario.q_rows - random.one_of({0, 5}), 0);
    const std::vector<Request> requests = scenario.resolve();
    for (const Part& part : queued_parts(tiling, requests)) {
      const int worker = random.between(0, 131);
      Walk walk{};
      walk.start(part);
      const bool has_item = walk.advance(extents, tiling, scenario.lookup, requests, part, worker, [](Fault) {});
      WorkItem item{.request = walk.item.request};
      ASSERT_EQ(take_queued_item(item, extents, tiling, scenario.lookup, part.begin, worker), has_item);
      if (!has_item) continue;
      ASSERT_EQ(fields(item), fields(walk.item));
      ++items;
    }
  }
  EXPECT_GT(items, kSeeds);
}

TEST(Queue, MixesHeadsOnlyAtTheEndOfACausalRequest) {
  Tiling tiling = Tiling::of(heads(4, 1), 128, 128, 132, 1, {.per_unit = 1, .per_key_load = 1});
  tiling.section_keys = 512;
  Request request{};
  request.q_count = request.key_count = 256;
  using HeadsAndTiles = std::vector<std::pair<int, int>>;
  const auto order = [&](int right) {
    request.right = right;
    HeadsAndTiles units;
    for (int nth = 0; nth < queue_entries(tiling, request); ++nth) {
      const Cut unit = queued_part(tiling, request, 0, nth).begin;
      units.emplace_back(unit.round, unit.tile);
    }
    return units;
  };
  EXPECT_EQ(order(kUnbounded), (HeadsAndTiles{{0, 1}, {0, 0}, {1, 1}, {1, 0}, {2, 1}, {2, 0}, {3, 1}, {3, 0}}));
  EXPECT_EQ(order(0), (HeadsAndTiles{{0, 1}, {0, 0}, {1, 1}, {1, 0}, {2, 1}, {3, 1}, {2, 0}, {3, 0}}));
}

TEST(Queue, IsNotChosenForFewTilesOverManyKeys) {
  Tiling tiling = Tiling::of(heads(8, 4), 128, 128, 132, 1,
                             {.per_unit = 4000, .per_key_load = 20, .per_combine = 5000, .per_split = 1600});
  tiling.section_keys = 1 << 16;
  const auto prefers = [&](int64_t units, int keys) {
    return prefers_queue(tiling, units * (4000 + 20 * keys), units, keys);
  };
  EXPECT_FALSE(prefers(8, 65536));
  EXPECT_FALSE(prefers(140, 65536));
  EXPECT_TRUE(prefers(8, 128));
  EXPECT_TRUE(prefers(4096, 4096));
}

TEST(Planner, StaysInsideAShortQ) {
  check_random_plans([](Scenario& scenario, Random& random) {
    scenario.q_rows = random.between(0, scenario.q_rows);
    return requests_beyond_q(scenario);
  });
}

TEST(Planner, SkipsTheRowsOfAWildOffset) {
  check_random_plans([](Scenario& scenario, Random& random) {
    const int q_rows = scenario.q_rows + random.between(0, 20);
    scenario.add(random.one_of({1000, kMaxKeys}), random.between(0, 5000));
    scenario.q_rows = q_rows;
    return requests_beyond_q(scenario);
  });
}

TEST(Planner, ReportsFaultyRequestsAndRunsTheRest) {
  check_random_plans([](Scenario& scenario, Random& random) {
    std::set<int> faulty;
    for (int request = 0; request < scenario.requests(); ++request) {
      if (!random.one_in(4)) continue;
      const std::array entries = {&scenario.q_lengths, &scenario.cached_lengths, &scenario.fresh_lengths,
                                  &scenario.first_keys};
      const int which = random.between(0, 3);
      (*entries[which])[request] = which == 0 ? -1 : random.one_of({-1, kRoom + 1, INT32_MAX});
      faulty.insert(request);
    }
    return faulty;
  });
}

int64_t cost_by_definition(const Costs& costs, int rows, int keys) {
  const int per_key = std::max(costs.per_key_load, costs.per_key_and_row_block * ceil_div(rows, costs.rows_per_block));
  return costs.per_unit + int64_t{keys} * per_key;
}

TEST(Planner, ClosedFormOfTheCostEqualsALoop) {
  for (int seed = 0; seed < kSeeds; ++seed) {
    Random random(seed);
    const Scenario scenario = random_scenario(random);
    const Tiling& tiling = scenario.tiling;
    for (const Request& request : scenario.resolve()) {
      const int rows = std::min(request.q_count, tiling.tile_tokens) * tiling.tile_heads;
      int64_t cost = 0;
      for (int tile = 0; tile <= tiling.tiles(request); ++tile) {
        ASSERT_EQ(cost_of_tiles(tiling, request, tile), cost) << "seed " << seed << ", tile " << tile;
        cost += cost_by_definition(tiling.costs, rows, tiling.tile_keys(request, tile).size());
      }
    }
  }
}

std::vector<int64_t> loads_of_workers(const Scenario& scenario) {
  std::vector<int64_t> loads(scenario.tiling.workers());
  for (const auto& [name, splits] : trace_of(scenario).units) {
    for (const auto& [worker, item] : splits) {
      loads[worker] += cost_by_definition(scenario.tiling.costs, item.rows(), item.keys.size());
    }
  }
  return loads;
}

// No worker has more than an even share with its slack, and what rounding adds: a split's cost for the share and for
// each of its two ends, a step of keys, and the fixed cost of its first and last unit.
void check_balance(Scenario scenario) {
  constexpr int kTileRows = 64;
  constexpr int kKvBlockKeys = 64;
  constexpr Costs kCosts{.per_unit = 500,
                         .per_key_load = 40,
                         .per_key_and_row_block = 15,
                         .rows_per_block = 16,
                         .per_combine = 1500,
                         .per_split = 50,
                         .least_share = 2000,
                         .slack_percent = 3};
  scenario.dims = heads(8, 4);
  scenario.tiling = Tiling::of(scenario.dims, kTileRows, kKvBlockKeys, 1, 1, kCosts);
  const int64_t total = loads_of_workers(scenario).front();
  const int64_t rounding =
      3 * kCosts.per_combine + cost_by_definition(kCosts, kTileRows, kKvBlockKeys) + kCosts.per_unit;
  for (const int workers : {2, 7, 64, 132, 264}) {
    for (const int max_team : {1, 4}) {
      scenario.tiling = Tiling::of(scenario.dims, kTileRows, kKvBlockKeys, workers, max_team, kCosts);
      EXPECT_LE(std::ranges::max(loads_of_workers(scenario)),
                total / workers * (100 + kCosts.slack_percent) / 100 + rounding)
          << scenario.requests() << " requests, " << workers << " workers in teams of " << scenario.tiling.team;
    }
  }
}

TEST(Planner, CutsShortUnitsIntoSplitsWithinAStepOfEachOther) {
  constexpr int kKvBlockKeys = 32;
  // No share is then more than twice the cost of a split, which is what makes a unit short.
  constexpr Costs kCosts{
      .per_unit = 1700, .per_key_load = 56, .rows_per_block = 16, .per_combine = 3400, .least_share = 3000};
  int split_units = 0;
  for (int seed = 0; seed < kSeeds / 10; ++seed) {
    Random random(seed);
    Scenario scenario;
    scenario.dims = heads(1, 16);
    scenario.tiling = Tiling::of(scenario.dims, 16, kKvBlockKeys, 132, 1, kCosts);
    for (int count = random.between(1, 8); count > 0; --count) scenario.add(1, random.between(0, 600));
    for (const auto& [name, splits] : trace_of(scenario).units) {
      std::set<int> steps;
      for (const Split& split : splits) steps.insert(ceil_div(split.item.keys.size(), kKvBlockKeys));
      ASSERT_LE(*steps.rbegin() - *steps.begin(), 1) << "seed " << seed;
      split_units += splits.size() > 1 ? 1 : 0;
    }
  }
  EXPECT_GT(split_units, kSeeds / 10);
}

TEST(Planner, SpreadsShortUnlikeRequestsSoThatNoWorkerHasTwo) {
  constexpr Costs kCosts{.per_unit = 1000, .per_key_load = 16, .rows_per_block = 8, .per_combine = 3500};
  Scenario scenario;
  scenario.dims = heads(1, 8);
  scenario.tiling = Tiling::of(scenario.dims, 8, 16, 128, 1, kCosts);
  for (int request = 0; request < 40; ++request) scenario.add(1, 60 + request * 37 % 300);
  std::vector<int> items(scenario.tiling.workers());
  for (const auto& [name, splits] : trace_of(scenario).units) {
    for (const Split& split : splits) ++items[split.worker];
  }
  EXPECT_EQ(std::ranges::max(items), 1);
}

TEST(Planner, BalancesEvenBatches) {
  for (const int requests : {1, 3, 16, 17, 33, 200}) {
    Scenario scenario;
    for (int request = 0; request < requests; ++request) scenario.add(1, 32'768);
    check_balance(scenario);
  }
}

TEST(Planner, BalancesOneLongRequestAmongShortOnes) {
  for (const int long_one : {0, 60, 127}) {
    Scenario scenario;
    for (int request = 0; request < 128; ++request) scenario.add(1, request == long_one ? 500'000 : request);
    check_balance(scenario);
  }
}

TEST(Planner, BalancesCausalPrefillAmongDecodes) {
  Random random(0);
  Scenario scenario;
  scenario.right = 0;
  for (int request = 0; request < 50; ++request) scenario.add(1, random.between(1, 8000));
  scenario.add(4096, 4096);
  scenario.add(512, 20'000, 512);
  check_balance(scenario);
}

}  // namespace
}  // namespace rapt::core
