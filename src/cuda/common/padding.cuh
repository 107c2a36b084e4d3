// Filling the results of rows that belong to no request.
#pragma once

#include "core/padding.h"
#include "cuda/common/threads.cuh"

namespace rapt::gpu {

// A request with faulty offsets has no rows.
__device__ __forceinline__ core::Slice query_rows(const core::BatchView& batch, const core::Request* stored,
                                                  int index) {
  if (stored != nullptr) return {__ldcg(&stored[index].q_begin), __ldcg(&stored[index].q_count), {}};
  return core::resolve_slice(batch.queries, core::fetch_slice(batch.queries, index), index, 1,
                             core::FaultKind::kQueryOffsets, core::FaultKind::kQueryLength);
}

// By one warp of every block. Each finds all gaps, and of their rows takes one in `blocks`.
__device__ __forceinline__ void fill_padding(const AttentionParams& all_params, const Assignment& assignment) {
  const AttentionParams& params = ptx::unhoisted(all_params);
  const core::Problem& problem = params.problem;
  const bool is_wanted = problem.out.fills_out_padding || problem.out.fills_lse_padding;
  if (__builtin_expect(!is_wanted || assignment.dense_rows >= problem.q_rows, true)) return;
  __syncwarp();
  ptx::griddepcontrol_wait();
  const bool is_planned = params.block_plans != nullptr;
  const int requests = is_planned ? assignment.batch_size : params.batch.requests;
  const int block = ptx::block_index(), blocks = ptx::block_count();
  const auto rows_of = [&](int index) {
    return query_rows(params.batch, is_planned ? assignment.batch_requests : nullptr, index);
  };
  const auto is_owned = [&](int row) {
    bool is_found = false;
#pragma unroll 1
    for (int index = lane_index(); index < requests; index += kWarpSize) {
      const core::Slice rows = rows_of(index);
      is_found |= rows.begin <= row && row < rows.begin + rows.count;
    }
    return __any_sync(kAllLanes, is_found);
  };
  // Where there is no gap before it, only the tail is left.
  int covered = max(assignment.dense_rows, 0);
#pragma unroll 1
  for (int first = covered > 0 ? requests : 0; first <= requests; first += kWarpSize) {
    const int index = first + lane_index();
    core::Slice rows{problem.q_rows, index == requests, {}};
    if (index < requests) rows = rows_of(index);
    const int own_begin = static_cast<int>(rows.begin);
#pragma unroll 1
    for (uint32_t lanes = __ballot_sync(kAllLanes, rows.count > 0); lanes != 0; lanes &= lanes - 1) {
      const int lane = __ffs(lanes) - 1;
      const int begin = min(__shfl_sync(kAllLanes, own_begin, lane), problem.q_rows);
      if (begin > covered) {
#pragma unroll 1
        for (int row = covered + (block + blocks - covered % blocks) % blocks; row < begin; row += blocks) {
          if (assignment.dense_rows >= 0 || !is_owned(row))
            core::fill_padding_row(problem, row, lane_index(), kWarpSize);
        }
      }
      covered = max(covered, begin + __shfl_sync(kAllLanes, rows.count, lane));
    }
  }
}

}  // namespace rapt::gpu
