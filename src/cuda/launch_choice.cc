#include "cuda/launch_choice.h"

#include <algorithm>
#include <array>
#include <optional>

#include "cuda/gpu.h"
#include "cuda/kernels/decode/layout.h"
#include "cuda/kernels/general/layout.h"

namespace rapt::gpu {
namespace {

constexpr std::array<std::string_view, 3> kVariantNames = {"decode", "decode-wide", "general"};

// Decode's settings, from sweeps on an H100. Times are in SM clocks.
struct Tuning {
  int ring_kb = 96;
  int prefetch_kb = 96;      // per block, into L2 while the previous kernel ends
  int trigger_lead_kb = 64;  // what a block has left to load when it lets the next kernel start
  int prefetch_mode = 128;
  int evict_first = 1;
  int max_team = 4;
  int bytes_per_clock = 32;  // of one SM while memory is not the limit
  int per_unit = 1000;
  int per_split = 2000;
  int per_piece = 100;
  int least_share = 1000;
  int slack_percent = 10;
};

struct Overrides {
  Tuning tuning;
  std::optional<Variant> variant;
};

Overrides& overrides() {
  static Overrides instance;
  return instance;
}

// The instantiation for this dim, or if `or_larger` the first that holds it.
const KernelEntry* find_kernel(Family family, DType dtype, int dim, bool or_larger) {
  const auto kernels = attention_kernels();
  const auto found = std::ranges::find_if(kernels, [&](const KernelEntry& entry) {
    return entry.family == family && entry.dtype == dtype && (entry.dim == dim || (or_larger && entry.dim > dim));
  });
  return found == kernels.end() ? nullptr : &*found;
}

Partials partials_for(const core::Tiling& tiling, const core::Dims& dims) {
  return {.rows = tiling.tile_rows(), .channels = core::round_up(dims.v_dim, 8)};
}

std::optional<Launch> decode_launch(Variant variant, const DeviceState& device, const core::Dims& dims) {
  const KernelEntry* kernel = find_kernel(Family::decode, dims.kv_dtype, dims.head_dim, false);
  if (kernel == nullptr || dims.v_dim != dims.head_dim) return std::nullopt;
  const Tuning& tuning = overrides().tuning;
  const decode::Layout layout{dims.head_dim, dims.head_dim * core::size_of(dims.kv_dtype)};
  const int math_warps = variant == Variant::kDecodeWide ? decode::kMaxMathWarps : decode::kMaxMathWarps / 2;
  const int room = (device.max_shared_bytes() - layout.ring_offset(math_warps)) / layout.stage_bytes();
  const int wanted = variant == Variant::kDecodeWide ? room : std::max(8, tuning.ring_kb * 1024 / layout.stage_bytes());
  const int stages = std::min({room, wanted, decode::kMaxStages}) / math_warps * math_warps;
  if (stages < math_warps) return std::nullopt;

  const int key_bytes = 2 * layout.row_bytes;
  const DecodeGeometry geometry{.math_warps = math_warps,
                                .loader_warps = stages % 3 == 0 ? 3 : 2,
                                .stages = stages,
                                .prefetch_keys = tuning.prefetch_kb * 1024 / key_bytes,
                                .trigger_lead_steps = tuning.trigger_lead_kb * 1024 / layout.stage_bytes(),
                                .prefetch_mode = tuning.prefetch_mode,
                                .evict_first = tuning.evict_first};
  // A warp takes about dim / 4 clocks per key, and FP8 adds the conversions. More warps share the same schedulers.
  const int math_clocks = dims.head_dim / 16 + (core::is_fp8(dims.kv_dtype) ? dims.head_dim / 64 : 0);
  const core::Costs costs{.per_unit = tuning.per_unit,
                          .per_key_load = core::ceil_div(key_bytes, tuning.bytes_per_clock),
                          .per_key_and_row_block = math_clocks,
                          .rows_per_block = decode::kWarpRows,
                          .per_split = tuning.per_split,
                          .per_piece = tuning.per_piece,
                          .least_share = tuning.least_share,
                          .slack_percent = tuning.slack_percent};
  const auto tiling =
      core::Tiling::of(dims, math_warps * decode::kWarpRows, layout.step_keys(), device.sms(), tuning.max_team, costs);
  const int threads = variant == Variant::kDecodeWide ? geometry.threads() : geometry.threads();
  return Launch{variant, kernel,   {tiling.workers(), threads, layout.total_bytes(math_warps, stages)},
                tiling,  geometry, partials_for(tiling, dims)};
}

std::optional<Launch> general_launch(const DeviceState& device, const core::Dims& dims) {
  const KernelEntry* kernel = find_kernel(Family::general, dims.dtype, std::max(dims.head_dim, dims.v_dim), true);
  if (kernel == nullptr) return std::nullopt;
  const general::Layout layout{kernel->dim};
  int blocks_per_sm = layout.blocks_per_sm();
  while (blocks_per_sm > 1 && device.shared_bytes_for_blocks_per_sm(blocks_per_sm) < layout.total_bytes()) {
    --blocks_per_sm;
  }
  // Warps work side by side on their own rows, so a key costs the same however many the tile has.
  const core::Costs costs{.per_unit = 6000,
                          .per_key_load = 20 + (dims.head_dim + dims.v_dim) / 4,
                          .rows_per_block = general::kWarpRows,
                          .per_split = 6000,
                          .per_piece = 1000,
                          .least_share = 6000};
  const auto tiling = core::Tiling::of(dims, layout.rows(), layout.step_keys(), blocks_per_sm * device.sms(), 4, costs);
  return Launch{
      Variant::kGeneral,         kernel, {tiling.workers(), general::kThreads, layout.total_bytes()}, tiling, {},
      partials_for(tiling, dims)};
}

// The typical request's packed rows per KV head, from what the host can see.
int64_t typical_rows(const core::CheckedBatch& batch, const core::Problem& problem) {
  int64_t tokens = core::ceil_div(problem.q_rows, std::max(batch.view.requests, 1));
  if (batch.max_q_len > 0) tokens = std::min(tokens, batch.max_q_len);
  return tokens * problem.dims.group;
}

}  // namespace

void Launch::limit_scratch(size_t bytes) {
  const size_t per_part = sizeof(float) * 2 * tiling.team * partials.slot_floats();
  tiling.splitting_parts = static_cast<int>(std::min<size_t>(tiling.parts, bytes / per_part));
}

std::string Launch::describe() const {
  return core::text(kVariantNames.at(static_cast<size_t>(variant)), ": ", kernel->name, " on ", shape.blocks,
                    " blocks of ", shape.threads, " threads, tiles of up to ", tiling.tile_tokens, " tokens by ",
                    tiling.slice_heads, " heads, ", scratch_bytes(), " bytes of scratch");
}

std::vector<Launch> possible_launches(const DeviceState& device, const core::Dims& dims) {
  std::vector<Launch> launches;
  for (const auto& launch : {decode_launch(Variant::kDecode, device, dims),
                             decode_launch(Variant::kDecodeWide, device, dims), general_launch(device, dims)}) {
    if (launch) launches.push_back(*launch);
  }
  return launches;
}

bool inputs_are_aligned(const core::Problem& problem) {
  return std::ranges::all_of(std::array{problem.q, problem.q_tail, problem.cached.k, problem.cached.k_tail,
                                        problem.cached.v, problem.fresh.k, problem.fresh.k_tail, problem.fresh.v},
                             [](const core::RowsView& rows) { return rows.is_aligned_to(16); }) &&
         (problem.main_dim == problem.dims.head_dim || problem.main_dim % 8 == 0);
}

size_t choose_launch(const std::vector<Launch>& launches, const core::CheckedBatch& batch,
                     const core::Problem& problem) {
  const bool suits_decode = inputs_are_aligned(problem) && problem.main_dim == problem.dims.head_dim &&
                            !batch.form.has_fresh && !problem.score.has_rope;
  const int64_t rows = typical_rows(batch, problem);
  const Variant by_rows = rows <= 16 ? Variant::kDecode : (rows <= 64 ? Variant::kDecodeWide : Variant::kGeneral);
  const Variant wanted = overrides().variant.value_or(by_rows);
  const Variant second = wanted == Variant::kGeneral ? wanted : Variant::kDecode;
  for (const Variant variant : {wanted, second, Variant::kGeneral}) {
    const auto found = std::ranges::find(launches, variant, &Launch::variant);
    if (found != launches.end() && (variant == Variant::kGeneral || suits_decode)) return found - launches.begin();
  }
  core::fail<Error::Kind::kRuntime>("this build of Rapt has no kernel for ", problem.dims.dtype, " at head_dim ",
                                    problem.dims.head_dim, ": it was made with RAPT_KERNELS set");
}

void force_kernel(std::string_view name) {
  const auto* found = std::ranges::find(kVariantNames, name);
  core::require(found != kVariantNames.end() || name.empty(), "name: no kernel is called '", name, "'");
  overrides().variant =
      name.empty() ? std::nullopt : std::optional(static_cast<Variant>(found - kVariantNames.begin()));
}

void tune(std::string_view field, int value) {
  static const std::map<std::string_view, int Tuning::*> fields = {{"ring_kb", &Tuning::ring_kb},
                                                                   {"prefetch_kb", &Tuning::prefetch_kb},
                                                                   {"trigger_lead_kb", &Tuning::trigger_lead_kb},
                                                                   {"prefetch_mode", &Tuning::prefetch_mode},
                                                                   {"evict_first", &Tuning::evict_first},
                                                                   {"max_team", &Tuning::max_team},
                                                                   {"bytes_per_clock", &Tuning::bytes_per_clock},
                                                                   {"per_unit", &Tuning::per_unit},
                                                                   {"per_split", &Tuning::per_split},
                                                                   {"per_piece", &Tuning::per_piece},
                                                                   {"least_share", &Tuning::least_share},
                                                                   {"slack_percent", &Tuning::slack_percent}};
  core::require(fields.contains(field), "field: no setting is called '", field, "'");
  overrides().tuning.*fields.at(field) = value;
}

}  // namespace rapt::gpu
