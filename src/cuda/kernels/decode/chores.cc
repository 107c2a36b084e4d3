// The host's side of chores.cuh.
#include "cuda/kernels/decode/config.h"
#include "cuda/kernels/registry.h"

namespace rapt::gpu::decode {
namespace {

int members_of(const core::Tiling& tiling) { return tiling.head_tiles_per_kv_head == 1 ? tiling.team : 1; }
int runs_of_head(const core::AppendProblem& problem) { return std::max(problem.k.dim, problem.v.dim) / 8; }
int threads_of_row(const core::Tiling& tiling, const core::AppendProblem& problem) {
  return problem.heads / members_of(tiling) * runs_of_head(problem);
}

NewRowParams new_row_params(const core::Tiling& tiling, const core::AppendProblem& problem) {
  const core::Placing& placing = problem.placing;
  return {placing.rows * threads_of_row(tiling, problem),
          members_of(tiling),
          core::Divisor::of(threads_of_row(tiling, problem)),
          core::Divisor::of(runs_of_head(problem)),
          placing.slots,
          static_cast<uint32_t>(placing.pages * placing.page_size),
          core::Divisor::of(static_cast<int>(placing.page_size)),
          problem.from_dtype,
          {problem.k, problem.v}};
}

// At the end, what memory delivers between a call's last keys and the start of a product: more would be in that
// product's way. A call of few units also takes as much again before that, at a third of memory's speed, unless its
// keys would fill memory for all that time. A launch on few SMs takes only their share, or it would last longer.
PrefetchParams prefetch_params(const Start& start) {
  constexpr int kMostRows = 32;      // with 128, a model's step gains nothing
  constexpr int kIdleClocks = 3000;  // 5 MB on an H100
  constexpr int kEarlySlowdown = 3;
  const core::Problem& problem = start.params.problem;
  const GpuLimits& gpu = start.stream.device().limits();
  if (!gpu.is_hopper || problem.q_rows > kMostRows) return {};
  const core::ByteRange range = start.call.chores.prefetch;
  const int blocks = start.shape.blocks;
  const bool starts_early = problem.q_rows * problem.dims.kv_heads <= gpu.sms / 2 && blocks <= gpu.sms;
  const double piece_clocks = PrefetchParams::kPieceBytes / gpu.bytes_per_clock;
  const double key_clocks = static_cast<double>(key_bytes(problem.dims)) / problem.dims.kv_heads / gpu.bytes_per_clock;
  const auto begin = core::round_up<int64_t>(range.begin, 16);
  const int64_t late = static_cast<int64_t>(kIdleClocks / piece_clocks) * std::min(blocks, gpu.sms);
  const auto pieces =
      core::clamped<int64_t>((range.end - begin) / PrefetchParams::kPieceBytes, 0, starts_early ? 2 * late : late);
  return {reinterpret_cast<const char*>(begin),  // NOLINT(performance-no-int-to-ptr): only the GPU follows it
          static_cast<int>(pieces), static_cast<int>(std::max<int64_t>(pieces - late, 0)),
          static_cast<int>(kEarlySlowdown * piece_clocks), static_cast<int>(kEarlySlowdown * kIdleClocks / key_clocks)};
}

}  // namespace

// Every block stores every row, so only a few are faster that way than in a launch of their own. Nor is a rotation: in
// its own launch, it runs while attention starts.
bool stores_new_rows(const core::Tiling& tiling, const core::NewRows& new_rows) {
  constexpr int kMostThreads = 3 * kStoringThreads;
  if (!new_rows.append || new_rows.steps() > 1) return false;
  const core::AppendProblem& problem = *new_rows.append;
  const core::Placing& placing = problem.placing;
  const auto has_whole_runs = [&](const core::AppendSide& side) {
    return (core::is_fp8(problem.to_dtype) || problem.copies_bits(side)) && side.dim % 8 == 0 &&
           side.from.is_aligned_to(16) && side.to.is_aligned_to(16);
  };
  const int64_t threads = int64_t{placing.rows} * threads_of_row(tiling, problem);
  return core::is_16_bit(problem.from_dtype) && has_whole_runs(problem.k) && has_whole_runs(problem.v) &&
         !placing.requests && threads > 0 && threads <= kMostThreads && placing.pages * placing.page_size <= INT32_MAX;
}

void start_with_chores(const Start& usual) {
  Start start = usual;
  const core::Chores& given = start.call.chores;
  ChoreParams chores{.prefetch = prefetch_params(start)};
  start.params.prefetches = chores.prefetch.pieces > 0;
  if (start.params.stores_new_rows && given.new_rows.append)
    chores.new_rows = new_row_params(start.params.tiling, *given.new_rows.append);
  if (start.params.stores_new_rows || chores.prefetch.early_pieces > 0)
    start.shape.threads = Layout{start.instance.qk_dim, start.instance.v_dim}.most_usual_threads() + kStoringThreads;
  start(chores);
}

}  // namespace rapt::gpu::decode
