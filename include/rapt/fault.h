// Bad values in index tensors that only a GPU could see. The rows concerned become NaN, and the others are right.
#pragma once

#include <optional>
#include <string>

#include "rapt/tensor.h"

namespace rapt {

// A GPU keeps its first until that is taken or thrown.
struct Fault {
  std::string message;
  Device device;
  std::optional<int> request;  // its place in the batch of the call that met it
  std::optional<int> row;      // that was to be appended or rotated
};

// Waits for the GPUs that Rapt has used, and throws the first fault that a kernel met, if any.
void check();

// One that a kernel has met so far. It never waits.
std::optional<Fault> take_fault();

// By default the next call on a GPU, outside a capture, throws that GPU's fault. While this is on, in any thread, none
// does.
void defer_faults(bool is_on);

}  // namespace rapt
