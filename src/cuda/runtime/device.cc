#include "cuda/runtime/device.h"

#include <array>

#include "core/require.h"

namespace rapt::gpu {
namespace {

constexpr int kMaxDevices = 64;
constexpr size_t kPlanCacheSets = 16;
constexpr int kReservedSharedBytesPerBlock = 1024;

std::array<std::atomic<DeviceState*>, kMaxDevices>& devices() {
  static std::array<std::atomic<DeviceState*>, kMaxDevices> states{};
  return states;
}

}  // namespace

DeviceState& DeviceState::of(Device device) {
  core::require_range("device", device.cuda_index, 0, kMaxDevices - 1);
  std::atomic<DeviceState*>& state = devices()[device.cuda_index];
  if (state == nullptr) {
    static std::mutex creating;
    const std::lock_guard lock(creating);
    if (state == nullptr) state = new DeviceState(device.cuda_index);
  }
  return *state;
}

DeviceState::DeviceState(int index) : index_(index) {
  const CurrentDevice current(index);
  const OutsideCapture outside;
  const auto attribute = [&](cudaDeviceAttr which) {
    int value = 0;
    check_status(cudaDeviceGetAttribute(&value, which, index), "reading the device's properties");
    return value;
  };
  const int major = attribute(cudaDevAttrComputeCapabilityMajor);
  if (major < 8) {
    core::fail<Error::Kind::kRuntime>("device: expected compute capability 8.0 or later, got ", major, ".",
                                      attribute(cudaDevAttrComputeCapabilityMinor));
  }
  const int sms = attribute(cudaDevAttrMultiProcessorCount);
  // Reads reach 94% of the nominal rate, while the SMs run at 89% of theirs. An H100 so gets 13.5, and an H200 19.5.
  const double bits_per_memory_clock = 2.0 * attribute(cudaDevAttrGlobalMemoryBusWidth);
  const double clock_ratio = 0.94 * attribute(cudaDevAttrMemoryClockRate) / (0.89 * attribute(cudaDevAttrClockRate));
  limits_ = {major == 9, sms, attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin),
             attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor),
             static_cast<float>(bits_per_memory_clock / 8 * clock_ratio / sms)};
  void* slot = nullptr;
  check_status(cudaHostAlloc(&slot, sizeof(FaultSlot), cudaHostAllocMapped), "mapping host memory");
  fault_slot_ = new (slot) FaultSlot{};
  // All ones is NaN in every type that a cache can have.
  void* rows = allocate_zeros(size_t{2} * kNanRowBytes);
  fill_now(rows, 0xFF, kNanRowBytes);
  nan_row_ = static_cast<const char*>(rows);
  plan_caches_ =
      static_cast<uint64_t*>(allocate_zeros(kPlanCacheSets * limits_.sms * kPlanCacheWords * sizeof(uint64_t)));
  counters_ = std::make_unique<CounterPool>(CounterSet::kTicketWords + 2 * CounterSet::bank_size_for(limits_.sms));
}

CounterSet DeviceState::counters_for(Sequence sequence, cudaStream_t stream) const {
  return {counters_->set_for(sequence, stream), CounterSet::bank_size_for(limits_.sms)};
}

uint64_t* DeviceState::plan_cache_entries(uint64_t choice) const {
  return plan_caches_ + choice % kPlanCacheSets * limits_.sms * kPlanCacheWords;
}

int GpuLimits::shared_bytes_for_blocks_per_sm(int blocks) const {
  return std::min(max_shared_bytes, shared_bytes_per_sm / blocks - kReservedSharedBytesPerBlock);
}

core::Fault DeviceState::take_fault() const {
  core::Fault& reported = fault_slot_->fault;
  const std::atomic_ref what(reported.what);
  if (what.load() == 0) return {};
  core::Fault fault = reported;  // before the slot is free for another
  fault.what = what.exchange(0);
  return fault;
}

void DeviceState::raise_fault() const { take_fault().raise(" (found on the GPU, by an earlier call)"); }

std::optional<Fault> DeviceState::take_any_fault() {
  for (const DeviceState* state : devices()) {
    if (state == nullptr) continue;
    if (const core::Fault fault = state->take_fault()) return fault.describe(state->place());
  }
  return std::nullopt;
}

void DeviceState::synchronise_and_check_all() {
  for (const DeviceState* state : devices()) {
    if (state == nullptr) continue;
    const CurrentDevice current(state->index_);
    check_status(cudaDeviceSynchronize(), "waiting for the device");
    state->raise_fault();
  }
}

// Returns whether the code that this GPU runs can wait for the previous kernel, which that built for sm_80 cannot.
bool DeviceState::prepare(const void* kernel) {
  const std::lock_guard lock(mutex_);
  if (const auto found = waits_itself_.find(kernel); found != waits_itself_.end()) return found->second;
  const OutsideCapture outside;
  cudaFuncAttributes attributes{};
  check_status(cudaFuncGetAttributes(&attributes, kernel), "loading a kernel");
  const int dynamic_bytes = limits_.max_shared_bytes - static_cast<int>(attributes.sharedSizeBytes);
  check_status(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, dynamic_bytes),
               "configuring a kernel");
  // Kernels can share an SM only if they divide its memory alike.
  check_status(
      cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout, cudaSharedmemCarveoutMaxShared),
      "configuring a kernel");
  return waits_itself_[kernel] = attributes.ptxVersion >= 90;
}

}  // namespace rapt::gpu
