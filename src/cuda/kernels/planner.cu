// The planner on the device: one block per schedule.
#include <cub/block/block_reduce.cuh>
#include <cub/block/block_scan.cuh>

#include "cuda/kernel_table.h"

namespace rapt::gpu {
namespace {

__global__ void __launch_bounds__(kPlannerThreads) plan(const __grid_constant__ PlannerParams params) {
  using Scan = cub::BlockScan<int64_t, kPlannerThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  using Reduce = cub::BlockReduce<int64_t, kPlannerThreads>;
  __shared__ typename Scan::TempStorage scan_space;
  __shared__ typename Reduce::TempStorage reduce_space;
  __shared__ core::Division division;
  __shared__ core::Cut cuts[kPlannerThreads];
  const core::BatchView& batch = params.batch;
  const auto& [tiling, cost_before, assignments] = params.schedules[blockIdx.x];
  const int thread = threadIdx.x;

  int64_t total = 0;
  int64_t tiles = 0;
  for (int index = thread; index - thread < batch.requests; index += kPlannerThreads) {
    int64_t cost = 0;
    if (index < batch.requests) {
      // Every block writes the same requests, and so needs nothing from the others.
      const core::Request request = params.requests[index] = core::resolve_request(batch, index);
      cost = core::cost_of_request(tiling, batch.lookup, request);
      tiles += tiling.tiles(request);
    }
    int64_t before, sum;
    Scan(scan_space).ExclusiveSum(cost, before, sum);
    if (index < batch.requests) cost_before[index] = total + before;
    total += sum;
    __syncthreads();
  }
  tiles = Reduce(reduce_space).Sum(tiles);
  if (thread == 0) {
    cost_before[batch.requests] = total;
    division = core::divide(tiling, total, tiling.rounds * tiles);
  }

  const core::CostedBatch costed{params.requests, cost_before, batch.requests};
  for (int part = thread; part - thread < tiling.parts; part += kPlannerThreads - 1) {
    __syncthreads();
    if (part <= tiling.parts) cuts[thread] = core::find_cut(tiling, batch.lookup, costed, division, part);
    __syncthreads();
    if (part < tiling.parts && thread + 1 < kPlannerThreads) {
      assignments[part] = {batch.lookup, params.requests, core::make_part(costed, cuts[thread], cuts[thread + 1])};
    }
  }
  __threadfence();  // see fetch_assignment
}

}  // namespace

const void* planner_kernel() { return reinterpret_cast<const void*>(plan); }

}  // namespace rapt::gpu
