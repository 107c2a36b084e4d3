#include "cuda/runtime/counters.h"

#include <utility>

namespace rapt::gpu {

std::uint32_t* CounterPool::set_for(Sequence sequence, cudaStream_t stream) {
  std::unique_lock lock(mutex_);
  if (const auto found = taken_.find(sequence); found != taken_.end()) return found->second;
  if (free_.empty()) refill(lock);
  const auto [entry, is_new] = taken_.try_emplace(sequence, free_.back());
  std::uint32_t* set = entry->second;
  if (is_new) free_.pop_back();
  lock.unlock();
  if (is_new && sequence.capture != 0) at_end_of_graph(stream, [this, sequence] { give_back(sequence); });
  return set;
}

void CounterPool::refill(std::unique_lock<std::mutex>& lock) {
  constexpr size_t kSetsAtOnce = 256;
  std::vector<std::uint32_t*> sets = std::exchange(given_back_, {});
  lock.unlock();
  const size_t set_bytes = counters_per_set_ * sizeof(std::uint32_t);
  for (std::uint32_t* set : sets) fill_now(set, 0, set_bytes);
  if (sets.empty()) {
    auto* memory = static_cast<std::uint32_t*>(allocate_zeros(kSetsAtOnce * set_bytes));
    for (size_t nth = 0; nth < kSetsAtOnce; ++nth) sets.push_back(memory + nth * counters_per_set_);
  }
  lock.lock();
  free_.insert(free_.end(), sets.begin(), sets.end());
}

void CounterPool::give_back(Sequence sequence) {
  const std::lock_guard lock(mutex_);
  given_back_.push_back(taken_.extract(sequence).mapped());
}

}  // namespace rapt::gpu
