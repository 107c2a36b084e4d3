// Attention on the GPU, with a stored plan and without one.
#include "cuda/dispatch/census.h"
#include "cuda/dispatch/schedules.h"
#include "cuda/dispatch/scratch.h"
#include "cuda/dispatch/tuned.h"
#include "cuda/gpu.h"

namespace rapt::gpu {
namespace {

// A green context limits a call as `max_sms` does.
std::vector<Launch> launches_on(const CudaStream& stream, const core::Dims& dims, core::Policy policy) {
  policy.max_workers = policy.workers_of(stream.sms());
  return possible_launches(stream.device().limits(), dims, policy);
}

class StoredPlan final : public Plan {
 public:
  StoredPlan(const core::Dims& dims, std::vector<Launch> launches, std::vector<TunedLaunch> tuned,
             const Resources& resources, const CudaStream& stream)
      : arena_(std::make_shared<Arena>(Arena::Use::kPlan, resources.allocate)),
        schedules_(dims, std::move(launches), resources.scratch, *arena_, stream),
        scratch_(resources, !schedules_.has_own_scratch()),
        tuned_(std::move(tuned)) {
    schedules_.keep_key_notes(stream);
  }

  void update(const core::CheckedBatch& batch, Stream given) override {
    const CudaStream stream(schedules_.device(), given);
    join(stream);
    schedules_.plan(batch, stream);
  }

  void run(const core::CheckedBatch& batch, const core::Problem& problem, const core::Chores& chores,
           const tuning::Choice* choice, Stream given) const override {
    const CudaStream stream(schedules_.device(), given);
    join(stream);
    const std::vector<Launch>& launches = schedules_.launches();
    const Call call{batch, problem, true, stream.is_capturing(), chores};
    const Pick pick = pick_launch(launches, tuned_, call, choice);
    fill_survey(launches, call, pick);
    const Launch& launch = launches[pick.index];
    const Sequence sequence = stream.sequence();
    const std::shared_ptr<void> other_scratch = scratch_.for_launch(stream, sequence, launch.scratch_bytes());
    schedules_.run(pick.index, call, stream, sequence, other_scratch.get());
  }

  std::shared_ptr<void> temporary(size_t bytes, Stream given) const override {
    return scratch_.temporary(CudaStream(schedules_.device(), given), bytes);
  }

  bool is_captured() const override {
    release_shares_of_dead_graphs();
    return arena_.use_count() > 1;
  }

  std::string describe(const core::CheckedBatch& batch, const core::Problem& problem, const core::Chores& chores,
                       const tuning::Choice* choice, Stream given) const override {
    const CudaStream stream(schedules_.device(), given);
    const Call call{batch, problem, true, stream.is_capturing(), chores};
    const Pick pick = pick_launch(schedules_.launches(), tuned_, call, choice);
    const Launch& launch = schedules_.launches()[pick.index];
    return core::text(launch.describe(problem), tuning::describe_use(pick.choice),
                      launch.stores_new_rows(call) ? ", storing the new rows" : "", "; ",
                      count_items(schedules_.schedules_of(pick.index), launch, problem, stream).describe());
  }

 private:
  // A graph may outlive the plan.
  void join(const CudaStream& stream) const {
    if (!stream.is_capturing()) return release_shares_of_dead_graphs();
    if (last_capture_.exchange(stream.capture()) != stream.capture()) share_with_graph(arena_, stream);
  }

  std::shared_ptr<Arena> arena_;
  Schedules schedules_;
  mutable ScratchPerStream scratch_;
  std::vector<TunedLaunch> tuned_;
  mutable std::atomic<unsigned long long> last_capture_ = 0;
};

}  // namespace

std::unique_ptr<Plan> make_plan(Device device, const core::Dims& dims, core::Policy policy,
                                const std::vector<tuning::Choice>& choices, const Resources& resources, Stream given) {
  const CudaStream stream(DeviceState::of(device), given);
  std::vector<Launch> launches = launches_on(stream, dims, policy);
  std::vector<TunedLaunch> tuned = add_tuned(launches, choices);
  return std::make_unique<StoredPlan>(dims, std::move(launches), std::move(tuned), resources, stream);
}

void attend(Device device, const core::CheckedBatch& batch, const core::Problem& problem, const core::Chores& chores,
            core::Policy policy, const tuning::Choice* choice, const Resources& resources, Stream given) {
  const CudaStream stream(DeviceState::of(device), given);
  std::vector<Launch> launches = launches_on(stream, problem.dims, policy);
  std::vector<TunedLaunch> tuned;
  if (choice != nullptr) tuned = add_tuned(launches, {*choice});
  const Call call{batch, problem, false, stream.is_capturing(), chores};
  const Pick pick = pick_launch(launches, tuned, call, choice);
  fill_survey(launches, call, pick);
  const Launch& launch = launches[pick.index];
  Arena arena(Arena::Use::kOneCall, resources.allocate);
  Schedules schedules(problem.dims, {launch}, resources.scratch, arena, stream);
  if (batch.view.requests <= kMaxSelfPlannedRequests && !launch.is_mixed() && !batch.view.needs_planner()) {
    schedules.adopt(batch, stream);
  } else {
    schedules.plan(batch, stream);
  }
  schedules.run(0, call, stream, stream.sequence(), nullptr);
}

}  // namespace rapt::gpu
