// Cache append: a warp per row and KV head.
#include "core/append_problem.h"
#include "cuda/common/faults.cuh"
#include "cuda/common/threads.cuh"
#include "cuda/dispatch/instances.h"

namespace rapt::gpu {
namespace {

__device__ void write_row(const core::AppendProblem& problem, const core::AppendSide& side, int row, int head,
                          core::KeyPlace place) {
  const char* from = side.from.row(row, head);
  char* to = side.to.row(place, head);
  const int bytes = side.dim * core::size_of(problem.to_dtype);
  if (problem.copies_bits(side) &&
      (reinterpret_cast<uintptr_t>(from) | reinterpret_cast<uintptr_t>(to) | bytes) % 16 == 0) {
    for (int chunk = lane_index(); chunk < bytes / 16; chunk += kWarpSize) {
      reinterpret_cast<uint4*>(to)[chunk] = reinterpret_cast<const uint4*>(from)[chunk];
    }
    return;
  }
  const float scale = side.scale.at(0, head);
  for (int channel = lane_index(); channel < side.dim; channel += kWarpSize) {
    core::append_element(problem, side, from, to, channel, scale);
  }
}

__global__ void __launch_bounds__(kRowKernelThreads)
    append(const __grid_constant__ core::AppendProblem problem, FaultSlot* fault_slot) {
  ptx::griddepcontrol_wait();
  ptx::griddepcontrol_launch_dependents();
  for_each_row_and_head(problem.rows, problem.heads, [&](int row, int head) {
    const core::Destination destination = core::find_destination(problem, row);
    if (destination.fault && head == 0 && lane_index() == 0) report(fault_slot, destination.fault);
    if (!destination.is_written) return;
    write_row(problem, problem.k, row, head, destination.place);
    write_row(problem, problem.v, row, head, destination.place);
  });
}

}  // namespace

const void* append_kernel() { return reinterpret_cast<const void*>(append); }

}  // namespace rapt::gpu
