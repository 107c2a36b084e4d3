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

// Every block stores every row, so only a few are faster that way than in a launch of their own. Nor is a rotation: in
// its own launch, it runs while attention starts.
std::optional<NewRowParams> new_row_params(const core::Tiling& tiling, const core::NewRows& new_rows) {
  constexpr int kMostThreads = 3 * kStoringThreads;
  if (!new_rows.append || new_rows.steps() > 1) return std::nullopt;
  const core::AppendProblem& problem = *new_rows.append;
  const core::Placing& placing = problem.placing;
  const auto has_whole_runs = [&](const core::AppendSide& side) {
    return (core::is_fp8(problem.to_dtype) || problem.copies_bits(side)) && side.dim % 8 == 0 &&
           side.from.is_aligned_to(16) && side.to.is_aligned_to(16);
  };
  const int members = tiling.head_tiles_per_kv_head == 1 ? tiling.team : 1;
  const int runs = std::max(problem.k.dim, problem.v.dim) / 8, threads_of_row = problem.heads / members * runs;
  const int64_t threads = int64_t{placing.rows} * threads_of_row, slots = placing.pages * placing.page_size;
  if (!core::is_16_bit(problem.from_dtype) || !has_whole_runs(problem.k) || !has_whole_runs(problem.v) ||
      placing.requests || threads == 0 || threads > kMostThreads || slots > INT32_MAX)
    return std::nullopt;
  return NewRowParams{static_cast<int>(threads),
                      members,
                      core::Divisor::of(threads_of_row),
                      core::Divisor::of(runs),
                      placing.slots,
                      static_cast<uint32_t>(slots),
                      core::Divisor::of(static_cast<int>(placing.page_size)),
                      problem.from_dtype,
                      {problem.k, problem.v}};
}

bool stores_new_rows(const core::Tiling& tiling, const core::NewRows& new_rows) {
  return new_row_params(tiling, new_rows).has_value();
}

// At the end, what memory delivers between a call's last keys and the start of a product: more would be in that
// product's way. Before that, as much again, at a third of memory's speed.
PrefetchParams prefetch_params(core::ByteRange range, const GpuLimits& gpu, bool starts_early) {
  if (!gpu.is_hopper) return {};
  constexpr int kClocks = 3000;  // 5 MB on an H100
  const double piece_clocks = PrefetchParams::kPieceBytes / gpu.bytes_per_clock;
  const int64_t begin = core::round_up<int64_t>(range.begin, 16),
                late = static_cast<int64_t>(kClocks / piece_clocks) * gpu.sms;
  const int64_t pieces =
      core::clamped<int64_t>((range.end - begin) / PrefetchParams::kPieceBytes, 0, starts_early ? 2 * late : late);
  return {reinterpret_cast<const char*>(begin),  // NOLINT(performance-no-int-to-ptr): only the GPU follows it
          static_cast<int>(pieces), static_cast<int>(std::max<int64_t>(pieces - late, 0)),
          static_cast<int>(3 * piece_clocks)};
}

void start_with_chores(const Start& usual) {
  Start start = usual;
  const GpuLimits& gpu = start.stream.device().limits();
  const core::Problem& problem = start.params.problem;
  const int64_t units = int64_t{problem.q_rows} * problem.dims.kv_heads;
  const bool leaves_memory_idle = units <= gpu.sms / 2 && start.shape.blocks <= gpu.sms;
  // The shortest calls gain 3% that way, and those that fill the GPU lose 1%.
  start.shape.is_in_pairs = units <= gpu.sms / 8 && start.shape.blocks % 2 == 0;
  ChoreParams chores{.prefetch = prefetch_params(start.call.chores.prefetch, gpu, leaves_memory_idle)};
  start.params.prefetches = chores.prefetch.pieces > 0;
  if (start.params.stores_new_rows)
    chores.new_rows = new_row_params(start.params.tiling, start.call.chores.new_rows).value();
  if (start.params.stores_new_rows || chores.prefetch.early_pieces > 0)
    start.shape.threads = Layout{start.instance.qk_dim, start.instance.v_dim}.most_usual_threads() + kStoringThreads;
  start(chores);
}

}  // namespace

constinit const Kernel kKernel{
    "decode", kAccepts,       [](const Target& target) { return configure(target, 1); }, estimate, start_with_chores,
    nullptr,  stores_new_rows};

constinit const Kernel kTwoBlocks{"decode-2", kAccepts,
                                  [](const Target& target) { return configure(target, kMostBlocksPerSm); },
                                  estimate_two_blocks, start_with_chores};

}  // namespace rapt::gpu::decode
