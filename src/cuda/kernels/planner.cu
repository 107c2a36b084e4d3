// The planner on the device: one block per schedule. Each reads the index tensors for itself, and may see other values
// than its neighbour if another stream writes them. So a schedule is whole by itself, and has a plan for every block.
#include <cub/block/block_scan.cuh>

#include "core/padding.h"
#include "core/planned_request.h"
#include "cuda/common/code.cuh"
#include "cuda/dispatch/instances.h"

namespace rapt::gpu {
namespace {

struct Sums {
  int64_t cost;
  int64_t tiles;
  int64_t entries;
  int most_keys;
  int requests;
  core::OwnedRows rows;  // of the whole batch, whichever program has them

  __device__ Sums operator+(const Sums& other) const {
    return {cost + other.cost,         tiles + other.tiles, entries + other.entries, max(most_keys, other.most_keys),
            requests + other.requests, rows + other.rows};
  }
};

// Returns the sum over the threads before this one, on top of `total`, which then moves on by the whole block's.
template <class T>
__device__ T sum_before(const T& own, T& total) {
  using Scan = cub::BlockScan<T, kPlannerThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ typename Scan::TempStorage space;
  T before, sum;
  Scan(space).ExclusiveScan(
      own, before, total, [](const T& a, const T& b) { return a + b; }, sum);
  total = total + sum;
  __syncthreads();
  return before;
}

// By whole warps, whose first lanes have the plans of consecutive workers. Those cross through shared memory, since a
// store to 32 lines takes 32 turns. In whole words, padding too, as fetch_plan_word reads them.
__device__ void store(BlockPlan* own, const BlockPlan& plan, bool has_plan) {
  constexpr int kWords = sizeof plan / sizeof(uint4), kRun = ptx::kLineBytes / sizeof(uint4);
  __shared__ uint4 all_runs[kPlannerThreads][kRun + 1];
  const int lane = ptx::lane_index(), plans = __popc(__ballot_sync(~0U, has_plan));
  if (plans == 0) return;
  auto* runs = all_runs + (threadIdx.x - lane);
  uint4 words[kWords];
  memcpy(words, &plan, sizeof words);
#pragma unroll
  for (int first = 0; first < kWords; first += kRun) {
#pragma unroll
    for (int word = first; word < core::lesser(first + kRun, kWords); ++word) runs[lane][word - first] = words[word];
    __syncwarp();
#pragma unroll 4
    for (int nth = lane / kRun; nth < plans && first + lane % kRun < kWords; nth += kWarpSize / kRun)
      __stcg(reinterpret_cast<uint4*>(own - lane + nth) + first + lane % kRun, runs[nth][lane % kRun]);
    __syncwarp();
  }
}

__device__ BlockPlan walk_ahead(const Assignment& assignment, const core::Tiling& tiling, int group, int worker) {
  const auto advance = [&](core::Walk& walk, auto report) {
    return walk.advance(core::Extents::unbounded(group), tiling, assignment.lookup, assignment.requests,
                        assignment.part, worker, report);
  };
  BlockPlan plan{{assignment}};
  auto& [start, second] = plan;
  start.walk.start(assignment.part);
  start.has_first_item = advance(start.walk, [&](core::Fault fault) { plan.start.first_fault = fault; });
  if (!start.has_first_item || start.walk.item.is_final) return plan;
  second.walk = start.walk;
  second.is_known = advance(second.walk, [](core::Fault) {}) && second.walk.loaded <= assignment.part.begin.request + 1;
  return plan;
}

// The blocks of both programs work this out, each for itself.
__device__ int count_prefill_workers(const core::Mix& mix, const core::BatchView& batch, core::KeyRange* spans) {
  core::MixLoad own{}, total{};
  for (int index = threadIdx.x; index < batch.requests; index += kPlannerThreads) {
    own = own + mix.load_of(core::resolve_in_planner(batch, index, spans));
  }
  sum_before(own, total);
  return mix.prefill_workers(total);
}

__global__ void __launch_bounds__(kPlannerThreads) plan(const __grid_constant__ PlannerParams params) {
  __shared__ core::Cut cuts[kPlannerThreads];
  prefetch_code();
  const core::BatchView& batch = params.batch;
  const PlannerParams::Schedule& schedule = params.schedules[blockIdx.x];
  const auto& [full_tiling, role, requests, cost_before, entries_before, block_plans, spans] = schedule;
  const int thread = threadIdx.x;

  core::Tiling tiling = full_tiling;
  if (role != Role::kWhole) {
    const int prefill_workers = count_prefill_workers(params.mix, batch, spans);
    tiling.parts = role == Role::kPrefill ? prefill_workers : tiling.parts - prefill_workers / tiling.team;
    tiling.splitting_parts = min(tiling.splitting_parts, tiling.parts);
  }
  for (int worker = tiling.workers() + thread; worker - thread < full_tiling.workers(); worker += kPlannerThreads)
    store(block_plans + worker, {{{.dense_rows = INT32_MAX}}}, worker < full_tiling.workers());
  if (tiling.parts == 0) return __threadfence();
  const bool takes_all = tiling.parts == full_tiling.parts;

  Sums total{};
  for (int index = thread; index - thread <= batch.requests; index += kPlannerThreads) {
    const core::Request request =
        index < batch.requests ? core::resolve_in_planner(batch, index, spans) : core::Request{};
    Sums own{};
    if (index < batch.requests && (takes_all || params.mix.is_decode(request) == (role == Role::kDecode))) {
      own = {core::cost_of_request(tiling, request), tiling.tiles(request), core::queue_entries(tiling, request),
             core::most_keys(tiling, request), 1};
    }
    own.rows = core::OwnedRows::of(request);
    const Sums before = sum_before(own, total);
    if (own.requests > 0) requests[before.requests] = request;
    if (index < batch.requests && params.lists_batch) params.batch_requests[index] = request;
    if (own.requests > 0 || index == batch.requests)
      cost_before[before.requests] = before.cost, entries_before[before.requests] = before.entries;
  }
  __syncthreads();

  const core::CostedBatch costed{requests, cost_before, total.requests};
  const bool is_queued = core::prefers_queue(tiling, total.cost, total.entries, total.most_keys);
  const bool are_alike = !__syncthreads_or(costed.has_outlier(thread, kPlannerThreads));
  const core::Division division = core::divide(tiling, total.cost, tiling.rounds * total.tiles, are_alike);
  // A round has a worker for each thread, and their parts have one more cut than that at most.
  const int round_parts = tiling.by_team.quotient(kPlannerThreads - 1);
  for (int first_part = 0; first_part < tiling.parts; first_part += round_parts) {
    if (!is_queued && thread <= round_parts && first_part + thread <= tiling.parts)
      cuts[thread] = core::find_cut(tiling, costed, division, first_part + thread);
    __syncthreads();
    const int nth = tiling.by_team.quotient(thread), worker = first_part * tiling.team + thread;
    const bool has_worker = nth < round_parts && worker < tiling.workers();
    BlockPlan plan{};
    if (has_worker) {
      const core::Part part = is_queued ? core::find_queued_part(tiling, costed, entries_before, worker)
                                        : core::make_part(costed, cuts[nth], cuts[nth + 1]);
      const Assignment assignment{.lookup = batch.lookup,
                                  .batch_requests = params.batch_requests,
                                  .batch_size = batch.requests,
                                  .requests = costed.requests,
                                  .entries_before = entries_before,
                                  .part = part,
                                  .workers = tiling.workers(),
                                  .request_count = total.requests,
                                  .queue_entries = is_queued ? static_cast<uint32_t>(total.entries) : 0,
                                  .dense_rows = total.rows.dense_rows()};
      plan = walk_ahead(assignment, full_tiling, params.group, worker);
    }
    store(block_plans + worker, plan, has_worker);
    __syncthreads();
  }
  __threadfence();  // see fetch_plan_word
}

}  // namespace

const void* planner_kernel() { return reinterpret_cast<const void*>(plan); }

}  // namespace rapt::gpu
