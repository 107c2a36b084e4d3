#include "cuda/kernels/registry.h"

namespace rapt::gpu::mixed {
namespace {

std::optional<Launch> configure(const Target& target) {
  const Instance* instance = find_wgmma_instance("mixed", target.dims);
  const std::optional<Launch> decodes = decode::kKernel.configure(target);
  if (instance == nullptr || !decodes || !decodes->instance->has_dims(instance->qk_dim, instance->v_dim) ||
      decodes->tiling().parts < 2)
    return std::nullopt;
  std::optional<Launch> launch = prefill::launch_of(instance, target);
  if (!launch) return std::nullopt;
  launch->shape.shared_bytes = std::max(launch->shape.shared_bytes, decodes->shape.shared_bytes);
  auto& [long_queries, short_queries] = launch->all_programs;
  long_queries.tiling.section_keys /= 8;  // decode's keys pass through L2 too
  short_queries = decodes->all_programs[0];
  short_queries.tiling.costs.per_unit = 1500;     // while memory is busy, an item's end overlaps the next one's keys
  short_queries.tiling.costs.per_combine = 2000;  // it overlaps the other program
  short_queries.tiling.costs.slack_percent = 2;   // with fewer SMs, an idle one is missed
  return launch;
}

// The batch must be able to hold both kinds of request, and be large enough to gain by that. Without a plan it takes
// more, as the planner kernel must run first.
Estimate estimate(const Launch& launch, const Call& call) {
  const core::CheckedBatch& batch = call.batch;
  const core::Problem& problem = call.problem;
  if (call.may_meet_any_mix()) return {Estimate::kBest};
  if (!batch.view.queries.indptr || call.requests() < 2 || problem.q_rows <= call.requests())
    return {Estimate::kHopeless};
  const int64_t longest = call.most_tokens();
  const bool is_uniform = !call.is_captured && longest * call.requests() == problem.q_rows;
  const bool is_all_decode =
      core::event_of_request(static_cast<int>(longest), problem.dims.group) == core::Event::kDecode;
  const double cached_keys = std::min(core::most_cached_keys(batch.view, problem), call.most_keys());
  const bool is_prompts_alone = !batch.form.is_paged && !batch.form.has_fresh && cached_keys <= problem.q_rows;
  const bool is_large = cached_keys * key_bytes(problem.dims) > (call.has_plan ? 8e6 : 50e6);
  // The prefill program alone keeps up with memory if no request has more than two tiles, and none are dequantised.
  const bool is_short = call.typical_rows() > core::kMostDecodeRows && longest <= 2 * launch.tiling().tile_tokens &&
                        !core::is_fp8(problem.dims.kv_dtype);
  const bool may_gain = is_large && !is_uniform && !is_all_decode && !is_prompts_alone && !is_short;
  return {may_gain ? Estimate::kBest : Estimate::kPoor};
}

}  // namespace

constinit const Kernel kKernel{"mixed", prefill::kAccepts.shared_with(decode::kAccepts), configure, estimate,
                               [](const Start& start) { start(prefill::make_maps(start), *start.second_params); }};

}  // namespace rapt::gpu::mixed
