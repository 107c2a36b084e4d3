#include "cuda/dispatch/scratch.h"

namespace rapt::gpu {

std::shared_ptr<void> ScratchPerStream::for_launch(const CudaStream& stream, Sequence sequence, size_t bytes) {
  if (bytes == 0 || (stream.is_capturing() ? is_callers_ : is_first(sequence))) return nullptr;
  return stream.is_capturing() && !allocate_temporary_ ? of_graph(stream, sequence, bytes) : temporary(stream, bytes);
}

// In a capture CUDA's own temporaries would be nodes, which stand between the kernels and keep a graph from being
// cloned.
std::shared_ptr<void> ScratchPerStream::temporary(const CudaStream& stream, size_t bytes) const {
  if (allocate_temporary_) return allocate_for_call(allocate_temporary_, stream, bytes);
  if (!stream.is_capturing()) return allocate_for_call(allocate_, stream, bytes);
  std::shared_ptr<void> memory = allocate_lasting(allocate_, stream.device().place(), bytes);
  share_with_graph(memory, stream);
  return memory;
}

bool ScratchPerStream::is_first(Sequence sequence) {
  const std::lock_guard lock(mutex_);
  if (!first_) first_ = sequence;
  return sequence == first_;
}

// A graph's launches on one stream share a block.
std::shared_ptr<void> ScratchPerStream::of_graph(const CudaStream& stream, Sequence sequence, size_t bytes) {
  std::unique_lock lock(mutex_);
  std::erase_if(of_graphs_, [](const OfGraph& entry) { return entry.memory.expired(); });
  for (const OfGraph& entry : of_graphs_) {
    if (entry.sequence == sequence && entry.bytes >= bytes) return entry.memory.lock();
  }
  lock.unlock();
  std::shared_ptr<void> memory = temporary(stream, bytes);
  lock.lock();
  of_graphs_.push_back({sequence, bytes, memory});
  return memory;
}

}  // namespace rapt::gpu
