#include "cuda/kernels/registry.h"
#include "cuda/kernels/striped/config.h"

namespace rapt::gpu::striped {
namespace {

std::optional<Launch> configure(const Target& target) {
  const bool is_fp8 = core::is_fp8(target.dims.kv_dtype);
  if (is_fp8 && target.dims.kv_dtype != DType::kE4M3) return std::nullopt;
  core::Dims dims = target.dims;
  if (is_fp8) dims.dtype = kAnyType;  // one instantiation takes queries of every type
  const Instance* instance = latent::find_instance_for("striped", dims);
  const int keys = kv_block_keys(dims.sparsity), bytes = shared_bytes(dims.sparsity);
  if (instance == nullptr || target.is_batch_invariant || target.gpu.max_shared_bytes < bytes) return std::nullopt;
  constexpr int kKeyClocks = 56;
  // A short unit so gets a split for each KV block that it begins.
  const core::Costs costs{.per_unit = (keys - 1) * kKeyClocks,
                          .per_key_load = kKeyClocks,
                          .rows_per_block = kRows,
                          .per_combine = 3400,
                          .per_split = 20,
                          .least_share = keys * kKeyClocks,
                          .slack_percent = 10};
  const Program program{.tiling = core::Tiling::of(target.dims, kRows, keys, target.sms, kMaxTeam, costs),
                        .slot_floats = kSlotShape.floats(),
                        .shares_combine = true};
  Launch launch{instance, {program.tiling.workers(), kThreads, bytes}, {program}};
  launch.declines.add_if(is_fp8 || dims.listed_keys > 0, Feature::kOwnValues);
  return launch;
}

// It starts and ends sooner than the latent kernel, and takes longer over each key.
Estimate estimate(const Launch& launch, const Call& call) {
  int most_keys = core::has_own_values(call.problem) ? 128 : 192;
  if (core::is_fp8(call.problem.dims.kv_dtype)) most_keys = 512;
  if (call.problem.dims.sparsity == Sparsity::kPacked && call.problem.dims.group <= kRows) most_keys = 640;
  const bool is_short = keys_per_block(launch.tiling(), call) <= most_keys;
  return {is_short ? Estimate::kBest : Estimate::kFair};
}

void start(const Start& start) {
  latent::split_off_tails(start.params.problem);
  start();
}

constexpr Features kAccepts =
    kCommonOptions.with({Feature::kTail, Feature::kEarlyTail, Feature::kLargePool, Feature::kSecondCache,
                         Feature::kStatistics, Feature::kQueriesNotForTma, Feature::kOutputNotForTma});

}  // namespace

constinit const Kernel kKernel{"striped", kAccepts, configure, estimate, start, latent::instance_for};

}  // namespace rapt::gpu::striped
