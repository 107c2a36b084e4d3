#include "cuda/kernels/decode/config.h"
#include "cuda/kernels/registry.h"

namespace rapt::gpu::decode {
namespace {

// In SM clocks.
core::Costs costs_of(const Layout& layout, const core::Dims& dims) {
  constexpr int kBytesPerClock = 32;  // of one SM, while memory is not the limit
  return {.per_unit = 2500,
          .per_key_load = (dims.head_dim + dims.v_dim) * layout.channel_bytes / kBytesPerClock,
          .per_key_and_row_block = (layout.dim + layout.v_dim) * (core::is_fp8(dims.kv_dtype) ? 5 : 4) / 128,
          .rows_per_block = kWarpRows,
          .per_combine = 2500,
          .per_split = 50,
          .least_share = 2000,
          .slack_percent = 10};
}

std::optional<Launch> configure(const Target& target, int blocks_per_sm) {
  const core::Dims& dims = target.dims;
  const bool has_lists = dims.listed_keys > 0;                       // then it serves prompts too
  if (target.is_batch_invariant && !has_lists) return std::nullopt;  // its sums are not those of a prompt
  const Instance* instance = find_instance("decode", dims);
  const int chunk_channels = 16 / core::size_of(dims.kv_dtype);
  if (instance == nullptr || dims.head_dim % chunk_channels != 0 || dims.v_dim % chunk_channels != 0)
    return std::nullopt;
  const Layout layout{instance->qk_dim, instance->v_dim, core::size_of(dims.kv_dtype)};
  int math_warps = layout.most_math_warps() / blocks_per_sm;
  // Blocks go to the emptiest SM, so with a limit only their number can keep SMs free.
  if (blocks_per_sm > 1 && (has_lists || target.sms < target.gpu.sms || math_warps * kWarpRows < kTileRows ||
                            layout.total_bytes(math_warps) > target.gpu.shared_bytes_for_blocks_per_sm(blocks_per_sm)))
    return std::nullopt;
  while (layout.total_bytes(math_warps) > target.gpu.max_shared_bytes) math_warps /= 2;
  Program program{.tiling = core::Tiling::of(dims, std::min(math_warps * kWarpRows, kTileRows), layout.kv_block_keys(),
                                             blocks_per_sm * target.sms, std::clamp(target.sms / 2, 1, kMaxTeam),
                                             costs_of(layout, dims)),
                  .slot_floats = layout.slot_floats(),
                  .notes_keys = !has_lists,
                  .math_warps = math_warps};
  if (target.is_batch_invariant) program.cut_into_chunks(dims.listed_keys);
  // A block needs as many threads as its entry in the plan cache has words.
  const int threads = std::max(math_warps + 1, 4) * kWarpSize;
  return Launch{instance, {program.tiling.workers(), threads, layout.total_bytes(math_warps)}, {program}};
}

// Each tile of a request reads its keys again.
Estimate estimate(const Launch& launch, const Call& call) {
  const int64_t rows = call.typical_rows();
  if (call.problem.dims.listed_keys > 0) return {Estimate::kGood};
  if (call.may_meet_any_mix()) return {Estimate::kPoor};
  if (rows <= core::kMostDecodeRows) return {Estimate::kGood};
  if (rows <= int64_t{2} * kTileRows) return {Estimate::kFair};
  return {rows <= int64_t{8} * launch.tiling().tile_rows() ? Estimate::kPoor : Estimate::kHopeless};
}

// Between two items a block's warps all wait for each other, and a second block fills that gap. Over 16 bits the keys
// on their way do so too, unless the items are very short.
Estimate estimate_two_blocks(const Launch& launch, const Call& call) {
  constexpr double kShortKeys = 1024;
  const core::Dims& dims = call.problem.dims;
  const Estimate usual = estimate(launch, call);
  const bool is_short =
      std::min<double>(call.most_keys() / std::max(call.requests(), 1), call.batch.view.left) <= kShortKeys;
  const bool has_several_items = int64_t{call.requests()} * dims.kv_heads > launch.gpu.sms;
  const bool gains = call.typical_rows() <= kWarpRows && has_several_items && (core::is_fp8(dims.kv_dtype) || is_short);
  return {usual.fit, gains ? -1.0 : 1.0};
}

}  // namespace

constinit const Kernel kKernel{
    "decode", kAccepts,       [](const Target& target) { return configure(target, 1); }, estimate, start_with_chores,
    nullptr,  stores_new_rows};

constinit const Kernel kTwoBlocks{"decode-2", kAccepts,
                                  [](const Target& target) { return configure(target, kMostBlocksPerSm); },
                                  estimate_two_blocks, start_with_chores};

}  // namespace rapt::gpu::decode
