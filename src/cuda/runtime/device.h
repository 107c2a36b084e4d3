// What Rapt keeps per GPU, and launching on one of its streams.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <unordered_map>

#include "cuda/runtime/counters.h"
#include "cuda/common/params.h"
#include "cuda/runtime/calls.h"
#include "rapt/context.h"

namespace rapt::gpu {

inline constexpr int kCountersPerProgramAndSm = 4;

struct LaunchShape {
  int blocks;
  int threads;
  int shared_bytes;
  bool is_in_pairs = false;  // neighbouring blocks run on neighbouring SMs, as a cluster
};

// Lives as long as the process: captured graphs point into it.
class DeviceState {
 public:
  static DeviceState& of(Device device);
  static void synchronise_and_check_all();

  Device place() const { return {index_}; }
  bool is_hopper() const { return major_ == 9; }
  int sms() const { return sms_; }
  int max_shared_bytes() const { return max_shared_bytes_; }
  int shared_bytes_for_blocks_per_sm(int blocks) const;
  FaultSlot* fault_slot() const { return fault_slot_; }
  const char* nan_row() const { return nan_row_; }
  // One of several sets, each with an entry per SM.
  uint64_t* plan_cache_entries(uint64_t choice) const;

 private:
  friend class Queue;

  explicit DeviceState(int index);
  void raise_fault() const;
  bool prepare(const void* kernel);

  int index_;
  int major_ = 0;
  int sms_ = 0;
  int max_shared_bytes_ = 0;
  int shared_bytes_per_sm_ = 0;
  FaultSlot* fault_slot_ = nullptr;  // in mapped host memory
  const char* nan_row_ = nullptr;
  uint64_t* plan_caches_ = nullptr;
  std::unique_ptr<CounterPool> counters_;

  std::mutex mutex_;
  std::unordered_map<const void*, bool> waits_itself_;
};

// A stream for the length of one call. Unless it is being captured, making one throws what an earlier kernel reported.
class Queue {
 public:
  Queue(DeviceState& device, Stream stream);

  DeviceState& device() const { return *device_; }
  cudaStream_t stream() const { return stream_; }
  unsigned long long capture() const { return capture_; }  // 0 for none
  bool is_capturing() const { return capture_ != 0; }

  // Zeroed, and shared only with launches that are ordered with this one: those of its stream, or in a graph those that
  // were captured from its stream.
  uint32_t* arrival_counters() const;

  // For a kernel that calls griddepcontrol_wait, and so may start before that one has ended.
  void launch_with_pdl(const void* kernel, LaunchShape shape, std::initializer_list<const void*> arguments,
                    bool is_allowed = true) const;
  void launch(const void* kernel, LaunchShape shape, std::initializer_list<const void*> arguments,
              bool early = false) const;

 private:
  DeviceState* device_;
  CurrentDevice current_;
  cudaStream_t stream_;
  unsigned long long capture_ = 0;
};

}  // namespace rapt::gpu
