#include "cuda/dispatch/row_kernels.h"

#include "cuda/dispatch/instances.h"
#include "cuda/dispatch/rotation_grid.h"

namespace rapt::gpu {
namespace {

// For a kernel whose blocks each keep their share of a row, and walk the rows.
int blocks_for_rows(const CudaStream& stream, int rows, int blocks_per_row) {
  return core::clamped(rows, 1, core::ceil_div(32 * stream.device().limits().sms, blocks_per_row)) * blocks_per_row;
}

void rotate(const core::RotationProblem& problem, const CudaStream& stream, const FaultSlot* fault_slot) {
  const RotationGrid grid = RotationGrid::of(problem);
  const int blocks = blocks_for_rows(stream, problem.rows, grid.blocks_per_row);
  stream.launch_with_pdl(rotation_kernel(grid, problem.dtype), {blocks, kRowKernelThreads, 0},
                         {&problem, &grid, &fault_slot});
}

void append(const core::AppendProblem& problem, const CudaStream& stream, const FaultSlot* fault_slot) {
  AppendRuns runs{.channels = 16 / core::size_of(problem.from_dtype)};
  runs.of_keys = core::ceil_div(problem.k.dim, runs.channels);
  runs.of_head = std::max(runs.of_keys + core::ceil_div(problem.v.dim, runs.channels), 1);
  runs.blocks_per_row = core::ceil_div(problem.heads * runs.of_head, kRowKernelThreads);
  const int blocks = blocks_for_rows(stream, problem.placing.rows, runs.blocks_per_row);
  stream.launch_with_pdl(append_kernel(), {blocks, kRowKernelThreads, 0}, {&problem, &runs, &fault_slot});
}

void pack(const core::PackingProblem& problem, const CudaStream& stream, const FaultSlot* fault_slot) {
  const int blocks = blocks_for_rows(stream, problem.placing.rows, 1);
  stream.launch_with_pdl(packing_kernel(), {blocks, kPackingThreads, 0}, {&problem, &fault_slot});
}

}  // namespace

void store_new_rows(const core::NewRows& new_rows, const CudaStream& stream) {
  const FaultSlot* fault_slot = stream.device().fault_slot();
  for (const core::RotationProblem& problem : new_rows.rotations) rotate(problem, stream, fault_slot);
  if (new_rows.append) append(*new_rows.append, stream, fault_slot);
  if (new_rows.packing) pack(*new_rows.packing, stream, fault_slot);
}

}  // namespace rapt::gpu
