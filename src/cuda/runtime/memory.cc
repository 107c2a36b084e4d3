#include "cuda/runtime/memory.h"

#include <algorithm>
#include <atomic>
#include <utility>

#include "rapt/error.h"

namespace rapt::gpu {
namespace {

// Freeing it waits for all streams of the device.
std::shared_ptr<void> allocate_with_cuda(Device device, size_t bytes) {
  void* memory = nullptr;
  check_status(cudaMalloc(&memory, bytes), "allocating");
  return {memory, [device](void* block) {
            try {
              const CurrentDevice current(device.cuda_index);
              const OutsideCapture outside;
              cudaFree(block);
            } catch (const Error&) {  // CUDA has shut down, and has taken the memory with it
            }
          }};
}

// Neither taking nor dropping it waits for the device.
std::shared_ptr<void> allocate_in_stream_order(cudaStream_t stream, size_t bytes) {
  const OutsideCapture outside;
  void* memory = nullptr;
  check_status(cudaMallocAsync(&memory, bytes, stream), "allocating");
  return {memory, [stream](void* block) {
            const OutsideCapture relaxed;
            cudaFreeAsync(block, stream);
          }};
}

struct GraphShare {
  std::shared_ptr<void> owned;
  GraphShare* next = nullptr;
};

constinit std::atomic<GraphShare*> shares_of_dead_graphs = nullptr;

}  // namespace

std::shared_ptr<void> allocate_lasting(const Allocator& allocate, Device device, size_t bytes) {
  const OutsideCapture outside;
  if (!allocate) return allocate_with_cuda(device, bytes);
  const CurrentDevice current(device.cuda_index);  // whichever the allocator leaves selected
  return allocate(device, bytes);
}

std::shared_ptr<void> allocate_for_call(const Allocator& allocate, const CudaStream& stream, size_t bytes) {
  return allocate ? allocate_lasting(allocate, stream.device().place(), bytes)
                  : allocate_in_stream_order(stream.handle(), bytes);
}

char* Arena::take(size_t bytes, const CudaStream& stream) {
  blocks_.push_back(use_ == Use::kPlan ? allocate_lasting(allocate_, stream.device().place(), bytes)
                                       : allocate_for_call(allocate_, stream, bytes));
  return static_cast<char*>(blocks_.back().get());
}

char* Buffer::reserve(size_t bytes, Arena& arena, const CudaStream& stream) {
  if (bytes > capacity_) {
    const size_t capacity = std::max(bytes, 2 * capacity_);
    data_ = arena.take(capacity, stream);
    capacity_ = capacity;
  }
  return data_;
}

void share_with_graph(std::shared_ptr<void> owned, const CudaStream& stream) {
  at_end_of_graph(stream.handle(), [owned = std::move(owned)]() mutable {
    auto* share = new GraphShare{std::move(owned)};
    while (!shares_of_dead_graphs.compare_exchange_weak(share->next, share)) {
    }
  });
}

void release_shares_of_dead_graphs() {
  if (shares_of_dead_graphs.load(std::memory_order_relaxed) == nullptr) return;
  for (GraphShare* share = shares_of_dead_graphs.exchange(nullptr); share != nullptr;) {
    delete std::exchange(share, share->next);
  }
}

}  // namespace rapt::gpu
