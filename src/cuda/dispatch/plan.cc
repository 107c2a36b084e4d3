// Attention on the GPU, with a stored plan and without one.
#include <algorithm>
#include <utility>

#include "core/score.h"
#include "cuda/dispatch/census.h"
#include "cuda/gpu.h"
#include "cuda/dispatch/select.h"
#include "cuda/dispatch/plan_cache.h"
#include "cuda/runtime/tensor_maps.h"
#include "cuda/dispatch/tuned.h"
#include "cuda/runtime/upload.h"

namespace rapt::gpu {
namespace {

size_t bytes_of(const Tensor& tensor) {
  size_t bytes = core::size_of(tensor.dtype);
  for (int axis = 0; axis < tensor.rank; ++axis) bytes *= tensor.shape[axis];
  return bytes;
}

float simple_scale(const core::Problem& problem, const core::KeyForm& form) {
  const core::SourceView &cached = problem.cached, &fresh = problem.fresh;
  const bool has_one_scale = cached.k_scale.per_head == nullptr && cached.v_scale.per_head == nullptr &&
                             (!form.has_fresh || (fresh.k_scale == cached.k_scale && fresh.v_scale == cached.v_scale));
  if (!has_one_scale || !core::RowScore::is_linear(problem.score) || problem.score.temperature_length > 0) return 0;
  return std::max(problem.score.scale * cached.k_scale.value * core::kLog2E, 0.F);
}

// Launches with the memory that they need. A stored plan holds a schedule for each launch that a run could choose, so
// a run never plans again, and whichever launch a graph has captured follows every update.
class Schedules {
 public:
  Schedules(const core::Dims& dims, std::vector<Launch> launches, const Tensor& scratch, Arena& arena,
            const Queue& queue)
      : device_(&queue.device()), launches_(std::move(launches)), arena_(&arena), scratch_(scratch.data) {
    planner_.group = dims.group;
    size_t wanted = 0;
    for (Launch& launch : launches_) {
      if (scratch && !launch.is_batch_invariant()) launch.limit_scratch(bytes_of(scratch));
      if (launch.variant == Variant::kMixed) planner_.mix = mix_of(launch, *device_, dims);
      wanted = std::max(wanted, launch.scratch_bytes());
    }
    has_own_scratch_ = wanted > (scratch ? bytes_of(scratch) : 0);
    if (has_own_scratch_) scratch_ = arena.take(wanted, queue);
  }

  DeviceState& device() const { return *device_; }
  const std::vector<Launch>& launches() const { return launches_; }

  // Leaves the planning to the blocks of the attention kernel.
  void adopt(const core::CheckedBatch& batch, const Queue& queue) {
    planner_.batch = upload(batch, uploads_, *arena_, queue);
  }

  void plan(const core::CheckedBatch& batch, const Queue& queue) {
    const size_t requests = batch.view.requests;
    size_t workers = 0, programs = 0, lists = 1;
    for_each_program([&](const Program& program) {
      workers += program.tiling.workers(), ++programs, lists += program.role != Role::kWhole;
    });
    auto* block_plans =
        reinterpret_cast<BlockPlan*>(block_plan_memory_.reserve(workers * sizeof(BlockPlan), *arena_, queue));
    const size_t sums = programs * (requests + 1);
    auto* whole_list = reinterpret_cast<core::Request*>(request_memory_.reserve(
        lists * requests * sizeof(core::Request) + sums * (sizeof(int64_t) + sizeof(uint32_t)), *arena_, queue));
    adopt(batch, queue);
    core::Request* last_list = planner_.batch_requests = whole_list;
    auto* cost_before = reinterpret_cast<int64_t*>(whole_list + lists * requests);
    auto* entries_before = reinterpret_cast<uint32_t*>(cost_before + sums);
    schedules_.clear();
    for_each_program([&](const Program& program) {
      core::Request* list = program.role == Role::kWhole ? whole_list : last_list += requests;
      schedules_.push_back({program.tiling, program.role, list, cost_before, entries_before, block_plans});
      cost_before += requests + 1, entries_before += requests + 1, block_plans += program.tiling.workers();
    });
    // Only a tuning table brings more schedules than one launch makes.
    for (size_t first = 0; first < programs; first += kMaxSchedules) {
      const int count = static_cast<int>(std::min<size_t>(programs - first, kMaxSchedules));
      std::copy_n(&schedules_[first], count, planner_.schedules);
      queue.launch(planner_kernel(), {count, kPlannerThreads, 0}, {&planner_});
    }
  }

