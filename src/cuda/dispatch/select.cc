#include "cuda/dispatch/select.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <cmath>
#include <optional>
#include <utility>

#include "core/capacity.h"
#include "cuda/gpu.h"
#include "cuda/kernels/decode/config.h"
#include "cuda/kernels/latent/config.h"
#include "cuda/runtime/tensor_maps.h"

namespace rapt::gpu {
namespace {

std::atomic<std::optional<Variant>> forced_variant;

int64_t typical_tokens(const core::CheckedBatch& batch, const core::Problem& problem) {
  const int64_t mean = core::ceil_div(problem.q_rows, std::max(batch.view.requests, 1));
  return batch.max_q_len > 0 ? std::min(mean, batch.max_q_len) : mean;
}

// The kernels for head dims up to 256 from best to worst, if all could serve.
std::array<Variant, 3> preferences(const core::CheckedBatch& batch, const core::Problem& problem) {
  using enum Variant;
  const int64_t rows = typical_tokens(batch, problem) * problem.dims.group;
  if (rows > decode::kMaxMathWarps * decode::kWarpRows) return {kPrefill, kGeneral, kDecode};
  if (rows > core::kMostDecodeRows) return {kPrefill, kDecode, kGeneral};
  return {kDecode, kPrefill, kGeneral};
}

// What each block would get, in whole steps.
double keys_per_block(const core::Tiling& tiling, const Call& call) {
  const int64_t tokens = std::max<int64_t>(typical_tokens(call.batch, call.problem), 1);
  const auto tiles = static_cast<double>(core::ceil_div<int64_t>(tokens, tiling.tile_tokens));
  const double keys = most_cached_and_fresh_keys(call.batch.view, call.problem);
  return std::ceil(keys / tiling.kv_block_keys * tiles * tiling.rounds / tiling.parts) * tiling.kv_block_keys;
}

// What a block of the latent kernel would take. Tiles of fewer heads mean more steps, but less of Q and of partial
// results for each SM to move; and the more blocks read the same keys side by side, the less comes from DRAM.
double latent_clocks(const core::Tiling& tiling, const Call& call) {
  constexpr double kClocksPerRow = 80;
  constexpr double kDramClocksPerKey = 84;
  const double keys = keys_per_block(tiling, call);
  const double per_key =
      std::max<double>(tiling.costs.per_key_load, keys > 2 * latent::kKvBlockKeys ? kDramClocksPerKey / tiling.team : 0);
  const int64_t tokens = std::clamp<int64_t>(typical_tokens(call.batch, call.problem), 1, tiling.tile_tokens);
  // A tie goes to the larger team, which reads the keys from DRAM less often.
  return keys * per_key + static_cast<double>(tokens * tiling.tile_heads) * kClocksPerRow - tiling.team;
}

// The striped kernel starts and ends some 5 us sooner than the latent kernel, and takes longer over each key.
bool is_short_for_striped(const core::Tiling& tiling, const Call& call) {
  return keys_per_block(tiling, call) <= (latent::has_own_values(call.problem) ? 128 : 192);
}

bool has_latent_tails(const core::Problem& problem) {
  const int tail_dim = problem.dims.head_dim - problem.main_dim;
  return tail_dim == 0 || (tail_dim <= latent::kTailChannels && problem.main_dim <= latent::kMainChannels);
}

// Whether the batch may hold both kinds of request, and is large enough to gain by it. Without a plan that takes more,
// as the planner kernel must run first.
bool may_be_mixed(const Call& call) {
  const auto& [batch, problem, has_plan, is_captured] = call;
  const core::BatchView& view = batch.view;
  if (!view.queries.indptr || view.requests < 2 || problem.q_rows <= view.requests) return false;
  const int64_t bound = is_captured ? batch.hinted_max_q_len : batch.max_q_len;
  const int longest = static_cast<int>(bound > 0 ? std::min<int64_t>(bound, problem.q_rows) : problem.q_rows);
  const bool is_uniform = !is_captured && int64_t{longest} * view.requests == problem.q_rows;
  if (is_uniform || core::event_of_request(longest, problem.dims.group) == core::Event::kDecode) return false;
  const double keys = most_cached_keys(view, problem);
  const bool is_prompts_alone = !batch.form.is_paged && !batch.form.has_fresh && keys <= problem.q_rows;
  return !is_prompts_alone && keys * key_bytes(problem.dims) > (has_plan ? 8e6 : 50e6);
}

// Over more keys, larger tiles fill the SMs by splitting, and read each key less often.
bool has_short_tiles_for_one_wave(const core::Tiling& tiling, const Call& call) {
  constexpr double kMostKeys = 768;
  const int requests = call.batch.view.requests;
  const int64_t tiles =
      requests * core::ceil_div<int64_t>(typical_tokens(call.batch, call.problem), tiling.tile_tokens);
  const double keys = most_cached_and_fresh_keys(call.batch.view, call.problem);
  return tiles * tiling.rounds <= tiling.workers() && keys <= kMostKeys * requests;
}

// The least comes first.
double rank_by_speed(const Launch& launch, const std::array<Variant, 3>& order, const Call& call) {
  using enum Variant;
  const core::Tiling& tiling = launch.all_programs[0].tiling;
  const auto place_of = [&](Variant variant) {
    return static_cast<double>(std::ranges::find(order, variant) - order.begin());
  };
  constexpr double kFirst = -1, kAfterLatent = 0, kJustBefore = -0.5;
  switch (launch.variant) {
    case kMixed:
      return may_be_mixed(call) ? kFirst : core::kInfinity;
    case kPrefill64:
      return has_short_tiles_for_one_wave(tiling, call) ? place_of(kPrefill) + kJustBefore : core::kInfinity;
    case kStriped:
      return is_short_for_striped(tiling, call) ? kFirst : kAfterLatent;
    case kLatent:
    case kLatent32:
      return -1 / latent_clocks(tiling, call);
    default:
      return place_of(launch.variant);
  }
}

// A request must meet the same program in any batch. So where the mixed kernel can serve, it does, or for uniform
// queries that one of its programs which they would get. Elsewhere the choice ignores the batch.
double rank_for_invariance(const Launch& launch, bool is_mixed_able, const Call& call) {
  using enum Variant;
  const std::optional<core::Event> kind = kind_of_all(call.batch.view, call.problem.dims.group);
  if (is_mixed_able && kind && launch.variant == (kind == core::Event::kDecode ? kDecode : kPrefill)) return -1;
  constexpr std::array kOrder = {kMixed, kPrefill, kLatent, kGeneral};
  return static_cast<double>(std::ranges::find(kOrder, launch.variant) - kOrder.begin());
}

bool has_like_sources(const core::KeyForm& form, const core::Problem& problem) {
  return !form.has_fresh ||
         (problem.dims.kv_dtype == problem.dims.dtype && problem.fresh.k_scale == problem.cached.k_scale &&
          problem.fresh.v_scale == problem.cached.v_scale);
}

// See PagedKv.
bool has_32_bit_pool(const core::SourceView& cache) {
  return std::in_range<int32_t>(cache.pages) &&
         std::ranges::all_of(
             std::array{cache.k.page_stride, cache.k.slot_stride, cache.v.page_stride, cache.v.slot_stride},
             [](int64_t stride) { return std::in_range<uint32_t>(stride); });
}

bool can_serve(Family family, const core::KeyForm& form, const core::Problem& problem) {
  if (family == Family::general) return true;
  if (!inputs_are_aligned(problem) || problem.score.has_rope) return false;
  const bool has_plain_output = problem.out.dtype == problem.dims.dtype && problem.out.rows.is_aligned_to(16);
  if (family == Family::striped)
    return has_plain_output && has_latent_tails(problem) && has_like_sources(form, problem);
  const bool is_whole = problem.main_dim == problem.dims.head_dim;
  const bool suits_decode = is_whole && has_like_sources(form, problem) && has_32_bit_pool(problem.cached);
  if (family == Family::decode) return suits_decode;
  if (!has_plain_output || !can_map_packed(problem, problem.q)) return false;
  if (family == Family::latent)
    return has_latent_tails(problem) && (is_whole || can_map_packed(problem, problem.q_tail));
  return can_map_packed(problem, problem.out.rows) && (family == Family::prefill ? is_whole : suits_decode);
}

}  // namespace

bool inputs_are_aligned(const core::Problem& problem) {
  return std::ranges::all_of(std::array{problem.q, problem.q_tail, problem.cached.k, problem.cached.k_tail,
                                        problem.cached.v, problem.fresh.k, problem.fresh.k_tail, problem.fresh.v},
                             [](const core::RowsView& rows) { return rows.is_aligned_to(16); }) &&
         (problem.main_dim == problem.dims.head_dim || problem.main_dim % 8 == 0);
}

bool mixed_can_serve(const std::vector<Launch>& launches, const core::KeyForm& form, const core::Problem& problem) {
  return std::ranges::count(launches, Variant::kMixed, &Launch::variant) > 0 && can_serve(Family::mixed, form, problem);
}

std::optional<core::Event> kind_of_all(const core::BatchView& batch, int group) {
  if (batch.queries.indptr) return std::nullopt;
  return core::event_of_request(static_cast<int>(batch.queries.pages), group);
}

size_t choose_launch(const std::vector<Launch>& launches, const Call& call) {
  const core::Problem& problem = call.problem;
  const auto serves = [&](const Launch& launch) { return can_serve(launch.kernel->family, call.batch.form, problem); };
  const std::array order = preferences(call.batch, problem);
  const std::optional<Variant> forced = forced_variant;
  const bool is_invariant = !launches.empty() && launches.front().is_batch_invariant();
  const bool is_mixed_able = is_invariant && mixed_can_serve(launches, call.batch.form, problem);
  const Launch* best = nullptr;
  double best_rank = 0;
  for (const Launch& launch : launches) {
    const double rank = launch.variant == forced ? -core::kInfinity
                        : is_invariant           ? rank_for_invariance(launch, is_mixed_able, call)
                                                 : rank_by_speed(launch, order, call);
    if ((best == nullptr || rank < best_rank) && serves(launch)) best = &launch, best_rank = rank;
  }
  if (best != nullptr) return best - launches.data();
  core::fail<Error::Kind::kRuntime>("this build of Rapt has no kernel for ", problem.dims.dtype, " at head_dim ",
                                    problem.dims.head_dim, ": it was made with RAPT_KERNELS set");
}

bool may_replace_choice(const Launch& launch, const Call& call) {
  return !forced_variant.load() && can_serve(launch.kernel->family, call.batch.form, call.problem);
}

void force_kernel(std::string_view name) {
  const auto* found = std::ranges::find(kVariantNames, name);
  core::require(found != kVariantNames.end() || name.empty(), "name: no kernel is called '", name, "'");
  forced_variant = name.empty() ? std::nullopt : std::optional(static_cast<Variant>(found - kVariantNames.begin()));
}

}  // namespace rapt::gpu
