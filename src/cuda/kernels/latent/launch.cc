#include <numeric>

#include "cuda/kernels/latent/config.h"
#include "cuda/kernels/registry.h"
#include "cuda/runtime/tensor_map.h"

namespace rapt::gpu::latent {
namespace {

std::optional<Launch> configure(const Target& target, int tile_heads) {
  const core::Dims& dims = target.dims;
  const Instance* instance = find_instance_for("latent", dims);
  if (instance == nullptr || !target.gpu.is_hopper || tile_heads == 0) return std::nullopt;
  if (dims.listed_keys > 0 && dims.head_dim < kMainChannels) return std::nullopt;
  constexpr int kKeyClocks = 46;
  const core::Costs costs{.per_unit = 2000,
                          .per_key_load = kKeyClocks,
                          .rows_per_block = kRows,
                          .per_combine = 6000,
                          .per_split = 1,  // all of a unit's blocks share its combine
                          .least_share = kKvBlockKeys * kKeyClocks,
                          .slack_percent = 4};
  const auto tiling = core::Tiling::of(dims, kRows, kKvBlockKeys, target.sms, kMaxTeam, costs, tile_heads);
  // The slots for FP8 are the larger, so they also serve a run that needs another instantiation.
  Program program{
      .tiling = tiling, .slot_floats = slot_shape(core::is_fp8(instance->kv_dtype)).floats(), .shares_combine = true};
  if (target.is_batch_invariant) {
    program.slot_floats = kRows * partial_row_floats(kMainChannels);
    program.cut_into_chunks(std::clamp(32 * dims.group, 512, 2048));  // a fold takes as long as 4 keys per row
  }
  Launch launch{instance, {tiling.workers(), kThreads, kSharedBytes}, {program}};
  launch.declines.add_if(core::is_fp8(dims.dtype) || dims.listed_keys > 0, Feature::kOwnValues);
  launch.declines.add_if(dims.listed_keys > 0, Feature::kEarlyTail);
  return launch;
}

// 0 if the usual tiles have no more. With grouped heads of 512 channels, a prompt's keys outgrow L2, so a team's blocks
// had better share a KV head.
int fewer_heads(const core::Dims& dims) {
  if (dims.group > kRows / 2) return kRows / 2;
  const int team = std::gcd(dims.group, kMaxTeam);
  const bool is_grouped = dims.head_dim == dims.v_dim && dims.listed_keys == 0;
  return is_grouped && team > 1 ? dims.group / team : 0;
}

// Tiles of fewer heads mean more KV blocks, but less of Q and of partial results for each SM to move; and the more
// blocks read the same keys side by side, the less comes from DRAM.
Estimate estimate(const Launch& launch, const Call& call) {
  constexpr double kClocksPerRow = 80;
  const double dram_clocks_per_key = 2.0 * (kMainChannels + kTailChannels) / launch.gpu.bytes_per_clock;
  const core::Tiling& tiling = launch.tiling();
  const double keys = keys_per_block(tiling, call);
  const int readers = std::gcd(tiling.team, tiling.head_tiles_per_kv_head);
  const double per_key =
      std::max<double>(tiling.costs.per_key_load, keys > 2 * kKvBlockKeys ? dram_clocks_per_key / readers : 0);
  const int64_t tokens = std::clamp<int64_t>(call.typical_tokens(), 1, tiling.tile_tokens);
  // A tie goes to the larger team, which reads the keys from DRAM less often.
  return {Estimate::kGood, keys * per_key + static_cast<double>(tokens * tiling.tile_heads) * kClocksPerRow - readers};
}

TensorMaps make_maps(const Start& start) {
  const core::Problem& problem = start.params.problem;
  const core::Tiling& tiling = start.params.tiling;
  const core::KeyForm& form = start.call.batch.form;
  TensorMaps maps{};
  const int tail_dim = problem.dims.head_dim - problem.main_dim;
  const int per_channel = core::is_fp8(problem.dims.dtype) ? 2 : 1;  // of a map
  map_packed(problem, problem.q, problem.main_dim / per_channel, tiling.tile_heads, tiling.tile_tokens).encode(maps.q);
  maps.q_tail = maps.q;
  if (tail_dim > 0)
    map_packed(problem, problem.q_tail, tail_dim / per_channel, tiling.tile_heads, tiling.tile_tokens)
        .encode(maps.q_tail);
  const int per_key_channel = core::is_fp8(start.instance.kv_dtype) ? 2 : 1;
  if (problem.dims.listed_keys > 0 || !start.instance.copies_as_stored(problem.dims)) return maps;
  const bool has_own_values = core::has_own_values(problem);
  if (form.page_size % kPageRun != 0) {
    maps.streams_cached_rows =
        form.is_paged && problem.main_dim == kMainChannels && (!has_own_values || problem.dims.v_dim == kMainChannels);
    return maps;
  }
  const auto mapping = [&](const core::RowsView& rows, int channels) {
    return map_pages(rows, channels / per_key_channel, form.page_size, problem.dims.kv_heads, problem.cached.pages,
                     kPageRun);
  };
  const Mapping main = mapping(problem.cached.k, problem.main_dim);
  const Mapping tail = tail_dim > 0 ? mapping(problem.cached.k_tail, tail_dim) : main;
  const Mapping values = has_own_values ? mapping(problem.cached.v, problem.dims.v_dim) : main;
  maps.has_keys = main.is_possible() && tail.is_possible() && values.is_possible();
  if (maps.has_keys) main.encode(maps.main), tail.encode(maps.tail);
  if (maps.has_keys && has_own_values) values.encode(maps.values);
  return maps;
}

void start(const Start& start) {
  split_off_tails(start.params.problem);
  start(make_maps(start));
}

constexpr Features kAccepts =
    kCommonOptions.with({Feature::kTail, Feature::kEarlyTail, Feature::kTailInsideChunk, Feature::kUnlikeSources,
                         Feature::kLargePool, Feature::kSecondCache, Feature::kStatistics, Feature::kOutputNotForTma});

}  // namespace

const Instance* find_instance_for(std::string_view family, core::Dims dims) {
  constexpr int kLargestOtherDim = 256;
  if (dims.head_dim <= kLargestOtherDim || dims.head_dim % 8 != 0 || dims.v_dim % 8 != 0 || dims.v_dim > kMainChannels)
    return nullptr;
  dims.v_dim = 0;  // until a run shows that V is apart from K
  const Instance* found = find_wgmma_instance(family, dims);
  return found != nullptr && found->v_dim == 0 ? found : nullptr;
}

const Instance& instance_for(const Instance& found, const core::Problem& problem) {
  core::Dims dims = problem.dims;
  const bool has_whole_chunks = problem.main_dim % 16 == 0 && (!core::has_own_values(problem) || dims.v_dim % 16 == 0);
  const bool is_all_fp8 = has_whole_chunks && (!problem.has_fresh || dims.kv_dtype == dims.dtype);
  if (!core::has_own_values(problem)) {
    if (is_all_fp8 || !core::is_fp8(found.kv_dtype)) return found;
    dims.v_dim = 0;
  }
  if (core::is_fp8(dims.kv_dtype)) dims.kv_dtype = is_all_fp8 ? found.kv_dtype : kAnyType;
  const Instance* own = find_instance(found.family, dims);
  if (own == nullptr) core::fail<Error::Kind::kRuntime>("this build of Rapt has no latent kernel for keys stored so");
  return *own;
}

// The kernel takes Q and K with a tail. Where they are whole, that is their channels from kMainChannels on.
void split_off_tails(core::Problem& problem) {
  if (problem.main_dim < problem.dims.head_dim) return;
  problem.main_dim = core::lesser(problem.main_dim, kMainChannels);
  const auto tail_of = [&](core::RowsView rows, DType dtype) {
    if (rows.data != nullptr && problem.dims.head_dim > kMainChannels)
      rows.data += int64_t{kMainChannels} * core::size_of(dtype);
    return rows;
  };
  problem.q_tail = tail_of(problem.q, problem.dims.dtype);
  if (problem.sparse.record) return;
  problem.cached.k_tail = tail_of(problem.cached.k, problem.dims.kv_dtype);
  problem.fresh.k_tail = tail_of(problem.fresh.k, problem.has_fresh ? problem.dims.dtype : problem.dims.kv_dtype);
}

constinit const Kernel kKernel{"latent", kAccepts, [](const Target& target) { return configure(target, kRows); },
                               estimate, start,    instance_for};

constinit const Kernel kFewerHeads{
    "latent-32", kAccepts, [](const Target& target) { return configure(target, fewer_heads(target.dims)); },
    estimate,    start,    instance_for};

}  // namespace rapt::gpu::latent
