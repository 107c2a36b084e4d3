// Decode: few packed rows per KV head, so the time is that of reading the keys.
//
// Warps      4 or 8 math warps, 2 or 3 loaders and a scheduler, in that order. No role ever waits for a later item.
// Registers  128 up to head dim 128, so that a block of the next launch fits beside this one; else 168.
// Memory     see layout.h. With 4 math warps and head dim 128: 1 KB of control, 16 KB for merging, a 96 KB ring.
//
// Barrier      arrivals               from                              awaited by
// job full     1                      the scheduler                     all other warps
// job empty    one per other warp     those warps                       the scheduler
// stage full   32                     a loader's lanes, as copies land  the math warps that read the stage
// stage empty  one per math warp      those readers, in equal shares    the same loader
#pragma once

#include "cuda/kernels/decode/math.cuh"
#include "cuda/parts/assignment.cuh"

namespace rapt::gpu::decode {

// The scheduler runs ahead of the other warps, so their first loads for a job hit L2.
template <class C>
__device__ __forceinline__ void prefetch_job(const core::Problem& problem, const core::Lookup& lookup,
                                             const core::Item& item) {
  constexpr int kLines = C::kDim * 2 / 128;
#pragma unroll 1
  for (int line = lane_index(); line < item.rows() * kLines; line += kWarpSize) {
    ptx::prefetch_line(RowIndex::of(item, line / kLines).in(problem.q, item) + 128 * (line % kLines));
  }
  const core::IndexArray& ids = lookup.page_ids;
  const int page = lookup.page_size.quotient(item.keys.begin) + 8 * lane_index();
  if (ids && item.keys.size() > 0 && page <= lookup.page_size.quotient(item.keys.end - 1)) {
    const int64_t offset = item.request.page_begin + int64_t{page} * ids.stride;
    ptx::prefetch_line(static_cast<const char*>(ids.data) + offset * (ids.wide ? 8 : 4));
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
  if (lane_index() == 0) control.lookup = assignment.lookup;
  __syncwarp();

  RingPosition slot{};
  RingPosition stage{};
  walk_items(params, assignment, worker, [&](const core::Item& item) {
    const int steps = core::ceil_div(item.keys.size(), C::kStepKeys);
    control.jobs.push(slot, {item, stage, steps});
    prefetch_job<C>(params.problem, assignment.lookup, item);
    stage = stage.far_ahead(steps, params.decode.stages);
  });
  control.jobs.push(slot, {.steps = -1});
  if (ptx::timed_out()) report(params.fault_word, core::Fault::of(core::FaultKind::kTimeOut, worker, 0));
}

// Runs one worker's part on `params.decode.threads()` threads, of which this is number `thread`.
template <class C>
__device__ __forceinline__ void run(const AttentionParams& params, int worker, char* memory, int thread) {
  const DecodeGeometry& geometry = params.decode;
  const Shared<C> shared{memory, geometry.math_warps};
  const int warp = __shfl_sync(kAllLanes, thread / kWarpSize, 0);
  const int job_readers = geometry.math_warps + geometry.loader_warps;
  if (thread < geometry.stages) shared.control().stages.init_stage(thread, kWarpSize, geometry.math_warps);
  if (thread < JobQueue::kDepth) shared.control().jobs.init(thread, job_readers);
  Threads<kDecodeStart>{thread, geometry.threads()}.sync();

  if (warp < geometry.math_warps) {
    run_math(params, shared, warp);
  } else if (warp < job_readers) {
    run_loader(params, shared, warp - geometry.math_warps);
  } else {
    run_scheduler(params, shared, worker);
  }
}

template <DType kCache, int kDim>
__global__ void __maxnreg__(kDim <= 128 ? 128 : 168) kernel(const __grid_constant__ AttentionParams params) {
  extern __shared__ __align__(128) char memory[];
  run<Config<kCache, kDim>>(params, blockIdx.x, memory, threadIdx.x);
}

}  // namespace rapt::gpu::decode
