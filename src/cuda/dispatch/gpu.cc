// The GPU calls that need no plan.
#include "cuda/gpu.h"

#include "cuda/dispatch/instances.h"
#include "cuda/runtime/memory.h"

namespace rapt::gpu {
namespace {

LaunchShape warp_per_row(const DeviceState& device, int64_t rows) {
  const int64_t blocks = core::ceil_div<int64_t>(rows, kRowKernelThreads / kWarpSize);
  return {static_cast<int>(core::clamped<int64_t>(blocks, 1, int64_t{64} * device.limits().sms)), kRowKernelThreads, 0};
}

}  // namespace

void append(Device device, const core::AppendProblem& problem, Stream stream) {
  DeviceState& state = DeviceState::of(device);
  const FaultSlot* fault_slot = state.fault_slot();
  CudaStream(state, stream)
      .launch_with_pdl(append_kernel(), warp_per_row(state, int64_t{problem.rows} * problem.heads),
                       {&problem, &fault_slot});
}

void merge(Device device, const core::MergeProblem& problem, Stream stream) {
  DeviceState& state = DeviceState::of(device);
  CudaStream(state, stream)
      .launch_with_pdl(merge_kernel(), warp_per_row(state, int64_t{problem.rows} * problem.heads), {&problem});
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
