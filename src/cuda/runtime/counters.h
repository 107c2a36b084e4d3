// The counters through which a kernel's blocks meet. They are zero between launches, and launches that may overlap must
// not share them.
#pragma once

#include <cstdint>
#include <map>
#include <mutex>
#include <tuple>
#include <vector>

#include "cuda/runtime/calls.h"

namespace rapt::gpu {

// Has a set for each stream, and for each stream of a capture as long as its graph lives.
class CounterPool {
 public:
  explicit CounterPool(size_t counters_per_set) : counters_per_set_(counters_per_set) {}

  // `capture` is 0 for none.
  std::uint32_t* set_for(cudaStream_t stream, unsigned long long capture);

 private:
  using User = std::tuple<unsigned long long, unsigned long long>;  // a capture and a stream

  void refill(std::unique_lock<std::mutex>& lock);
  void give_back(User user);

  size_t counters_per_set_;
  std::mutex mutex_;  // never held during a call of CUDA, whose own threads take it
  std::map<User, std::uint32_t*> taken_;
  std::vector<std::uint32_t*> free_;
  std::vector<std::uint32_t*> given_back_;
};

}  // namespace rapt::gpu
