// The public functions: each validates, then hands over to the back end of the device.
#include <cstdlib>
#include <mutex>
#include <shared_mutex>

#include "api/internal.h"
#include "core/check_append.h"
#include "core/check_chores.h"
#include "core/check_memory.h"
#include "core/check_merge.h"
#include "core/check_operands.h"
#include "core/check_rotation.h"
#include "core/check_sparse.h"
#include "core/key_tensors.h"
#include "cpu/cpu.h"
#include "cuda/gpu.h"
#include "rapt/rapt.h"

namespace rapt {
namespace {

constexpr StandIns kNoStandIns;

std::string describe_form(const core::KeyForm& form) {
  if (form.is_pool) return "a Pool";
  return core::text(form.is_paged ? core::text("pages of ", form.page_size) : "ragged keys",
                    form.has_fresh ? " and fresh keys" : " and no fresh keys");
}

core::Policy check_policy(const Resources& resources) {
  core::require_range("max_sms", resources.max_sms, 0, INT32_MAX);
  const char* variable = std::getenv("RAPT_BATCH_INVARIANT");
  const std::string_view setting = variable != nullptr ? variable : "";
  core::require(setting.empty() || setting == "0" || setting == "1", "RAPT_BATCH_INVARIANT: expected 0 or 1, got '",
                setting, "'");
  return {resources.max_sms, resources.batch_invariant || setting == "1"};
}

void store_new_rows(Device device, const core::NewRows& new_rows, Stream stream) {
  device.is_cpu() ? cpu::store_new_rows(new_rows) : gpu::store_new_rows(device, new_rows, stream);
}

// A call's chores with their temporaries, from which `problem` then reads any rotated queries.
struct HeldChores {
  std::vector<std::shared_ptr<void>> temporaries;
  core::Chores chores;

  template <class Allocate>
  HeldChores(const Operands& operands, const core::KeyForm& form, core::Problem& problem, Allocate allocate) {
    if (!operands.append && !operands.prefetch) return;
    const auto take = [&](size_t bytes) {
      return bytes > 0 ? temporaries.emplace_back(allocate(bytes)).get() : nullptr;
    };
    chores = core::check_chores(operands, form.is_paged, take, problem);
  }
};

std::shared_ptr<void> on_heap(size_t bytes) { return std::make_shared_for_overwrite<char[]>(bytes); }

}  // namespace

struct Plan::State {
  core::Dims dims;
  Device device;
  Visibility visibility;
  core::Policy policy;
  Tensor scratch;
  api::Tuning tuning{device, policy};
  core::CheckedBatch batch;
  cpu::Schedule cpu_schedule;
  std::unique_ptr<gpu::Plan> gpu_plan;
  std::shared_mutex in_use;

  // A refused batch leaves the plan as it was.
  void adopt(core::CheckedBatch checked, Stream stream) {
    core::require_fit(dims, checked);
    if (gpu_plan) {
      gpu_plan->update(checked, stream);
    } else {
      cpu_schedule = cpu::plan(dims, checked.view, policy);
    }
    batch = std::move(checked);
  }

  void update(const Batch& next, const Visibility& bounds, Stream stream) {
    core::CheckedBatch checked = core::check_batch(next, bounds, device);
    if (checked.form != batch.form) {
      core::fail("keys: expected ", describe_form(batch.form), ", as first planned, got ", describe_form(checked.form),
                 " (another form or page_size needs another plan)");
    }
    adopt(std::move(checked), stream);
    visibility = bounds;
  }

