// Cache append: a thread per run of channels. A decode step's call is all latency, so a thread makes one trip to
// memory, for its slot, its scale and its channels at once.
#include "core/append_problem.h"
#include "cuda/common/code.cuh"
#include "cuda/common/faults.cuh"
#include "cuda/common/quantise.cuh"
#include "cuda/dispatch/instances.h"

namespace rapt::gpu {
namespace {

template <class Vector>
__device__ bool is_aligned(const char* address) {
  return reinterpret_cast<uintptr_t>(address) % sizeof(Vector) == 0;
}

__global__ void __launch_bounds__(kRowKernelThreads)
    append(const __grid_constant__ core::AppendProblem problem, AppendRuns runs, FaultSlot* fault_slot) {
  prefetch_code();
  const uint32_t own = blockIdx.x % runs.blocks_per_row * kRowKernelThreads + threadIdx.x;
  const int head = own / runs.of_head, nth = own % runs.of_head;
  const core::AppendSide& side = nth < runs.of_keys ? problem.k : problem.v;
  const int first = (nth < runs.of_keys ? nth : nth - runs.of_keys) * runs.channels;
  const int channels = min(side.dim - first, runs.channels);
  const bool quantises = core::is_16_bit(problem.from_dtype) && core::is_fp8(problem.to_dtype);
  ptx::griddepcontrol_launch_dependents();
  ptx::griddepcontrol_wait();
  if (head >= problem.heads) return;
#pragma unroll 1
  for (uint32_t row = blockIdx.x / runs.blocks_per_row; row < problem.placing.rows;
       row += gridDim.x / runs.blocks_per_row) {
    const char* from = side.from.row(row, head) + first * core::size_of(problem.from_dtype);
    const bool is_whole = channels == runs.channels && is_aligned<uint4>(from);
    const uint4 run = is_whole ? __ldcg(reinterpret_cast<const uint4*>(from)) : uint4{};
    const float scale = side.scale.at(0, head);
    const core::Destination destination = core::find_destination(problem.placing, row);
    char* to = side.to.row(destination.place, head) + first * core::size_of(problem.to_dtype);
    if (!destination.is_written) {
      if (destination.fault && own == 0) report(fault_slot, destination.fault);
    } else if (is_whole && problem.copies_bits(side) && is_aligned<uint4>(to)) {
      *reinterpret_cast<uint4*>(to) = run;
    } else if (is_whole && quantises && is_aligned<uint2>(to)) {
      *reinterpret_cast<uint2*>(to) = quantise(run, problem.from_dtype, problem.to_dtype, scale);
    } else {
#pragma unroll 1
      for (int channel = 0; channel < channels; ++channel)
        core::append_element(problem, side, from, to, channel, scale);
    }
  }
}

}  // namespace

const void* append_kernel() { return reinterpret_cast<const void*>(append); }

}  // namespace rapt::gpu
