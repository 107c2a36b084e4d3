// What Rapt keeps per GPU.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <unordered_map>

#include "cuda/common/params.h"
#include "cuda/runtime/calls.h"
#include "cuda/runtime/counters.h"
#include "rapt/context.h"
#include "rapt/fault.h"

namespace rapt::gpu {

struct GpuLimits {
  bool is_hopper;
  int sms;
  int max_shared_bytes;  // of a block
  int shared_bytes_per_sm;
  float bytes_per_clock;  // that memory delivers to each SM while all read

  int shared_bytes_for_blocks_per_sm(int blocks) const;
};

// Lives as long as the process: captured graphs point into it.
class DeviceState {
 public:
  static DeviceState& of(Device device);
  static void synchronise_and_check_all();
  static std::optional<Fault> take_any_fault();
  static inline std::atomic<bool> defers_faults = false;

  Device place() const { return {index_}; }
  const GpuLimits& limits() const { return limits_; }
  FaultSlot* fault_slot() const { return fault_slot_; }
  const char* nan_row() const { return nan_row_; }
  CounterSet counters_for(Sequence sequence, cudaStream_t stream) const;
  // One of several sets, each with an entry per SM.
  uint64_t* plan_cache_entries(uint64_t choice) const;

 private:
  friend class CudaStream;

  explicit DeviceState(int index);
  core::Fault take_fault() const;
  void raise_fault() const;
  bool prepare(const void* kernel);

  int index_;
  GpuLimits limits_{};
  FaultSlot* fault_slot_ = nullptr;  // in mapped host memory
  const char* nan_row_ = nullptr;
  uint64_t* plan_caches_ = nullptr;
  std::unique_ptr<CounterPool> counters_;

  std::mutex mutex_;
  std::unordered_map<const void*, bool> waits_itself_;
};

}  // namespace rapt::gpu
