// The GPU calls that need no plan.
#include "cuda/gpu.h"

#include "cuda/dispatch/instances.h"
#include "cuda/dispatch/row_kernels.h"
#include "cuda/runtime/memory.h"

namespace rapt::gpu {

std::shared_ptr<void> temporary(Device device, const Allocator& allocate, size_t bytes, Stream stream) {
  return allocate_for_call(allocate, CudaStream(DeviceState::of(device), stream), bytes);
}

void store_new_rows(Device device, const core::NewRows& new_rows, Stream stream) {
  store_new_rows(new_rows, CudaStream(DeviceState::of(device), stream));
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
