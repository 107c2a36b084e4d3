// The planner on the device: one block per schedule.
#include <cub/block/block_scan.cuh>

#include "cuda/kernel_table.h"

namespace rapt::gpu {
namespace {

struct Sums {
  int64_t cost;
  int64_t tiles;
  int64_t entries;
  int most_keys;

  __device__ Sums operator+(const Sums& other) const {
    return {cost + other.cost, tiles + other.tiles, entries + other.entries, max(most_keys, other.most_keys)};
  }
};

__global__ void __launch_bounds__(kPlannerThreads) plan(const __grid_constant__ PlannerParams params) {
  using Scan = cub::BlockScan<Sums, kPlannerThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ typename Scan::TempStorage scan_space;
  __shared__ core::Cut cuts[kPlannerThreads];
  const core::BatchView& batch = params.batch;
  const auto& [tiling, cost_before, entries_before, assignments] = params.schedules[blockIdx.x];
  const int thread = threadIdx.x;

  Sums total{};
  for (int index = thread; index - thread <= batch.requests; index += kPlannerThreads) {
    Sums own{};
    if (index < batch.requests) {
      // Every block writes the same requests, and so needs nothing from the others.
      const core::Request request = params.requests[index] = core::resolve_request(batch, index);
      own = {core::cost_of_request(tiling, batch.lookup, request), tiling.tiles(request),
             core::queue_entries(tiling, request), core::most_keys(tiling, batch.lookup, request)};
    }
    Sums before, sum;
    Scan(scan_space)
        .ExclusiveScan(
            own, before, total, [](const Sums& a, const Sums& b) { return a + b; }, sum);
    if (index <= batch.requests) cost_before[index] = before.cost, entries_before[index] = before.entries;
    total = total + sum;
    __syncthreads();
  }

  const core::CostedBatch costed{params.requests, cost_before, batch.requests};
  if (core::prefers_queue(tiling, total.cost, total.entries, total.most_keys)) {
    for (int part = thread; part < tiling.parts; part += kPlannerThreads) {
      assignments[part] = {batch.lookup,
                           params.requests,
                           entries_before,
                           core::find_queued_part(tiling, costed, entries_before, part),
                           static_cast<uint32_t>(total.entries),
                           batch.requests};
    }
  } else {
    const core::Division division = core::divide(tiling, total.cost, tiling.rounds * total.tiles);
    for (int part = thread; part - thread < tiling.parts; part += kPlannerThreads - 1) {
      if (part <= tiling.parts) cuts[thread] = core::find_cut(tiling, batch.lookup, costed, division, part);
      __syncthreads();
      if (part < tiling.parts && thread + 1 < kPlannerThreads) {
        assignments[part] = {batch.lookup, params.requests, nullptr,
                             core::make_part(costed, cuts[thread], cuts[thread + 1])};
      }
      __syncthreads();
    }
  }
  __threadfence();  // see read_assignment
}

}  // namespace

const void* planner_kernel() { return reinterpret_cast<const void*>(plan); }

}  // namespace rapt::gpu
