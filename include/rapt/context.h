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

// Returns GPU memory aligned to 256 bytes. Rapt may drop it while work is queued on the streams that the call, or the
// plan, was given. A plan may call it during a capture, in relaxed mode. The memory must then not be that graph's own,
// or from a pool that other graphs share.
using Allocator = std::function<std::shared_ptr<void>(Device device, std::size_t bytes)>;

// What attention may use of its device, and how freely.
struct Resources {
  // Contiguous, aligned to 16 bytes, free to hold garbage and to be shared by calls that do not overlap. A small one
  // makes Rapt split keys less. If it is not given, it comes from `allocate`. CPU calls use the heap.
  Tensor scratch;
  Allocator allocate;  // CUDA's own allocator if empty
  int max_sms = 0;     // the most SMs, or on the CPU threads, to keep busy; 0 for all
  // A token's result then has the same bits whatever else is in the batch, however its prompt is cut, and whatever
  // these resources are. A scratch that is too small for that is not used. RAPT_BATCH_INVARIANT=1 in the environment
  // sets it for every call.
  bool batch_invariant = false;
  // For scratch that a plan's run needs beside the plan's own: on a further stream, or in a capture. It is dropped once
  // the run is queued, so in a capture it must be that graph's own. If this is empty, `allocate` serves, and each graph
  // keeps its block.
  Allocator allocate_temporary;
};

}  // namespace rapt
