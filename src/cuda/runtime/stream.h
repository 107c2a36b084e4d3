// A caller's stream, and launching on it.
#pragma once

#include "cuda/runtime/device.h"

namespace rapt::gpu {

struct LaunchShape {
  int blocks;
  int threads;
  int shared_bytes;
  bool is_in_pairs = false;  // clusters of two, whose SMs are neighbours: they read the same keys or code sooner
  bool allows_pdl = true;
};

// For the length of one call. Unless it is being captured or faults are deferred, making one throws what an earlier
// kernel reported.
class CudaStream {
 public:
  CudaStream(DeviceState& device, Stream stream);

  DeviceState& device() const { return *device_; }
  cudaStream_t handle() const { return handle_; }
  unsigned long long capture() const { return capture_; }  // 0 for none
  bool is_capturing() const { return capture_ != 0; }
  Sequence sequence() const;

  // Those of its green context, if it has one. In a capture, all.
  int sms() const;

  // For a kernel that calls griddepcontrol_wait, and so may start before the previous one has ended, and that lets the
  // next one do so too.
  void launch_with_pdl(const void* kernel, LaunchShape shape, std::initializer_list<const void*> arguments) const;
  void launch(const void* kernel, LaunchShape shape, std::initializer_list<const void*> arguments,
              bool uses_pdl = false) const;

 private:
  DeviceState* device_;
  CurrentDevice current_;
  cudaStream_t handle_;
  unsigned long long capture_ = 0;
};

}  // namespace rapt::gpu
