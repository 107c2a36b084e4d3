// Merging finished partial results: a warp per row and head.
#include "core/merge_problem.h"
#include "cuda/common/threads.cuh"
#include "cuda/dispatch/instances.h"

namespace rapt::gpu {
namespace {

__global__ void __launch_bounds__(kRowKernelThreads) merge(const __grid_constant__ core::MergeProblem problem) {
  ptx::griddepcontrol_wait();
  ptx::griddepcontrol_launch_dependents();
  constexpr int64_t kWarps = kRowKernelThreads / kWarpSize;
  for (int64_t index = blockIdx.x * kWarps + threadIdx.x / kWarpSize; index < int64_t{problem.rows} * problem.heads;
       index += gridDim.x * kWarps) {
    const auto row = static_cast<int>(index / problem.heads), head = static_cast<int>(index % problem.heads);
    if (!problem.is_wanted(row)) continue;
    const core::SoftmaxState merged = problem.merged_state(row, head);
    for (int channel = lane_index(); channel < problem.dim; channel += kWarpSize) {
      problem.merge_channel(row, head, merged, channel);
    }
    __syncwarp();
    if (lane_index() == 0) problem.store_lse(row, head, merged);
  }
}

}  // namespace

const void* merge_kernel() { return reinterpret_cast<const void*>(merge); }

}  // namespace rapt::gpu
