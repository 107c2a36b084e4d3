// The counters of one launch: of the splits that have arrived, and of the dynamic scheduler's claims.
//
// Blocks that disagree on the batch, because another stream writes its lengths, leave counters at any value. So no
// launch resets its own. A set has two banks, which launches use in turn, and each launch clears the other one.
#pragma once

#include "cuda/common/params.h"
#include "cuda/ptx/barrier.cuh"
#include "cuda/ptx/copy.cuh"

namespace rapt::gpu {

// In shared memory. One thread of every block takes a ticket and opens them with it, whether the block has work or not.
class Counters {
 public:
  __device__ void init() { first_ = nullptr; }

  // After griddepcontrol_wait. Every launch adds kTicketsPerLaunch in all, so a ticket tells how many came before.
  static __device__ __forceinline__ uint32_t take_ticket(const AttentionParams& params) {
    return atomicAdd(params.counters.words, ptx::block_index() == 0 ? kTicketsPerLaunch + 1 - ptx::block_count() : 1);
  }

  __device__ __forceinline__ void open(const AttentionParams& params, uint32_t ticket) {
    const CounterSet& set = params.counters;
    const int bank = ticket / kTicketsPerLaunch % 2;
    first_ = set.bank(bank) + set.first;
#pragma unroll 1
    for (int word = 4 * ptx::block_index(); word < set.bank_size; word += 4 * ptx::block_count()) {
      ptx::prefetch_l2(set.bank(bank) + word);
      *reinterpret_cast<uint4*>(set.bank(1 - bank) + word) = {};
    }
  }

  // Once this one has its ticket.
  static __device__ __forceinline__ bool have_all_blocks_started(const AttentionParams& params) {
    return ptx::ld_acquire(params.counters.words) % kTicketsPerLaunch == 0;
  }

  // Waits until they are open.
  __device__ __forceinline__ uint32_t* at(int index) const {
    uint32_t* first = first_;
    while (first == nullptr) first = first_;
    return first + index;
  }

 private:
  static constexpr uint32_t kTicketsPerLaunch = 1 << 16;

  uint32_t* volatile first_;
};

}  // namespace rapt::gpu