  // One for each of the launch's programs.
  std::span<const PlannerParams::Schedule> schedules_of(size_t index) const {
    size_t first = 0;
    for (const Launch& earlier : std::span(launches_).first(index)) first += earlier.programs().size();
    return std::span(schedules_).subspan(first, launches_[index].programs().size());
  }

  void run(size_t index, const core::KeyForm& form, const core::Problem& problem, const Queue& queue) const {
    const Launch& launch = launches_[index];
    const Program& first = launch.all_programs[0];
    const core::OutputView& out = problem.out;
    AttentionParams params{
        .block_plans = schedules_.empty() ? nullptr : schedules_of(index)[0].block_plans,
        .math_warps = launch.math_warps,
        .tiling = first.tiling,
        .partials = first.partials,
        .fault_slot = device_->fault_slot(),
        .nan_row = device_->nan_row(),
        .inputs_are_aligned = launch.kernel->family != Family::general || inputs_are_aligned(problem),
        .output_is_aligned = core::is_16_bit(out.dtype) && out.rows.is_aligned_to(16) && problem.dims.v_dim % 8 == 0,
        .simple_scale = simple_scale(problem, form),
        .has_linear_scores = core::RowScore::is_linear(problem.score) && problem.score.temperature_length == 0,
        .linear_scale = problem.score.scale * core::kLog2E,
        .extents = core::Extents::of(problem),
        .problem = problem,
        .batch = planner_.batch};
    params.is_plain = params.has_linear_scores && params.output_is_aligned && !form.has_fresh && !problem.trace;
    void* const stand_in = has_own_scratch_ ? nullptr : problem.stand_ins.scratch;
    params.partials.slots = static_cast<float*>(stand_in != nullptr ? stand_in : scratch_);
    if (const core::TraceView& trace = problem.trace) {
      check_status(cudaMemsetAsync(trace.words, 0, trace.size * sizeof *trace.words, queue.stream()),
                   "clearing a trace");
    }
    params.partials.arrivals = queue.arrival_counters();
    const void* function = launch.kernel_for(problem).function;
    const auto start = [&](const auto&... more) {
      queue.launch_with_pdl(function, launch.shape, {&params, &more...}, launch.uses_pdl);
    };
    const Family family = launch.kernel->family;
    if (family == Family::mixed)
      return start(make_prefill_maps(problem, form, first.tiling), for_second_program(index, params));
    if (params.block_plans == nullptr) params.plan_cache = plan_cache_for(*device_, params, function);
    if (family == Family::prefill) return start(make_prefill_maps(problem, form, first.tiling));
    if (has_latent_rows(family)) latent::split_off_tails(params.problem);
    family == Family::latent ? start(make_latent_maps(params.problem, form, first.tiling)) : start();
  }

 private:
  template <class Visit>
  void for_each_program(Visit visit) const {
    for (const Launch& launch : launches_) std::ranges::for_each(launch.programs(), visit);
  }

  // Its scratch and counters follow the first one's.
  AttentionParams for_second_program(size_t index, AttentionParams params) const {
    const auto& [first, second] = launches_[index].all_programs;
    const Partials taken = std::exchange(params.partials, second.partials);
    params.partials.slots = taken.slots + first.scratch_bytes() / sizeof(float);
    params.partials.arrivals = taken.arrivals + std::ptrdiff_t{kCountersPerProgramAndSm} * device_->sms();
    params.tiling = second.tiling;
    params.block_plans = schedules_of(index)[1].block_plans;
    return params;
  }

  DeviceState* device_;
  std::vector<Launch> launches_;
  Arena* arena_;
  void* scratch_;
  bool has_own_scratch_;
  Buffer uploads_;
  Buffer block_plan_memory_;
  Buffer request_memory_;
  PlannerParams planner_{};
  std::vector<PlannerParams::Schedule> schedules_;  // empty where blocks plan for themselves
};

class StoredPlan final : public Plan {
 public:
  StoredPlan(const core::Dims& dims, std::vector<Launch> launches, std::vector<TunedLaunch> tuned,
             const Resources& resources, const Queue& queue)
      : arena_(std::make_shared<Arena>(Arena::Use::kPlan, resources.allocate)),
        schedules_(dims, std::move(launches), resources.scratch, *arena_, queue),
        tuned_(std::move(tuned)),
        group_(dims.group) {}

