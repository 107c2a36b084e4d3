// The GPU calls that need no plan.
#include "cuda/gpu.h"

#include "cuda/dispatch/instances.h"
#include "cuda/kernels/rotate.h"
#include "cuda/runtime/memory.h"

namespace rapt::gpu {
namespace {

// For a kernel whose blocks each keep their share of a row, and walk the rows.
int blocks_for_rows(const DeviceState& state, int rows, int blocks_per_row) {
  return core::clamped(rows, 1, core::ceil_div(32 * state.limits().sms, blocks_per_row)) * blocks_per_row;
}

}  // namespace

void append(Device device, const core::AppendProblem& problem, Stream stream) {
  DeviceState& state = DeviceState::of(device);
  const FaultSlot* fault_slot = state.fault_slot();
  AppendRuns runs{.channels = 16 / core::size_of(problem.from_dtype)};
  runs.of_keys = core::ceil_div(problem.k.dim, runs.channels);
  runs.of_head = std::max(runs.of_keys + core::ceil_div(problem.v.dim, runs.channels), 1);
  runs.blocks_per_row = core::ceil_div(problem.heads * runs.of_head, kRowKernelThreads);
  const int blocks = blocks_for_rows(state, problem.placing.rows, runs.blocks_per_row);
  CudaStream(state, stream)
      .launch_with_pdl(append_kernel(), {blocks, kRowKernelThreads, 0}, {&problem, &runs, &fault_slot});
}

void append_packed(Device device, const core::PackingProblem& problem, Stream stream) {
  DeviceState& state = DeviceState::of(device);
  const FaultSlot* fault_slot = state.fault_slot();
  const int blocks = blocks_for_rows(state, problem.placing.rows, 1);
  CudaStream(state, stream).launch_with_pdl(packing_kernel(), {blocks, kPackingThreads, 0}, {&problem, &fault_slot});
}

void rotate(Device device, const core::RotationProblem& problem, Stream stream) {
  DeviceState& state = DeviceState::of(device);
  const FaultSlot* fault_slot = state.fault_slot();
  const RotationGrid grid = RotationGrid::of(problem);
  const int blocks = blocks_for_rows(state, problem.rows, grid.blocks_per_row);
  CudaStream(state, stream)
      .launch_with_pdl(rotation_kernel(grid, problem.dtype), {blocks, kRowKernelThreads, 0},
                       {&problem, &grid, &fault_slot});
}

void merge(Device device, const core::MergeProblem& problem, Stream stream) {
  DeviceState& state = DeviceState::of(device);
  const auto wanted = core::ceil_div<int64_t>(int64_t{problem.rows} * problem.heads, kRowKernelThreads / kWarpSize);
  const auto blocks = static_cast<int>(core::clamped<int64_t>(wanted, 1, int64_t{64} * state.limits().sms));
  CudaStream(state, stream).launch_with_pdl(merge_kernel(), {blocks, kRowKernelThreads, 0}, {&problem});
}

void check() {
  release_shares_of_dead_graphs();
  DeviceState::synchronise_and_check_all();
}

std::optional<Fault> take_fault() { return DeviceState::take_any_fault(); }

void defer_faults(bool is_on) { DeviceState::defers_faults = is_on; }

bool is_capturing(Device device, Stream stream) { return CudaStream(DeviceState::of(device), stream).is_capturing(); }

std::vector<std::string> kernel_names() {
  std::vector<std::string> names;
  for (const Instance& entry : attention_instances()) names.emplace_back(entry.name);
  return names;
}

int device_count() {
  int count = 0;
  if (cudaGetDeviceCount(&count) == cudaSuccess) return count;
  cudaGetLastError();  // a machine without a driver or a GPU still runs CPU calls
  return 0;
}

std::string device_name(Device device) {
  cudaDeviceProp properties{};
  check_status(cudaGetDeviceProperties(&properties, device.cuda_index), "reading the device's properties");
  return properties.name;
}

int sm_count(Device device) { return DeviceState::of(device).limits().sms; }

}  // namespace rapt::gpu