  core::Problem check(const Operands& operands, const StandIns& stand_ins) const {
    core::Problem problem = core::check_operands(operands, dims, batch, device);
    problem.stand_ins = core::check_stand_ins(stand_ins, batch, scratch);
    const auto either = [](const Tensor& stand_in, const Tensor& planned) -> const Tensor& {
      return stand_in ? stand_in : planned;
    };
    const core::Writes writes = core::check_writes(operands, either(stand_ins.scratch, scratch));
    writes.require_apart_from({"the page ids of keys", either(stand_ins.page_ids, batch.page_ids)});
    writes.require_apart_from({"mask.data", either(stand_ins.mask_data, batch.mask_data)});
    return problem;
  }
};

Plan::Plan(const Batch& batch, const Shape& shape, const Visibility& visibility, const Resources& resources,
           Stream stream)
    : state_(new State{.dims = core::check_shape(shape),
                       .device = shape.device,
                       .visibility = visibility,
                       .policy = check_policy(resources),
                       .scratch = resources.scratch}) {
  core::CheckedBatch checked = core::check_batch(batch, visibility, shape.device);
  core::check_scratch(resources.scratch, shape.device);
  if (!shape.device.is_cpu()) {
    state_->gpu_plan = gpu::make_plan(shape.device, state_->dims, state_->policy,
                                      state_->tuning.choices_for_plan(state_->dims, checked), resources, stream);
  }
  state_->adopt(std::move(checked), stream);
}

Plan::Plan(Plan&&) noexcept = default;
Plan& Plan::operator=(Plan&&) noexcept = default;
Plan::~Plan() = default;

void Plan::update(const Batch& batch, Stream stream) {
  const std::unique_lock lock(state_->in_use);
  state_->update(batch, state_->visibility, stream);
}

void Plan::update(const Batch& batch, Stream stream, const Visibility& visibility) {
  const std::unique_lock lock(state_->in_use);
  state_->update(batch, visibility, stream);
}

void Plan::run(const Operands& operands, Stream stream) const { run(operands, stream, kNoStandIns); }

void Plan::run(const Operands& operands, Stream stream, const StandIns& stand_ins) const {
  const std::shared_lock lock(state_->in_use);
  core::Problem problem = state_->check(operands, stand_ins);
  const HeldChores held(operands, state_->batch.form, problem, [&](size_t bytes) {
    return state_->gpu_plan ? state_->gpu_plan->temporary(bytes, stream) : on_heap(bytes);
  });
  const tuning::Choice* choice = state_->tuning.find(state_->batch, problem);
  if (state_->gpu_plan) {
    state_->gpu_plan->run(state_->batch, problem, held.chores, choice, stream);
  } else {
    cpu::attend(state_->cpu_schedule, problem, held.chores.new_rows, choice);
  }
}

ResultShape Plan::result_shape(const Tensor& q) const { return core::result_shape(q, state_->dims); }

bool Plan::is_captured() const { return state_->gpu_plan && state_->gpu_plan->is_captured(); }

std::string Plan::describe(const Operands& operands, Stream stream) const {
  const std::shared_lock lock(state_->in_use);
  core::Problem problem = core::check_operands(operands, state_->dims, state_->batch, state_->device);
  const HeldChores held(operands, state_->batch.form, problem, on_heap);  // nothing runs on them
  const tuning::Choice* choice = state_->tuning.find(state_->batch, problem);
  return state_->gpu_plan ? state_->gpu_plan->describe(state_->batch, problem, held.chores, choice, stream)
                          : cpu::describe(state_->cpu_schedule, problem, choice);
}

void attention(const Batch& batch, const Operands& operands, const Visibility& visibility, const Resources& resources,
               Stream stream) {
  const Shape shape = core::shape_of(operands, core::form_of(batch));
  const core::Dims dims = core::check_shape(shape);
  const core::CheckedBatch checked = core::check_batch(batch, visibility, shape.device);
  core::Problem problem = core::check_operands(operands, dims, checked, shape.device);
  core::check_scratch(resources.scratch, shape.device);
  core::require_apart(core::check_writes(operands, resources.scratch), batch);
  const core::Policy policy = check_policy(resources);
  const HeldChores held(operands, checked.form, problem, [&](size_t bytes) {
    return shape.device.is_cpu() ? on_heap(bytes) : gpu::temporary(shape.device, resources.allocate, bytes, stream);
  });
  const api::Tuning tuning(shape.device, policy);
  const tuning::Choice* choice = tuning.find(checked, problem);
  if (shape.device.is_cpu()) {
    cpu::attend(cpu::plan(dims, checked.view, policy), problem, held.chores.new_rows, choice);
  } else {
    gpu::attend(shape.device, checked, problem, held.chores, policy, choice, resources, stream);
  }
}

ResultShape result_shape(const Batch& batch, const Operands& operands) {
  return core::result_shape(operands.q, core::check_shape(core::shape_of(operands, core::form_of(batch))));
}

void append(const Tensor& k, const Tensor& v, const Cache& cache, const Slots& slots, Stream stream) {
  store_new_rows(k.device, {.append = core::check_append(k, v, cache, slots)}, stream);
}

void append_packed(const Tensor& k, const Tensor& k_tail, const PackedCache& cache, const Slots& slots, Stream stream) {
  store_new_rows(k.device, {.packing = core::check_packing(k, k_tail, cache, slots)}, stream);
}

void rotate(const Rotation& rotation, const std::optional<Rotary>& rotary, Stream stream) {
  store_new_rows(rotation.x.device, {{core::check_rotation(rotation, rotary)}}, stream);
}

void rotate_and_append(const Rotation& queries, const NewKeys& keys, const std::optional<Rotary>& rotary,
                       const Cache& cache, const Slots& slots, Stream stream) {
  store_new_rows(queries.x.device, {{core::check_rotation(queries, keys, rotary, cache, slots)}}, stream);
}

void merge(std::span<const Partial> partials, const Partial& result, const MergeOptions& options, Stream stream) {
  const core::MergeProblem problem = core::check_merge(partials, result, options);
  if (result.out.device.is_cpu()) {
    cpu::merge(problem);
  } else {
    gpu::merge(result.out.device, problem, stream);
  }
}

ResultShape merged_shape(std::span<const Partial> partials) { return core::merged_shape(partials); }

void check() { gpu::check(); }

std::optional<Fault> take_fault() { return gpu::take_fault(); }

void defer_faults(bool is_on) { gpu::defer_faults(is_on); }

BuildInfo build_info() { return {gpu::kernel_names(), gpu::driver_problem(), cpu::description()}; }

std::int64_t api::count_keys(const KeySource& source) {
  return core::as_pages({"k", source.k}, {"v", source.v}, source.layout, false).k.shape[0];
}

bool api::is_capturing(Device device, Stream stream) { return gpu::is_capturing(device, stream); }

void api::force_kernel(std::string_view name) { gpu::force_kernel(name); }

}  // namespace rapt
