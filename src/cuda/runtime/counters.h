// The sets of counters through which a kernel's blocks meet. Launches that may overlap must not share one.
#pragma once

#include <cstdint>
#include <map>
#include <mutex>
#include <vector>

#include "cuda/runtime/calls.h"

namespace rapt::gpu {

// Has a set for each sequence, in a capture as long as its graph lives. A set begins as zeros.
class CounterPool {
 public:
  explicit CounterPool(size_t counters_per_set) : counters_per_set_(counters_per_set) {}

  std::uint32_t* set_for(Sequence sequence, cudaStream_t stream);

 private:
  void refill(std::unique_lock<std::mutex>& lock);
  void give_back(Sequence sequence);

  size_t counters_per_set_;
  std::mutex mutex_;  // never held during a call of CUDA, whose own threads take it
  std::map<Sequence, std::uint32_t*> taken_;
  std::vector<std::uint32_t*> free_;
  std::vector<std::uint32_t*> given_back_;
};

}  // namespace rapt::gpu
