// Decode: few packed rows per KV head, so the time is that of reading the keys.
//
// Warps      4 or 8 math warps, 2 or 3 loaders and a scheduler, in that order. No role ever waits for a later item.
// Registers  128 up to head dim 128, so that a block of the next launch fits beside this one; else 168.
// Memory     see layout.h. With 4 math warps and head dim 128: 17 KB for merging, 9 KB for Q and a 64 KB ring.
//
// Barrier      arrivals               from                              awaited by
// job full     1                      the scheduler                     all other warps
// job empty    one per other warp     those warps                       the scheduler
// Q full       32                     the scheduler, as copies land     the math warps
// Q empty      one per math warp      those warps                       the scheduler
// stage full   32                     a loader's lanes, as copies land  the math warps that read the stage
// stage empty  one per math warp      those readers, in equal shares    the same loader
// marked       one per math warp      those warps, as a piece begins    the scheduler
// finished     one per math warp      those warps, after their last job a scheduler lane, to know when to give up
// settled      1                      that lane                         the math warps, before they merge
#pragma once

#include "cuda/kernels/decode/loader.cuh"
#include "cuda/kernels/decode/math.cuh"
#include "cuda/parts/padding.cuh"

namespace rapt::gpu::decode {

// Under load a global read takes over a microsecond, which the math warps should not wait for at every job.
template <class C>
__device__ __forceinline__ void load_queries(const core::Problem& problem, const core::Item& item, Shared<C> shared,
                                             RingPosition at) {
  constexpr int kLanesPerRow = 4;
  const int own_byte = lane_index() % kLanesPerRow * 16;
  shared.control().queries.wait_until_empty(at);
#pragma unroll 1
  for (int first_row = 0; first_row < item.rows(); first_row += kWarpSize / kLanesPerRow) {
    const int row = first_row + lane_index() / kLanesPerRow;
    const char* from = RowIndex::of(item, row).in(problem.q, item) + own_byte;
    const uint32_t to = ptx::shared_address(shared.query(row)) + own_byte;
    ptx::prefetch_line(from + own_byte / 16 * (C::kDim / 2 - 16));
    ptx::wait_for_previous_kernel();
#pragma unroll
    for (int byte = 0; byte < 2 * C::kDim; byte += 16 * kLanesPerRow) ptx::copy_16(to + byte, from + byte, true);
  }
  shared.control().queries.publish_after_copies(at);
}

// The scheduler runs ahead of the loaders, so their first page ids for a job come from L2.
__device__ __forceinline__ void prefetch_page_ids(const core::Lookup& lookup, const core::Item& item) {
  const core::IndexArray& ids = lookup.page_ids;
  const int page = lookup.page_size.quotient(item.keys.begin) + 8 * lane_index();
  if (ids && item.keys.size() > 0 && page <= lookup.page_size.quotient(item.keys.end - 1)) {
    const int64_t offset = item.request.page_begin + int64_t{page} * ids.stride;
    ptx::prefetch_line(ids.address(offset));
  }
}

template <class C>
__device__ __forceinline__ void run_scheduler(const AttentionParams& params, Shared<C> shared, int worker) {
  struct Space {
    Assignment assignment;
    PlanningSpace planning;
  };
  static_assert(sizeof(Space) <= 8 * C::layout().stage_bytes());
  // The ring is free until the first job is out.
  Space& space = *reinterpret_cast<Space*>(shared.ring());
  fetch_assignment(params, worker, space.planning, space.assignment);
  const Assignment assignment = space.assignment;
  Control& control = shared.control();
  if (lane_index() == 0)
    control.lookup = assignment.lookup, control.has_few_workers = assignment.workers <= params.decode.few_workers;
  __syncwarp();

  typename decltype(control.jobs)::Position slot;
  RingPosition stage{};
  RingPosition queries{};
  core::Walk walk;
  walk_items(params, assignment, worker, walk, [&](const core::Item& item) {
    const int steps = core::ceil_div(item.keys.size(), C::kStepKeys);
    if (lane_index() == 0) control.jobs.push(slot, [&](Job& job) { job = {item, stage, steps}; });
    __syncwarp();
    prefetch_page_ids(assignment.lookup, item);
    load_queries(params.problem, item, shared, queries);
    if (lane_index() == 0 && is_merged_at_end(params, item)) control.splits.add(item);
    queries.advance(1, 1);
    stage = stage.far_ahead(steps, params.decode.stages);
  });
  if (lane_index() == 0) control.jobs.close(slot);
  control.splits.settle(params.partials);
  fill_padding(params, assignment);
  ptx::wait_for_copies();
}

// Runs one worker's part on `params.decode.threads()` threads, of which this is number `thread`.
template <class C>
__device__ __forceinline__ void run(const AttentionParams& params, int worker, char* memory, int thread) {
  const DecodeGeometry& geometry = params.decode;
  const Shared<C> shared{memory, geometry.math_warps};
  const int warp = __shfl_sync(kAllLanes, thread / kWarpSize, 0);
  const int job_readers = geometry.math_warps + geometry.loader_warps;
  if (thread < geometry.stages) shared.control().stages.init_stage(thread, kWarpSize, geometry.math_warps);
  if (thread == kWarpSize) shared.control().jobs.init(job_readers), shared.control().tracer.init();
  if (thread == 0) shared.control().queries.init_stage(0, kWarpSize, geometry.math_warps);
  if (thread == 2 * kWarpSize) shared.control().splits.init(geometry.math_warps, geometry.math_warps);
  Threads<kDecodeStart>{thread, geometry.threads()}.sync();

  if (warp < geometry.math_warps) {
    run_math(params, shared, warp);
  } else if (warp < job_readers) {
    Loader<C>(params, shared, warp - geometry.math_warps).run();
  } else {
    run_scheduler(params, shared, worker);
  }
  if (ptx::timed_out()) report(params.fault_slot, core::Fault::of(core::FaultKind::kTimeOut, worker, 0));
}

template <DType kCache, int kDim>
__global__ void __maxnreg__(kDim <= 128 ? 128 : 168) kernel(const __grid_constant__ AttentionParams params) {
  extern __shared__ __align__(128) char memory[];
  const int worker = params.decode.shares_sm ? idle_workers_first() : blockIdx.x;
  if (threadIdx.x < params.decode.threads()) run<Config<kCache, kDim>>(params, worker, memory, threadIdx.x);
}

}  // namespace rapt::gpu::decode
