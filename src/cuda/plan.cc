// Attention on the GPU, with a stored plan and without one.
#include <algorithm>
#include <cstring>
#include <utility>

#include "core/score.h"
#include "cuda/census.h"
#include "cuda/gpu.h"
#include "cuda/launch_choice.h"
#include "cuda/memo.h"
#include "cuda/tensor_maps.h"
#include "cuda/tuned_launch.h"

namespace rapt::gpu {
namespace {

using Block = std::shared_ptr<void>;

Block allocate_with_cuda(Device device, size_t bytes) {
  const CurrentDevice current(device.cuda_index);
  void* memory = nullptr;
  check_status(cudaMalloc(&memory, bytes), "allocating");
  return {memory, cudaFree};
}

// For memory that one call needs: neither taking nor dropping it waits for the device.
Allocator stream_ordered_allocator(cudaStream_t stream) {
  return [stream](Device, size_t bytes) {
    void* memory = nullptr;
    check_status(cudaMallocAsync(&memory, bytes, stream), "allocating");
    return Block(memory, [stream](void* block) { cudaFreeAsync(block, stream); });
  };
}

// Device memory that can grow. What it outgrows stays, since a captured graph may point there; doubling bounds that.
class Buffer {
 public:
  Buffer(Device device, const Allocator& allocate) : device_(device), allocate_(&allocate) {}

  char* reserve(size_t bytes) {
    if (bytes > capacity_) {
      const size_t capacity = std::max(bytes, 2 * capacity_);
      blocks_.push_back((*allocate_)(device_, capacity));
      capacity_ = capacity;
    }
    return blocks_.empty() ? nullptr : static_cast<char*>(blocks_.back().get());
  }

 private:
  Device device_;
  const Allocator* allocate_;
  std::vector<Block> blocks_;
  size_t capacity_ = 0;
};

// Copies the batch's CPU tensors to the device, all at once, and returns the view that points to the copies.
core::BatchView upload(const core::CheckedBatch& batch, Buffer& buffer, const Queue& queue) {
  core::BatchView view = batch.view;
  if (batch.to_upload.empty()) return view;
  core::require(!queue.is_capturing(), "queries, keys: expected index tensors on the GPU while a graph is captured, ",
                "since a replay would not read those on the CPU again");
  // Views of one tensor may start together; the longest serves them all.
  std::map<const void*, size_t> sizes;
  for (const auto& [data, size] : batch.to_upload) sizes[data] = std::max(sizes[data], size);
  std::map<const void*, size_t> offsets;
  std::vector<char> packed;
  for (const auto& [data, size] : sizes) {
    packed.resize(offsets[data] = core::round_up<size_t>(packed.size(), 16));
    packed.insert(packed.end(), static_cast<const char*>(data), static_cast<const char*>(data) + size);
  }
  char* copy = buffer.reserve(packed.size());
  // From pageable memory, so the bytes have been taken when this returns.
  check_status(cudaMemcpyAsync(copy, packed.data(), packed.size(), cudaMemcpyHostToDevice, queue.stream()),
               "copying index tensors");

  const auto moved = [&](const void* data) -> const void* {
    const auto found = offsets.find(data);
    return found == offsets.end() ? data : copy + found->second;
  };
  for (core::IndexArray* array : {&view.queries.indptr, &view.queries.lengths, &view.cached.indptr,
                                  &view.cached.lengths, &view.fresh.indptr, &view.fresh.lengths, &view.first_keys,
                                  &view.end_keys, &view.mask_offsets, &view.mask_columns, &view.lookup.page_ids}) {
    array->data = moved(array->data);
  }
  view.lookup.mask = static_cast<const core::uint8_t*>(moved(view.lookup.mask));
  return view;
}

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
  Schedules(Device device, const core::Dims& dims, std::vector<Launch> launches, const Tensor& scratch,
            Allocator allocate)
      : device_(&DeviceState::of(device)),
        launches_(std::move(launches)),
        allocate_(std::move(allocate)),
        scratch_(scratch.data),
        own_scratch_(device, allocate_),
        uploads_(device, allocate_),
        assignment_memory_(device, allocate_),
        request_memory_(device, allocate_) {
    size_t wanted = 0;
    for (Launch& launch : launches_) {
      if (scratch && !launch.is_batch_invariant()) launch.limit_scratch(bytes_of(scratch));
      if (launch.variant == Variant::kMixed) planner_.mix = mix_of(launch, *device_, dims);
      wanted = std::max(wanted, launch.scratch_bytes());
    }
    if (!scratch || bytes_of(scratch) < wanted) scratch_ = own_scratch_.reserve(wanted);
  }
  Schedules(const Schedules&) = delete;
  Schedules& operator=(const Schedules&) = delete;

