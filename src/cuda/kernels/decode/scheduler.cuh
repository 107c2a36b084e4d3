// The decode program's scheduler warp: it finds the items that the plan lacks, and where each row's result goes.
#pragma once

#include "cuda/common/epilogue.cuh"
#include "cuda/common/key_lists.cuh"
#include "cuda/common/padding.cuh"
#include "cuda/common/pipeline.cuh"
#include "cuda/common/rows.cuh"
#include "cuda/common/scheduler.cuh"
#include "cuda/common/trace.cuh"
#include "cuda/kernels/decode/config.h"
#include "cuda/kernels/decode/key_notes.cuh"
#include "cuda/ptx/copy.cuh"

namespace rapt::gpu::decode {

struct Job {
  RowDestination rows[kTileRows];
  core::WorkItem item;

  __device__ bool is_end() const { return item.tokens == 0; }
  __device__ void mark_as_end() { item.tokens = 0; }
};

struct Control {
  SchedulerState scheduler;  // stays at the first item
  PlannedSecond second;      // likewise
  PlannedSecond later;       // begins as that, and goes on
  JobPipeline<Job, 4> jobs;
  Counters counters;
  Tracer tracer;
  long long start_clock;
  uint32_t listed[kMaxMathWarps][kStagesPerWarp];  // with lists: a stage's places that have a key
};
static_assert(sizeof(Control) <= kControlBytes && kControlBytes % 128 == 0);

// Under load a trip to DRAM takes over a microsecond, which the math warps should not wait for at every item.
template <bool kHasLists>
__device__ __forceinline__ void prefetch_inputs(const AttentionParams& params, const core::Lookup& lookup,
                                                const core::WorkItem& item) {
  const int page = lookup.page_size.quotient(item.keys.begin) + 8 * lane_index();
  if (!kHasLists && lookup.page_ids && page * lookup.page_size.value < min(item.keys.end, item.request.cached_count))
    ptx::prefetch_l2(lookup.page_ids.address(item.request.page_begin + int64_t{page} * lookup.page_ids.stride));
#pragma unroll 1
  for (int row = lane_index(); row < item.rows(); row += kWarpSize)
    ptx::prefetch_bytes(RowIndex::of(params.tiling, item, row).in(params.problem.q, item),
                        params.problem.dims.head_dim << !core::is_fp8(params.problem.dims.dtype));
}

// An entry may lead to any of the request's page ids.
__device__ __forceinline__ void prefetch_lists(const AttentionParams& params, const core::Lookup& lookup,
                                               const core::WorkItem& item) {
  constexpr int kLineIds = ptx::kLineBytes / sizeof(int), kLines = 2 * kWarpSize;
  const int pages =
      lookup.page_ids && !item.request.fault ? lookup.page_size.quotient_up(item.request.cached_count) : 0;
#pragma unroll 1
  for (int line = lane_index(); line < kLines; line += kWarpSize) {
    Lists<false>(params, lookup, item).prefetch_line(line);
    if (line * kLineIds < pages)
      ptx::prefetch_l2(
          lookup.page_ids.address(item.request.page_begin + int64_t{line * kLineIds} * lookup.page_ids.stride));
  }
}

// Nor should the walk wait for each request.
__device__ __forceinline__ void prefetch_requests(const Assignment& assignment, const core::Walk& walk) {
  const int index = walk.loaded + 1 + lane_index();
  if (assignment.requests != nullptr && index <= min(assignment.part.end.request, assignment.request_count - 1))
    ptx::prefetch_l2(assignment.requests + index);
}

// A lane for each row.
__device__ __forceinline__ void find_destinations(const AttentionParams& params, const core::WorkItem& item, float unit,
                                                  Job& job) {
  const core::Problem& problem = params.problem;
  if (lane_index() >= item.rows()) return;
  const auto [token, head] = RowIndex::of(params.tiling, item, lane_index());
  const int row = item.request.q_begin + token;
  job.rows[lane_index()] = {problem.out.rows.row(row, head),
                            problem.out.lse != nullptr ? &problem.out.lse_at(row, head) : nullptr,
                            core::RowEnding::of(problem.score, item.request, token, head),
                            unit * problem.cached.v_scale.at(item.request.index, item.kv_head)};
  if (lane_index() == 0) touch_destinations(params, item);
}

__device__ __forceinline__ bool walk_on(const AttentionParams& params, Control& control, int worker, bool is_at_first) {
  const SchedulerState& scheduler = control.scheduler;
  core::Walk& walk = control.later.walk;
  __syncwarp();  // other lanes have looked at it
  if (is_at_first && lane_index() == 0) copy_words(walk, scheduler.walk);
  const bool has_item = __any_sync(kAllLanes, lane_index() == 0 && advance(params, scheduler.assignment, worker, walk));
  __syncwarp();
  return has_item;
}

__device__ __forceinline__ void init(const AttentionParams& params, Control& control, int worker) {
  const uint64_t word = fetch_second_item(params, worker);
  if (lane_index() == 0) {
    control.jobs.init(params.math_warps);
    control.counters.init();
    control.tracer.init();
    control.start_clock = clock64();
  }
  control.second.take(word), control.later.take(word);
}

// The math warps begin the plan's items by themselves, and need their jobs only to store the results.
template <bool kHasLists>
__device__ __forceinline__ void run_scheduler(const AttentionParams& params, char* memory, int worker) {
  Control& control = *reinterpret_cast<Control*>(memory);
  const SchedulerState& scheduler = control.scheduler;
  const core::Lookup& lookup = scheduler.assignment.lookup;
  const bool has_float16_weights = params.problem.dims.kv_dtype != DType::kBFloat16;
  const float unit = has_float16_weights ? kProbabilityUnbias<DType::kFloat16> : 1;
  ptx::griddepcontrol_wait();
  const uint32_t ticket = lane_index() == 0 ? Counters::take_ticket(params) : 0;
  decltype(control.jobs)::Position slot;
  bool has_item = scheduler.has_first_item;
#pragma unroll 1
  for (bool is_first = true;; is_first = false) {
    const core::Walk& walk = is_first ? scheduler.walk : control.later.walk;
    const core::WorkItem& item = walk.item;
    if (has_item) {
      if constexpr (kHasLists) {
        if (!is_first && lane_index() == 0) trim_to_lists(params, lookup, control.later.walk.item);
        __syncwarp();
        prefetch_lists(params, lookup, item);
      }
      if (!is_first) prefetch_inputs<kHasLists>(params, lookup, item);
      prefetch_requests(scheduler.assignment, walk);
      Job& job = control.jobs.acquire(slot);
      find_destinations(params, item, unit, job);
      if (lane_index() < sizeof item / 8)
        reinterpret_cast<uint64_t*>(&job.item)[lane_index()] = reinterpret_cast<const uint64_t*>(&item)[lane_index()];
    }
    const bool is_final = !has_item || item.is_final;
    __syncwarp();
    if (lane_index() == 0) {
      if (has_item) {
        control.jobs.publish(slot);
      } else {
        control.jobs.close(slot);
      }
      if (is_first) control.counters.open(params, ptx::unhoisted_value(ticket));
    }
    if (is_final) break;
    ++slot;
    if (!(is_first && control.second.follows(params, scheduler))) has_item = walk_on(params, control, worker, is_first);
  }
  if (lane_index() == 0) scheduler.report_first_fault(params);
  __syncwarp();
  if (scheduler.has_first_item) {
    note_first_keys(params, lookup, scheduler.walk.item);
  } else {
    drop_key_notes(params.key_notes);
  }
  if (scheduler.assignment.dense_rows < params.problem.q_rows) fill_padding(params, scheduler.assignment);
}

}  // namespace rapt::gpu::decode
