#include "cuda/kernels/general/config.h"
#include "cuda/kernels/registry.h"

namespace rapt::gpu::general {
namespace {

std::optional<Launch> configure(const Target& target) {
  const core::Dims& dims = target.dims;
  core::Dims widened = dims;
  if (core::is_fp8(dims.dtype)) widened.dtype = DType::kFloat16;
  const Instance* instance = find_instance("general", widened);
  if (instance == nullptr) return std::nullopt;
  const Layout layout{instance->qk_dim};
  // Blocks go to the emptiest SM, so with a limit only their number can keep SMs free.
  int blocks_per_sm = target.sms < target.gpu.sms ? 1 : layout.blocks_per_sm();
  while (blocks_per_sm > 1 && target.gpu.shared_bytes_for_blocks_per_sm(blocks_per_sm) < layout.total_bytes()) {
    --blocks_per_sm;
  }
  // Warps work side by side on their own rows, so a key costs the same however many the tile has.
  const int combine_clocks = 200 + layout.rows() * dims.v_dim / 8;
  const core::Costs costs{.per_unit = 1700 + combine_clocks,
                          .per_key_load = 5000 / layout.kv_block_keys() + (dims.head_dim + dims.v_dim) / 16,
                          .rows_per_block = kWarpRows,
                          .per_combine = 7000 + combine_clocks,
                          .per_split = combine_clocks,
                          .least_share = 2200 + combine_clocks};
  const auto tiling =
      core::Tiling::of(dims, layout.rows(), layout.kv_block_keys(), blocks_per_sm * target.sms, kMaxTeam, costs);
  Program program{.tiling = tiling,
                  .slot_floats = core::round_up(tiling.tile_rows() * partial_row_floats(partial_channels(dims)), 32),
                  .shares_combine = true};
  if (target.is_batch_invariant) program.cut_into_chunks(512, layout.blocks_per_sm());
  return Launch{instance, {tiling.workers(), layout.threads(), layout.total_bytes()}, {program}};
}

constexpr Features kAccepts =
    kCommonOptions.with({Feature::kRope, Feature::kBias, Feature::kTail, Feature::kEarlyTail, Feature::kUnusualTail,
                         Feature::kUnlikeSources, Feature::kUnalignedRows, Feature::kUnusualOutput, Feature::kLargePool,
                         Feature::kTailInsideChunk, Feature::kSecondCache, Feature::kStatistics,
                         Feature::kQueriesNotForTma, Feature::kOutputNotForTma});

}  // namespace

constinit const Kernel kKernel{"general", kAccepts, configure,
                               [](const Launch&, const Call&) { return Estimate{Estimate::kFallback}; },
                               [](const Start& start) { start(); }};

}  // namespace rapt::gpu::general