  DeviceState& device() const { return *device_; }
  const std::vector<Launch>& launches() const { return launches_; }

  // Leaves the planning to the blocks of the attention kernel.
  void adopt(const core::CheckedBatch& batch, const Queue& queue) { planner_.batch = upload(batch, uploads_, queue); }

  void plan(const core::CheckedBatch& batch, const Queue& queue) {
    const size_t requests = batch.view.requests;
    size_t parts = 0, programs = 0, lists = 1;
    for_each_program([&](const Program& program) {
      parts += program.tiling.parts, ++programs, lists += program.role != Role::kWhole;
    });
    auto* assignments = reinterpret_cast<Assignment*>(assignment_memory_.reserve(parts * sizeof(Assignment)));
    const size_t sums = programs * (requests + 1);
    auto* whole_list = reinterpret_cast<core::Request*>(request_memory_.reserve(
        lists * requests * sizeof(core::Request) + sums * (sizeof(int64_t) + sizeof(uint32_t))));
    adopt(batch, queue);
    core::Request* last_list = whole_list;
    auto* cost_before = reinterpret_cast<int64_t*>(whole_list + lists * requests);
    auto* entries_before = reinterpret_cast<uint32_t*>(cost_before + sums);
    schedules_.clear();
    for_each_program([&](const Program& program) {
      core::Request* list = program.role == Role::kWhole ? whole_list : last_list += requests;
      schedules_.push_back({program.tiling, program.role, list, cost_before, entries_before, assignments});
      cost_before += requests + 1, entries_before += requests + 1, assignments += program.tiling.parts;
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

  // `launch` is the one with this index, or differs from it only in its stages.
  void run(size_t index, const Launch& launch, const core::KeyForm& form, const core::Problem& problem,
           const Queue& queue) const {
    const Program& first = launch.all_programs[0];
    const core::OutputView& out = problem.out;
    AttentionParams params{
        .assignments = schedules_.empty() ? nullptr : schedules_of(index)[0].assignments,
        .decode = launch.decode,
        .tiling = first.tiling,
        .partials = first.partials,
        .fault_word = device_->fault_word(),
        .nan_row = device_->nan_row(),
        .inputs_are_aligned = launch.kernel->family != Family::general || inputs_are_aligned(problem),
        .output_is_aligned = core::is_16_bit(out.dtype) && out.rows.is_aligned_to(16) && problem.dims.v_dim % 8 == 0,
        .simple_scale = simple_scale(problem, form),
        .extents = core::Extents::of(problem),
        .problem = problem,
        .batch = planner_.batch};
    params.partials.slots = static_cast<float*>(scratch_);
    params.partials.arrivals = queue.arrival_counters();
    const void* function = launch.kernel_for(problem).function;
    const auto start = [&](const auto&... more) {
      queue.launch_early(function, launch.shape, {&params, &more...}, launch.may_start_early);
    };
    const Family family = launch.kernel->family;
    if (family == Family::decode) return start();
    if (family == Family::mixed)
      return start(make_prefill_maps(problem, form, first.tiling), for_second_program(index, params));
    if (params.assignments == nullptr) params.memo = memo_for(*device_, params, function);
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
    params.assignments = schedules_of(index)[1].assignments;
    return params;
  }

  DeviceState* device_;
  std::vector<Launch> launches_;
  Allocator allocate_;
  void* scratch_;
  Buffer own_scratch_;
  Buffer uploads_;
  Buffer assignment_memory_;
  Buffer request_memory_;
  PlannerParams planner_{};
  std::vector<PlannerParams::Schedule> schedules_;  // empty where blocks plan for themselves
};

class StoredPlan final : public Plan {
 public:
  StoredPlan(Device device, const core::Dims& dims, std::vector<Launch> launches, std::vector<TunedLaunch> tuned,
             const Resources& resources)
      : schedules_(device, dims, std::move(launches), resources.scratch,
                   resources.allocate ? resources.allocate : allocate_with_cuda),
        tuned_(std::move(tuned)),
        group_(dims.group) {
    // A small scratch has changed the programs.
    for (TunedLaunch& own : tuned_) own.launch.all_programs = schedules_.launches()[own.index].all_programs;
  }

  void update(const core::CheckedBatch& batch, Stream stream) override {
    const std::optional<core::Event> captured = captured_kind_;
    core::require(!captured || captured == kind_of_all(batch.view, group_),
                  "queries: expected rapt.Uniform on the same side of ", core::kMostDecodeRows,
                  " rows per KV head as when a graph captured this batch-invariant plan");
    schedules_.plan(batch, Queue(schedules_.device(), stream));
  }

  void run(const core::CheckedBatch& batch, const core::Problem& problem, const tuning::Choice* choice,
           Stream stream) const override {
    const Queue queue(schedules_.device(), stream);
    const Call call{batch, problem, true, queue.is_capturing()};
    const auto [index, launch, taken_choice] = choose(call, choice);
    fill_survey(schedules_.device(), schedules_.launches(), call, launch, taken_choice);
    const bool has_one_kind = launch.variant == Variant::kDecode || launch.variant == Variant::kPrefill;
    if (queue.is_capturing() && launch.is_batch_invariant() && has_one_kind &&
        mixed_can_serve(schedules_.launches(), batch.form, problem)) {
      captured_kind_ = kind_of_all(batch.view, group_);
    }
    schedules_.run(index, launch, batch.form, problem, queue);
  }

  std::string describe(const core::CheckedBatch& batch, const core::Problem& problem, const tuning::Choice* choice,
                       Stream stream) const override {
    const Queue queue(schedules_.device(), stream);
    const auto [index, launch, taken_choice] = choose({batch, problem, true, queue.is_capturing()}, choice);
    return core::text(launch.describe(problem), tuning::describe_use(taken_choice), "; ",
                      count_items(schedules_.schedules_of(index), launch.kernel->family, problem, queue).describe());
  }

 private:
  Pick choose(const Call& call, const tuning::Choice* choice) const {
    return pick_launch(schedules_.device(), schedules_.launches(), tuned_, call, choice);
  }

  Schedules schedules_;
  std::vector<TunedLaunch> tuned_;
  int group_;
  // A graph holds a launch that gives only such requests their usual bits.
  mutable std::atomic<std::optional<core::Event>> captured_kind_;
};

}  // namespace

std::unique_ptr<Plan> make_plan(Device device, const core::Dims& dims, core::Policy policy,
                                const std::vector<tuning::Choice>& choices, const Resources& resources) {
  const DeviceState& state = DeviceState::of(device);
  std::vector<Launch> launches = possible_launches(state, dims, policy);
  std::vector<TunedLaunch> tuned = add_tuned(state, launches, dims, choices);
  return std::make_unique<StoredPlan>(device, dims, std::move(launches), std::move(tuned), resources);
}

void attend(Device device, const core::CheckedBatch& batch, const core::Problem& problem, core::Policy policy,
            const tuning::Choice* choice, const Resources& resources, Stream stream) {
  DeviceState& state = DeviceState::of(device);
  const Queue queue(state, stream);
  std::vector<Launch> launches = possible_launches(state, problem.dims, policy);
  std::vector<TunedLaunch> tuned;
  if (choice != nullptr) tuned = add_tuned(state, launches, problem.dims, {*choice});
  const Call call{batch, problem, false, queue.is_capturing()};
  const auto [index, launch, taken_choice] = pick_launch(state, launches, tuned, call, choice);
  fill_survey(state, launches, call, launch, taken_choice);
  Schedules schedules(device, problem.dims, {launch}, resources.scratch,
                      resources.allocate ? resources.allocate : stream_ordered_allocator(queue.stream()));
  if (batch.view.requests <= kMaxSelfPlannedRequests && launch.variant != Variant::kMixed) {
    schedules.adopt(batch, queue);
  } else {
    schedules.plan(batch, queue);
  }
  schedules.run(0, schedules.launches()[0], batch.form, problem, queue);
}

}  // namespace rapt::gpu
