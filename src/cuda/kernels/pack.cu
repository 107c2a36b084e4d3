// Append into a packed cache: a block per row, and a thread per 8 channels.
#include "core/append_problem.h"
#include "cuda/common/code.cuh"
#include "cuda/common/faults.cuh"
#include "cuda/dispatch/instances.h"
#include "cuda/ptx/matrix.cuh"

namespace rapt::gpu {
namespace {

constexpr int kRun = 8;
static_assert(kPackingThreads * kRun >= core::kMaxDim);

__global__ void __launch_bounds__(kPackingThreads)
    pack(const __grid_constant__ core::PackingProblem problem, FaultSlot* fault_slot) {
  prefetch_code();
  const core::Record& record = problem.record;
  const int first = threadIdx.x * kRun, group_lanes = (1 << record.log2_group) / kRun;
  ptx::griddepcontrol_launch_dependents();
  ptx::griddepcontrol_wait();
#pragma unroll 1
  for (int row = blockIdx.x; row < problem.placing.rows; row += gridDim.x) {
    float x[kRun], largest = 0;
#pragma unroll
    for (int k = 0; k < kRun; ++k) x[k] = problem.channel(row, min(first + k, record.channels() - 1));
    const core::Destination destination = core::find_destination(problem.placing, row);
    for (const float value : x) largest = fmaxf(largest, fabsf(value));
    for (int bit = 1; bit < group_lanes; bit *= 2) largest = fmaxf(largest, __shfl_xor_sync(~0U, largest, bit));
    char* codes = problem.codes.row(destination.place, 0);
    if (!destination.is_written) {
      if (destination.fault && first == 0) report(fault_slot, destination.fault);
    } else if (first < record.codes) {
      const int exponent = core::Record::exponent_for(largest);
      if (threadIdx.x % group_lanes == 0) record.store_scale(problem.scales.row(destination.place, 0), first, exponent);
      uint64_t run = 0;
#pragma unroll
      for (int k = 0; k < kRun; ++k) run |= uint64_t{core::Record::code_of(x[k], exponent)} << 8 * k;
      *reinterpret_cast<uint64_t*>(codes + first) = run;
    } else if (first < record.channels()) {
      const auto pair = [&](int k) { return ptx::pack<DType::kBFloat16>(x[k], x[k + 1]); };
      *reinterpret_cast<uint4*>(codes + record.wide_offset + 2 * (first - record.codes)) = {pair(0), pair(2), pair(4),
                                                                                            pair(6)};
    }
  }
}

}  // namespace

const void* packing_kernel() { return reinterpret_cast<const void*>(pack); }

}  // namespace rapt::gpu
