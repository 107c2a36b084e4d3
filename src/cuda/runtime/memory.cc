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
  void* memory = nullptr;
  check_status(cudaMallocAsync(&memory, bytes, stream), "allocating");
  return {memory, [stream](void* block) {
            const OutsideCapture outside;
            cudaFreeAsync(block, stream);
          }};
}

struct GraphShare {
  std::shared_ptr<void> owned;
  GraphShare* next = nullptr;
};

constinit std::atomic<GraphShare*> shares_of_dead_graphs = nullptr;

}  // namespace

char* Arena::take(size_t bytes, const Queue& queue) {
  const Device device = queue.device().place();
  const OutsideCapture outside;
  if (allocate_) {
    const CurrentDevice current(device.cuda_index);  // whichever the allocator leaves selected
    blocks_.push_back(allocate_(device, bytes));
  } else {
    blocks_.push_back(use_ == Use::kPlan ? allocate_with_cuda(device, bytes)
                                         : allocate_in_stream_order(queue.stream(), bytes));
  }
  return static_cast<char*>(blocks_.back().get());
}

char* Buffer::reserve(size_t bytes, Arena& arena, const Queue& queue) {
  if (bytes > capacity_) {
    const size_t capacity = std::max(bytes, 2 * capacity_);
    data_ = arena.take(capacity, queue);
    capacity_ = capacity;
  }
  return data_;
}

void share_with_graph(std::shared_ptr<void> owned, const Queue& queue) {
  at_end_of_graph(queue.stream(), [owned = std::move(owned)]() mutable {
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
