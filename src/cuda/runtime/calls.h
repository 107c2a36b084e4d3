// The rules for calling CUDA: errors, the current device, and calls that a capture would forbid.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <compare>
#include <functional>

namespace rapt::gpu {

// Launches of one sequence are ordered: those of a stream, or in a graph those that were captured from one.
struct Sequence {
  unsigned long long capture;  // 0 for none
  unsigned long long stream;

  auto operator<=>(const Sequence&) const = default;  // NOLINT(modernize-use-nullptr): of the implied 0
};

void check_status(cudaError_t status, const char* action);

// Through the runtime, so that libcuda need not be linked. Null if the driver is older than `version`.
void* driver_function(const char* name, unsigned version = 12000);

// Makes a device current for a scope. What was current before comes back, even if that was no context at all:
// selecting the earlier device again would create one there.
class CurrentDevice {
 public:
  explicit CurrentDevice(int index);
  CurrentDevice(const CurrentDevice&) = delete;
  CurrentDevice& operator=(const CurrentDevice&) = delete;
  ~CurrentDevice();

 private:
  CUcontext previous_ = nullptr;
};

// By default a capture, in any thread, breaks if memory is allocated or freed, or an event or stream is waited for.
class OutsideCapture {
 public:
  OutsideCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  OutsideCapture(const OutsideCapture&) = delete;
  OutsideCapture& operator=(const OutsideCapture&) = delete;
  ~OutsideCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

// These two wait for their own work and for no other, also during a capture. The memory is never freed.
void fill_now(void* memory, int byte, size_t bytes);
void* allocate_zeros(size_t bytes);

// Once the graph that `stream` is being captured into is gone, with all its executable copies and their launches.
// `action` then runs in a thread that may not call CUDA.
void at_end_of_graph(cudaStream_t stream, std::function<void()> action);

}  // namespace rapt::gpu
