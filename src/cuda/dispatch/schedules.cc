#include "cuda/dispatch/schedules.h"

#include "core/score.h"
#include "cuda/dispatch/plan_cache.h"
#include "cuda/dispatch/row_kernels.h"
#include "cuda/runtime/upload.h"

namespace rapt::gpu {
namespace {

size_t bytes_of(const Tensor& tensor) {
  if (!tensor) return 0;
  size_t bytes = core::size_of(tensor.dtype);
  for (int axis = 0; axis < tensor.rank; ++axis) bytes *= tensor.shape[axis];
  return bytes;
}

core::Mix mix_of(const Launch& launch, const core::Dims& dims) {
  return {launch.all_programs[0].tiling, launch.all_programs[1].tiling, dims.group,
          static_cast<int>(static_cast<float>(key_bytes(dims)) / launch.gpu.bytes_per_clock), launch.gpu.sms};
}

bool has_linear_scores(const core::ScoreView& score) {
  return core::RowScore::is_linear(score) && score.temperature_length == 0;
}

float simple_scale(const core::Problem& problem) {
  const core::SourceView& cached = problem.cached;
  const bool has_one_scale = cached.k_scale.per_head == nullptr && cached.v_scale.per_head == nullptr &&
                             core::has_like_sources(problem) && !core::is_fp8(problem.dims.dtype);
  if (!has_one_scale || !has_linear_scores(problem.score)) return 0;
  return std::max(problem.score.scale * cached.k_scale.value * core::kLog2E, 0.F);
}

// One note serves K and V, so those must be laid out alike.
KeyNotes key_notes_for(const Call& call, int* rows, int blocks_per_sm) {
  constexpr int kNotedBytes = 32 << 10;  // half of what an SM has in flight; more gains nothing
  const core::Dims& dims = call.problem.dims;
  const core::SourceView& cache = call.problem.cached;
  core::RowsView values_as_keys = cache.v;
  values_as_keys.data = cache.k.data;
  if (rows == nullptr || cache.pages == 0 || dims.head_dim != dims.v_dim || values_as_keys != cache.k ||
      cache.k.head_stride < 0 || call.features.has(Feature::kLargePool))
    return {};
  const int64_t last = cache.k.row({cache.pages - 1, call.batch.form.page_size - 1}, dims.kv_heads - 1) - cache.k.data;
  const int row_bytes = dims.head_dim * core::size_of(dims.kv_dtype);
  return {rows, static_cast<uint32_t>(std::min<int64_t>(last / KeyNotes::kUnitBytes + 1, UINT32_MAX)),
          std::min(kNotedBytes / (2 * row_bytes * blocks_per_sm), KeyNotes::kPerBlock), row_bytes};
}

// What is the same for a launch's programs.
AttentionParams params_for(const Call& call, const Instance& instance, const core::BatchView& batch,
                           const DeviceState& device) {
  const core::Problem& problem = call.problem;
  const core::OutputView& out = problem.out;
  const bool is_linear = has_linear_scores(problem.score);
  const bool output_is_aligned =
      core::is_16_bit(out.dtype) && out.rows.is_aligned_to(16) && problem.dims.v_dim % 8 == 0;
  return {.cached_rows = call.numbering,
          .fault_slot = device.fault_slot(),
          .nan_row = device.nan_row(),
          .inputs_are_aligned = !call.features.has(Feature::kUnalignedRows),
          .output_is_aligned = output_is_aligned,
          .simple_scale = simple_scale(problem),
          .is_plain = is_linear && output_is_aligned && !call.batch.form.has_fresh && !problem.trace &&
                      instance.has_dims(problem.dims.head_dim, problem.dims.v_dim),
          .has_linear_scores = is_linear,
          .has_scales_by_head = is_linear && core::has_like_sources(problem) &&
                                problem.cached.k_scale.request_stride == 0 && problem.q_scale.request_stride == 0,
          .linear_scale = problem.score.scale * core::kLog2E,
          .extents = core::Extents::of(problem),
          .problem = problem,
          .batch = batch};
}

}  // namespace

Schedules::Schedules(const core::Dims& dims, std::vector<Launch> launches, const Tensor& scratch, Arena& arena,
                     const CudaStream& stream)
    : device_(&stream.device()), launches_(std::move(launches)), arena_(&arena), scratch_(scratch.data) {
  planner_.group = dims.group;
  size_t wanted = 0;
  for (Launch& launch : launches_) {
    if (scratch && !launch.is_batch_invariant()) launch.limit_scratch(bytes_of(scratch));
    if (launch.is_mixed()) planner_.mix = mix_of(launch, dims);
    wanted = std::max(wanted, launch.scratch_bytes());
  }
  has_own_scratch_ = wanted > bytes_of(scratch);
  if (has_own_scratch_) scratch_ = arena.take(wanted, stream);
}

void Schedules::keep_key_notes(const CudaStream& stream) {
  int blocks = 0;
  for (const Launch& launch : launches_) {
    if (std::ranges::any_of(launch.programs(), &Program::notes_keys)) blocks = std::max(blocks, launch.shape.blocks);
  }
  if (blocks == 0) return;
  const size_t bytes = sizeof *key_notes_ * KeyNotes::kPerBlock * blocks;
  key_notes_ = reinterpret_cast<int*>(arena_->take(bytes, stream));
  check_status(cudaMemsetAsync(key_notes_, 0xFF, bytes, stream.handle()), "clearing a plan's memory");
}

void Schedules::adopt(const core::CheckedBatch& batch, const CudaStream& stream) {
  planner_.batch = upload(batch, uploads_, *arena_, stream);
}

void Schedules::plan(const core::CheckedBatch& batch, const CudaStream& stream) {
  const size_t requests = batch.view.requests;
  size_t workers = 0, programs = 0;
  for (const Launch& launch : launches_) {
    for (const Program& program : launch.programs()) workers += program.tiling.workers();
    programs += launch.programs().size();
  }
  // No two schedules share a list, as they may see different lengths while another stream writes those.
  planner_.lists_batch = launches_.front().is_mixed();
  const size_t lists = programs + (planner_.lists_batch ? 1 : 0);
  auto* block_plans =
      reinterpret_cast<BlockPlan*>(block_plan_memory_.reserve(workers * sizeof(BlockPlan), *arena_, stream));
  const size_t sums = programs * (requests + 1), spans = batch.view.spans.begins.size;
  auto* list = reinterpret_cast<core::Request*>(request_memory_.reserve(lists * requests * sizeof(core::Request) +
                                                                            programs * spans * sizeof(core::KeyRange) +
                                                                            sums * (sizeof(int64_t) + sizeof(uint32_t)),
                                                                        *arena_, stream));
  adopt(batch, stream);
  auto* cost_before = reinterpret_cast<int64_t*>(list + lists * requests);
  auto* span_copies = reinterpret_cast<core::KeyRange*>(cost_before + sums);
  auto* entries_before = reinterpret_cast<uint32_t*>(span_copies + programs * spans);
  planner_.batch_requests = list;
  if (planner_.lists_batch) list += requests;
  schedules_.clear();
  const auto add = [&](const Program& program, Role role) {
    schedules_.push_back({program.tiling, role, list, cost_before, entries_before, block_plans, span_copies});
    span_copies += spans;
    list += requests;
    cost_before += requests + 1;
    entries_before += requests + 1;
    block_plans += program.tiling.workers();
  };
  for (const Launch& launch : launches_) {
    add(launch.all_programs[0], launch.is_mixed() ? Role::kPrefill : Role::kWhole);
    if (launch.is_mixed()) add(launch.all_programs[1], Role::kDecode);
  }
  // Only a tuning table brings more schedules than one launch makes.
  for (size_t first = 0; first < programs; first += kMaxSchedules) {
    const int count = static_cast<int>(std::min<size_t>(programs - first, kMaxSchedules));
    std::copy_n(&schedules_[first], count, planner_.schedules);
    stream.launch(planner_kernel(), {count, kPlannerThreads, 0}, {&planner_});
  }
}

std::span<const PlannerParams::Schedule> Schedules::schedules_of(size_t index) const {
  size_t first = 0;
  for (const Launch& earlier : std::span(launches_).first(index)) first += earlier.programs().size();
  return std::span(schedules_).subspan(first, launches_[index].programs().size());
}

void Schedules::run(size_t index, const Call& call, const CudaStream& stream, Sequence sequence,
                    void* other_scratch) const {
  const Launch& launch = launches_[index];
  const core::Problem& problem = call.problem;
  if (const core::TraceView& trace = problem.trace) {
    check_status(cudaMemsetAsync(trace.words, 0, trace.size * sizeof *trace.words, stream.handle()),
                 "clearing a trace");
  }
  void* scratch = has_own_scratch_ || problem.stand_ins.scratch == nullptr ? scratch_ : problem.stand_ins.scratch;
  const Instance& instance = launch.instance_for(problem);
  AttentionParams params = params_for(call, instance, planner_.batch, *device_);
  params.stores_new_rows = launch.stores_new_rows(call);
  if (!params.stores_new_rows) store_new_rows(call.chores.new_rows, stream);
  params.partials.slots = static_cast<float*>(other_scratch != nullptr ? other_scratch : scratch);
  params.counters = device_->counters_for(sequence, stream.handle());
  const auto set_program = [&](AttentionParams& own, size_t nth) {
    const Program& program = launch.all_programs.at(nth);
    own.block_plans = schedules_.empty() ? nullptr : schedules_of(index)[nth].block_plans;
    if (program.notes_keys)
      own.key_notes = key_notes_for(call, key_notes_, core::ceil_div(launch.shape.blocks, launch.gpu.sms));
    own.math_warps = program.math_warps;
    own.tiling = program.tiling;
    own.partials.slot_floats = program.slot_floats;
  };
  set_program(params, 0);
  if (schedules_.empty()) params.plan_cache = plan_cache_for(*device_, params, instance.function);
  if (!launch.is_mixed()) return launch.kernel->start({stream, instance, launch.shape, call, params});
  // Its scratch and counters follow the first one's.
  AttentionParams second = params;
  set_program(second, 1);
  second.partials.slots += launch.all_programs[0].scratch_bytes() / sizeof(float);
  second.counters.first = CounterSet::kPerSm * device_->limits().sms;
  launch.kernel->start({stream, instance, launch.shape, call, params, &second});
}

}  // namespace rapt::gpu
