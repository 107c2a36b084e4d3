#include "cuda/dispatch/kernel.h"

#include <algorithm>
#include <optional>

#include "core/require.h"
#include "cuda/kernels/decode/config.h"
#include "cuda/kernels/general/config.h"
#include "cuda/kernels/latent/config.h"
#include "cuda/kernels/mixed/config.h"
#include "cuda/kernels/prefill/config.h"
#include "cuda/kernels/striped/config.h"

namespace rapt::gpu {
namespace {

constexpr int kMaxTeam = 4;

// The first instantiation whose dim fits.
template <class Fits>
const KernelEntry* find_kernel(Family family, DType dtype, Fits fits) {
  const auto kernels = attention_kernels();
  const auto found = std::ranges::find_if(kernels, [&](const KernelEntry& entry) {
    return entry.family == family && entry.dtype == dtype && fits(entry.dim);
  });
  return found == kernels.end() ? nullptr : &*found;
}

Partials partials_for(const core::Tiling& tiling, const core::Dims& dims) {
  const int rows = tiling.tile_rows();
  const int channels = core::round_up(dims.v_dim, 8);
  return {.rows = rows, .channels = channels, .slot_floats = core::round_up(rows * (channels + 2), 32)};
}

// In SM clocks, from sweeps on an H100.
core::Costs decode_costs(const decode::Layout& layout, bool is_fp8) {
  constexpr int kBytesPerClock = 32;  // of one SM, while memory is not the limit
  return {.per_unit = 1000,
          .per_key_load = 2 * layout.row_bytes / kBytesPerClock,
          .per_key_and_row_block = layout.dim * (is_fp8 ? 5 : 4) / 64,
          .rows_per_block = decode::kWarpRows,
          .per_combine = 2500,
          .per_split = 100,
          .least_share = 2000,
          .slack_percent = 10};
}

std::optional<Launch> decode_launch(const DeviceState& device, int sms, const core::Dims& dims) {
  const KernelEntry* kernel =
      find_kernel(Family::decode, dims.kv_dtype, [&](int dim) { return dim == dims.head_dim && dim == dims.v_dim; });
  if (kernel == nullptr) return std::nullopt;
  const decode::Layout layout{dims.head_dim, dims.head_dim * core::size_of(dims.kv_dtype)};
  int math_warps = layout.most_math_warps();
  while (layout.total_bytes(math_warps) > device.max_shared_bytes()) math_warps /= 2;
  const auto tiling =
      core::Tiling::of(dims, std::min(math_warps * decode::kWarpRows, decode::kTileRows), layout.kv_block_keys(), sms,
                       std::clamp(sms / 2, 1, kMaxTeam), decode_costs(layout, core::is_fp8(dims.kv_dtype)));
  const Partials partials{.slot_floats = layout.slot_floats()};
  // A block needs as many threads as its plan cache has words.
  const LaunchShape shape{tiling.workers(), std::max(math_warps + 1, 4) * kWarpSize, layout.total_bytes(math_warps)};
  return Launch{Variant::kDecode, kernel, shape, {{{Role::kWhole, tiling, partials}}}, math_warps};
}

std::optional<Launch> prefill_launch(Variant variant, const DeviceState& device, int sms, const core::Dims& dims) {
  const KernelEntry* kernel = find_kernel(Family::prefill, dims.dtype, [&](int dim) {
    return dim >= dims.head_dim && prefill::Layout{dim}.v_dim() >= dims.v_dim;
  });
  if (kernel == nullptr || !device.is_hopper() || dims.head_dim % 8 != 0 || dims.v_dim % 8 != 0) return std::nullopt;
  const prefill::Layout layout{kernel->dim};
  const int rows = variant == Variant::kPrefill ? layout.rows() : prefill::kGroupRows;
  // The tensor cores do a tile's key in rows * channels / 2048 clocks, and the softmax adds some, or all of its time
  // to a lone warpgroup's.
  const int softmax_channels = variant == Variant::kPrefill ? 64 : 224;
  const core::Costs costs{.per_unit = 4000,
                          .per_key_load = rows * (layout.dim + layout.v_dim() + softmax_channels) / 2048,
                          .rows_per_block = prefill::kGroupRows,
                          .per_combine = 5000,
                          .per_split = rows * layout.v_dim() / 10,
                          .least_share = 4000};
  auto tiling = core::Tiling::of(dims, rows, layout.kv_block_keys(), sms, 1, costs);
  if (dims.group % tiling.tile_heads != 0) return std::nullopt;  // Q's box has one width
  constexpr int kSectionBytes = 32 << 20;
  tiling.section_keys = kSectionBytes / ((dims.head_dim + dims.v_dim) * core::size_of(dims.kv_dtype));
  const LaunchShape shape{tiling.workers(), layout.threads(), layout.total_bytes()};
  return Launch{variant, kernel, shape, {{{Role::kWhole, tiling, {.slot_floats = layout.partial_floats()}}}}};
}

std::optional<Launch> mixed_launch(const std::optional<Launch>& prefill, const std::optional<Launch>& decode,
                                   const core::Dims& dims) {
  const KernelEntry* kernel = find_kernel(Family::mixed, dims.dtype, [&](int dim) { return dim == dims.head_dim; });
  if (kernel == nullptr || !prefill || !decode || decode->all_programs[0].tiling.parts < 2) return std::nullopt;
  if (core::is_fp8(dims.kv_dtype) && dims.head_dim > mixed::kLargestFp8Dim) return std::nullopt;
  Launch launch{
      Variant::kMixed, kernel, prefill->shape, {prefill->all_programs[0], decode->all_programs[0]}, decode->math_warps};
  launch.shape.shared_bytes = std::max(launch.shape.shared_bytes, decode->shape.shared_bytes);
  auto& [long_queries, short_queries] = launch.all_programs;
  long_queries.role = Role::kPrefill;
  long_queries.tiling.section_keys /= 8;  // decode's keys pass through L2 too
  short_queries.role = Role::kDecode;
  short_queries.tiling.costs.per_unit = 2500;    // traced: other SMs' reads lengthen the pause between two items
  short_queries.tiling.costs.per_combine = 2000;   // merges overlap the other program
  short_queries.tiling.costs.slack_percent = 2;  // with fewer SMs, an idle one is missed
  return launch;
}

const KernelEntry* find_latent_kernel(Family family, const core::Dims& dims) {
  constexpr int kLargestOtherDim = 256;
  if (dims.head_dim <= kLargestOtherDim || dims.head_dim % 8 != 0 || dims.v_dim % 8 != 0 ||
      dims.v_dim > latent::kMainChannels) {
    return nullptr;
  }
  return find_kernel(family, dims.dtype, [](int dim) { return dim == latent::kDimWithViewedValues; });
}

std::optional<Launch> latent_launch(Variant variant, const DeviceState& device, int sms, const core::Dims& dims) {
  const KernelEntry* kernel = find_latent_kernel(Family::latent, dims);
  const int tile_heads = variant == Variant::kLatent ? latent::kRows : latent::kRows / 2;
  if (kernel == nullptr || !device.is_hopper() || (variant != Variant::kLatent && dims.group <= tile_heads))
    return std::nullopt;
  constexpr int kKeyClocks = 46;
  const core::Costs costs{.per_unit = 2000,
                          .per_key_load = kKeyClocks,
                          .rows_per_block = latent::kRows,
                          .per_combine = 6000,
                          .per_split = 1,  // all of a unit's blocks share its merge
                          .least_share = latent::kKvBlockKeys * kKeyClocks,
                          .slack_percent = 4};
  const int workers = std::min(sms, latent::kMaxSplits);
  const auto tiling = core::Tiling::of(dims, latent::kRows, latent::kKvBlockKeys, workers, kMaxTeam, costs, tile_heads);
  // Blocks that read the same keys gain 3% by being on the same side of L2. Sharing their copies as well gains nothing.
  const bool is_in_pairs = tiling.team % 2 == 0 && tiling.head_tiles_per_kv_head % 2 == 0;
  const LaunchShape shape{tiling.workers(), latent::kThreads, latent::kSharedBytes, is_in_pairs};
  return Launch{variant, kernel, shape, {{{Role::kWhole, tiling, {.slot_floats = latent::kPartialFloats}}}}};
}

std::optional<Launch> striped_launch(const DeviceState& device, int sms, const core::Dims& dims) {
  const KernelEntry* kernel = find_latent_kernel(Family::striped, dims);
  if (kernel == nullptr || core::is_fp8(dims.kv_dtype) || device.max_shared_bytes() < striped::kSharedBytes)
    return std::nullopt;
  constexpr int kKeyClocks = 56;
  // A short unit so gets a split for each step that it begins.
  const core::Costs costs{.per_unit = (striped::kKvBlockKeys - 1) * kKeyClocks,
                          .per_key_load = kKeyClocks,
                          .rows_per_block = striped::kRows,
                          .per_combine = 3400,
                          .per_split = 20,
                          .least_share = striped::kKvBlockKeys * kKeyClocks,
                          .slack_percent = 10};
  const int workers = std::min(sms, striped::kMaxSplits);
  const auto tiling = core::Tiling::of(dims, striped::kRows, striped::kKvBlockKeys, workers, kMaxTeam, costs);
  const LaunchShape shape{tiling.workers(), striped::kThreads, striped::kSharedBytes};
  return Launch{Variant::kStriped, kernel, shape, {{{Role::kWhole, tiling, {.slot_floats = striped::kPartialFloats}}}}};
}

std::optional<Launch> general_launch(const DeviceState& device, int sms, const core::Dims& dims) {
  const KernelEntry* kernel =
      find_kernel(Family::general, dims.dtype, [&](int dim) { return dim >= std::max(dims.head_dim, dims.v_dim); });
  if (kernel == nullptr) return std::nullopt;
  const general::Layout layout{kernel->dim};
  // Blocks go to the emptiest SM, so with a limit only their number can keep SMs free.
  int blocks_per_sm = sms < device.sms() ? 1 : layout.blocks_per_sm();
  while (blocks_per_sm > 1 && device.shared_bytes_for_blocks_per_sm(blocks_per_sm) < layout.total_bytes()) {
    --blocks_per_sm;
  }
  // Warps work side by side on their own rows, so a key costs the same however many the tile has.
  const int merge_clocks = 200 + layout.rows() * dims.v_dim / 8;
  const core::Costs costs{.per_unit = 1700 + merge_clocks,
                          .per_key_load = 5000 / layout.kv_block_keys() + (dims.head_dim + dims.v_dim) / 16,
                          .rows_per_block = general::kWarpRows,
                          .per_combine = 7000 + merge_clocks,
                          .per_split = merge_clocks,
                          .least_share = 2200 + merge_clocks};
  const auto tiling = core::Tiling::of(dims, layout.rows(), layout.kv_block_keys(), blocks_per_sm * sms, kMaxTeam, costs);
  const LaunchShape shape{tiling.workers(), layout.threads(), layout.total_bytes()};
  return Launch{Variant::kGeneral, kernel, shape, {{{Role::kWhole, tiling, partials_for(tiling, dims)}}}};
}

// How many chunks a unit may have must not follow from the number of SMs, or the bits would.
std::optional<Launch> in_chunks(std::optional<Launch> launch) {
  if (!launch) return launch;
  constexpr int kFloatsPerSet = 17 << 12;  // two sets per SM come to 74 MB on an H100
  Program& program = launch->all_programs[0];
  const Family family = launch->kernel->family;
  const int blocks_per_sm = family == Family::general ? general::Layout{launch->kernel->dim}.blocks_per_sm() : 1;
  const int fitting = std::clamp(kFloatsPerSet / blocks_per_sm / program.partials.slot_floats, 2, 16);
  const int least_keys = family == Family::prefill ? 1024 : 512;
  program.tiling = program.tiling.in_chunks(family == Family::latent ? latent::kMostChunks : fitting, least_keys);
  return launch;
}

}  // namespace

int key_bytes(const core::Dims& dims) {
  return dims.kv_heads * (dims.head_dim + dims.v_dim) * core::size_of(dims.kv_dtype);
}

void Launch::limit_scratch(size_t bytes) {
  const size_t wanted = scratch_bytes();
  if (bytes >= wanted) return;
  for (Program& program : all_programs)
    program.tiling.splitting_parts = static_cast<int>(program.tiling.splitting_parts * bytes / wanted);
}

const KernelEntry& Launch::kernel_for(const core::Problem& problem) const {
  if (!has_latent_rows(kernel->family) || !latent::has_own_values(problem)) return *kernel;
  const KernelEntry* own =
      find_kernel(kernel->family, kernel->dtype, [](int dim) { return dim == latent::kDimWithOwnValues; });
  if (own == nullptr) core::fail<Error::Kind::kRuntime>("this build of Rapt has no latent kernel for V apart from K");
  return *own;
}

std::string Launch::describe(const core::Problem& problem) const {
  std::string tiles;
  for (const Program& program : programs()) {
    tiles += core::text(tiles.empty() ? "" : " and ", program.tiling.tile_tokens, " tokens by ",
                        program.tiling.tile_heads, " heads");
  }
  return core::text(kVariantNames.at(static_cast<size_t>(variant)), ": ", kernel_for(problem).name, " on ",
                    shape.blocks, " blocks of ", shape.threads, " threads, tiles of up to ", tiles, ", ",
                    scratch_bytes(), " bytes of scratch");
}

core::Mix mix_of(const Launch& launch, const DeviceState& device, const core::Dims& dims) {
  constexpr float kBytesPerClockAndSm = 13.6F;  // what an H100's memory delivers
  return {launch.all_programs[0].tiling, launch.all_programs[1].tiling, dims.group,
          static_cast<int>(static_cast<float>(key_bytes(dims)) / kBytesPerClockAndSm), device.sms()};
}

std::vector<Launch> possible_launches(const DeviceState& device, const core::Dims& dims, core::Policy policy) {
  using enum Variant;
  const int sms = policy.workers_of(device.sms());
  std::vector<Launch> launches;
  launches.reserve(kMaxSchedules);
  const auto add = [&](std::optional<Launch> launch) {
    if (policy.is_batch_invariant) launch = in_chunks(launch);
    if (launch) launches.push_back(*launch);
    return launch;
  };
  const std::optional<Launch> decode = add(decode_launch(device, sms, dims));
  const std::optional<Launch> prefill = add(prefill_launch(kPrefill, device, sms, dims));
  if (!policy.is_batch_invariant) add(prefill_launch(kPrefill64, device, sms, dims));
  core::require(!policy.is_batch_invariant || sms > 1 || !decode || !prefill,
                "max_sms: expected at least 2 with batch_invariant, one each for decode and prefill, got 1");
  if (const auto mixed = mixed_launch(prefill, decode, dims)) launches.push_back(*mixed);
  for (const Variant variant : {kLatent, kLatent32}) add(latent_launch(variant, device, sms, dims));
  if (!policy.is_batch_invariant) add(striped_launch(device, sms, dims));
  add(general_launch(device, sms, dims));
  // The blocks of an early launch would wait on the SMs that are meant to stay free.
  for (Launch& launch : launches) launch.uses_pdl = sms == device.sms();
  return launches;
}

}  // namespace rapt::gpu
