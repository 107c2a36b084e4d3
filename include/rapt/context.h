#pragma once

#include <cstddef>
#include <functional>
#include <memory>

#include "rapt/tensor.h"

namespace rapt {

// A cudaStream_t. CPU calls ignore it, and have finished when they return.
struct Stream {
  void* handle = nullptr;
};

// Returns GPU memory aligned to 256 bytes. Rapt may drop it while work queued on the call's stream still uses it.
using Allocator = std::function<std::shared_ptr<void>(Device device, std::size_t bytes)>;

// The GPU memory that attention works in. CPU calls use the heap.
struct Memory {
  // Contiguous, aligned to 16 bytes, free to hold garbage and to be shared by calls that do not overlap. A small one
  // makes Rapt split keys less. If it is not given, it comes from `allocate`.
  Tensor scratch;
  Allocator allocate;  // CUDA's own allocator if empty
};

}  // namespace rapt
