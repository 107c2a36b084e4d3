// Device memory: where it comes from, and how long it lives.
#pragma once

#include <memory>
#include <vector>

#include "cuda/runtime/stream.h"

namespace rapt::gpu {

// From the caller's allocator, or if that is empty from CUDA's: in stream order, or to outlast the stream and its
// graph.
std::shared_ptr<void> allocate_for_call(const Allocator& allocate, const CudaStream& stream, size_t bytes);
std::shared_ptr<void> allocate_lasting(const Allocator& allocate, Device device, size_t bytes);

// All that a plan, or a call without one, has allocated.
class Arena {
 public:
  // A call's memory is like any other temporary of its stream or graph. A plan's outlasts both.
  enum class Use { kOneCall, kPlan };

  Arena(Use use, Allocator allocate) : use_(use), allocate_(std::move(allocate)) {}

  char* take(size_t bytes, const CudaStream& stream);

 private:
  Use use_;
  Allocator allocate_;
  std::vector<std::shared_ptr<void>> blocks_;
};

// Memory that can grow. What it outgrows stays in the arena, since a graph may point there; doubling bounds that.
class Buffer {
 public:
  char* reserve(size_t bytes, Arena& arena, const CudaStream& stream);

 private:
  char* data_ = nullptr;
  size_t capacity_ = 0;
};

// Makes the graph that `stream` is being captured into a co-owner, with all its executable copies and their launches.
void share_with_graph(std::shared_ptr<void> owned, const CudaStream& stream);

// CUDA lets go of such a share in a thread that may not call CUDA, so a later call of a plan, or `check`, ends it.
void release_shares_of_dead_graphs();

}  // namespace rapt::gpu