  void update(const core::CheckedBatch& batch, Stream stream) override {
    const std::optional<core::Event> captured = captured_kind_;
    core::require(!captured || captured == kind_of_all(batch.view, group_),
                  "queries: expected rapt.Uniform on the same side of ", core::kMostDecodeRows,
                  " rows per KV head as when a graph captured this batch-invariant plan");
    const Queue queue(schedules_.device(), stream);
    join(queue);
    schedules_.plan(batch, queue);
  }

  void run(const core::CheckedBatch& batch, const core::Problem& problem, const tuning::Choice* choice,
           Stream stream) const override {
    const Queue queue(schedules_.device(), stream);
    join(queue);
    const Call call{batch, problem, true, queue.is_capturing()};
    const Pick pick = choose(call, choice);
    fill_survey(schedules_.launches(), call, pick);
    const Launch& launch = schedules_.launches()[pick.index];
    const bool has_one_kind = launch.variant == Variant::kDecode || launch.variant == Variant::kPrefill;
    if (queue.is_capturing() && launch.is_batch_invariant() && has_one_kind &&
        mixed_can_serve(schedules_.launches(), batch.form, problem)) {
      captured_kind_ = kind_of_all(batch.view, group_);
    }
    schedules_.run(pick.index, batch.form, problem, queue);
  }

  bool is_captured() const override {
    release_shares_of_dead_graphs();
    return arena_.use_count() > 1;
  }

  std::string describe(const core::CheckedBatch& batch, const core::Problem& problem, const tuning::Choice* choice,
                       Stream stream) const override {
    const Queue queue(schedules_.device(), stream);
    const auto [index, taken_choice] = choose({batch, problem, true, queue.is_capturing()}, choice);
    const Launch& launch = schedules_.launches()[index];
    return core::text(launch.describe(problem), tuning::describe_use(taken_choice), "; ",
                      count_items(schedules_.schedules_of(index), launch.kernel->family, problem, queue).describe());
  }

 private:
  // A graph may outlive the plan.
  void join(const Queue& queue) const {
    if (!queue.is_capturing()) return release_shares_of_dead_graphs();
    if (last_capture_.exchange(queue.capture()) != queue.capture()) share_with_graph(arena_, queue);
  }

  Pick choose(const Call& call, const tuning::Choice* choice) const {
    return pick_launch(schedules_.launches(), tuned_, call, choice);
  }

  std::shared_ptr<Arena> arena_;
  Schedules schedules_;
  std::vector<TunedLaunch> tuned_;
  int group_;
  mutable std::atomic<unsigned long long> last_capture_ = 0;
  // A graph holds a launch that gives only such requests their usual bits.
  mutable std::atomic<std::optional<core::Event>> captured_kind_;
};

}  // namespace

std::unique_ptr<Plan> make_plan(Device device, const core::Dims& dims, core::Policy policy,
                                const std::vector<tuning::Choice>& choices, const Resources& resources, Stream stream) {
  DeviceState& state = DeviceState::of(device);
  std::vector<Launch> launches = possible_launches(state, dims, policy);
  std::vector<TunedLaunch> tuned = add_tuned(launches, choices);
  return std::make_unique<StoredPlan>(dims, std::move(launches), std::move(tuned), resources, Queue(state, stream));
}

void attend(Device device, const core::CheckedBatch& batch, const core::Problem& problem, core::Policy policy,
            const tuning::Choice* choice, const Resources& resources, Stream stream) {
  DeviceState& state = DeviceState::of(device);
  const Queue queue(state, stream);
  std::vector<Launch> launches = possible_launches(state, problem.dims, policy);
  std::vector<TunedLaunch> tuned;
  if (choice != nullptr) tuned = add_tuned(launches, {*choice});
  const Call call{batch, problem, false, queue.is_capturing()};
  const Pick pick = pick_launch(launches, tuned, call, choice);
  fill_survey(launches, call, pick);
  const Launch& launch = launches[pick.index];
  Arena arena(Arena::Use::kOneCall, resources.allocate);
  Schedules schedules(problem.dims, {launch}, resources.scratch, arena, queue);
  if (batch.view.requests <= kMaxSelfPlannedRequests && launch.variant != Variant::kMixed) {
    schedules.adopt(batch, queue);
  } else {
    schedules.plan(batch, queue);
  }
  schedules.run(0, batch.form, problem, queue);
}

}  // namespace rapt::gpu
