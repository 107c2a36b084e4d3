// Scratch for partial results. Launches that may overlap must not share it.
#pragma once

#include <mutex>
#include <optional>
#include <vector>

#include "cuda/runtime/memory.h"

namespace rapt::gpu {

// A plan's scratch serves the first stream that runs it. A run on another takes a temporary. So does a captured run,
// since graphs may be replayed on any stream, unless the scratch is the caller's.
class ScratchPerStream {
 public:
  ScratchPerStream(const Resources& resources, bool is_callers)
      : allocate_(resources.allocate), allocate_temporary_(resources.allocate_temporary), is_callers_(is_callers) {}

  // Empty where the plan's scratch serves. Otherwise it must be held until the launch has been made.
  std::shared_ptr<void> for_launch(const CudaStream& stream, Sequence sequence, size_t bytes);

  // For anything else that one launch needs. It too must be held until then.
  std::shared_ptr<void> temporary(const CudaStream& stream, size_t bytes) const;

 private:
  struct OfGraph {
    Sequence sequence;
    size_t bytes;
    std::weak_ptr<void> memory;
  };

  bool is_first(Sequence sequence);
  std::shared_ptr<void> of_graph(const CudaStream& stream, Sequence sequence, size_t bytes);

  Allocator allocate_;
  Allocator allocate_temporary_;
  bool is_callers_;
  std::mutex mutex_;  // never held while allocating, which may wait for a lock of the caller's
  std::optional<Sequence> first_;
  std::vector<OfGraph> of_graphs_;
};

}  // namespace rapt::gpu
