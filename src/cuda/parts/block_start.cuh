// How a block that has a whole SM learns its part. It cannot start beside the previous kernel, so all of this counts.
//
// Planning takes a warp some 4 us, and a model makes the same call for layer after layer. So a block that has planned
// for itself leaves the result in a memo, under a checksum of all that the result follows from, and of the result. The
// memo is only a cache: it gives the bits that planning would, and one that is stale or half written fails the check.
#pragma once

#include "cuda/parts/assignment.cuh"
#include "cuda/ptx/hopper.cuh"

namespace rapt::gpu {

// Shared memory that planning fills, in words of 8 bytes.
template <int kWords>
struct Remembered {
  void* data;
};

struct StartSpace {
  uint2 sums[2][kMaxBlockWarps];
};

// Sums over the block, which meets here. The halves add up separately.
__device__ __forceinline__ uint2 sum_of_block(uint64_t own, uint2* sums) {
  const auto sum_of_warp = [](uint2 x) {
    return uint2{__reduce_add_sync(kAllLanes, x.x), __reduce_add_sync(kAllLanes, x.y)};
  };
  const uint32_t thread = ptx::thread_index(), lane = thread % kWarpSize;
  const uint2 of_warp = sum_of_warp({static_cast<uint32_t>(own), static_cast<uint32_t>(own >> 32)});
  if (lane == 0) sums[thread / kWarpSize] = of_warp;
  __syncthreads();
  return sum_of_warp(lane < blockDim.x / kWarpSize ? sums[lane] : uint2{});
}

// A warp looks at each index tensor.
__device__ __forceinline__ uint64_t digest_of_indices(const Memo& memo) {
  const uint32_t warp = ptx::thread_index() / kWarpSize;
  if (warp >= memo.watched_count) return 0;
  const core::IndexArray& array = memo.watched[warp];
  const int count = static_cast<int>(array.size);
  constexpr int kAtOnce = 3;
  uint64_t digest = 0;
#pragma unroll 1
  for (int first = ptx::thread_index() % kWarpSize; first < count; first += kAtOnce * kWarpSize) {
    core::IndexArray::Fetched entries[kAtOnce];
#pragma unroll
    for (int k = 0; k < kAtOnce; ++k)
      entries[k] = array.fetch(int64_t{min(first + k * kWarpSize, count - 1)} * array.stride);
#pragma unroll
    for (int k = 0; k < kAtOnce; ++k) {
      // The last entry may count several times, under different places.
      digest += digest_of(memo.key, array.value_of(entries[k]), (warp + 1) << 16 | first + k * kWarpSize);
    }
  }
  return digest;
}

// By the whole block, which meets at the end. The first warp calls prepare() once it has the assignment, unless the
// memo has what that would leave in `extra`. See plan_own_part for `entries_before`, which `extra` must then cover.
template <class Entries, int kExtraWords, class Prepare>
__device__ __forceinline__ void start_block(const AttentionParams& params, PlanningSpace& planning, StartSpace& space,
                                            Assignment& assignment, Entries entries_before,
                                            Remembered<kExtraWords> extra, Prepare prepare) {
  const Memo& memo = params.memo;
  const int thread = ptx::thread_index();
  const int part = params.tiling.by_team.quotient(blockIdx.x);
  const bool plans = params.assignments == nullptr;

  constexpr int kOwnWords = (sizeof(Assignment) - offsetof(Assignment, part)) / 8;
  static_assert(kOwnWords + kExtraWords < kMemoWords);
  const bool has_word = thread < kOwnWords + kExtraWords;
  uint64_t* own_word = thread < kOwnWords ? reinterpret_cast<uint64_t*>(&assignment.part) + thread
                                          : static_cast<uint64_t*>(extra.data) + (thread - kOwnWords);
  uint64_t* entry = memo.entries + blockIdx.x * kMemoWords;
  // The last thread has no other term. It adds the entry's last word, which brings a right checksum to zero.
  const bool has_balance = thread == blockDim.x - 1;
  uint64_t* stored_word = entry + min(thread, kMemoWords - 1);
  uint64_t of_indices = 0;
  if (plans) {
    const uint64_t word = has_word || has_balance ? __ldcg(stored_word) : 0;
    if (thread == blockDim.x - kWarpSize - 1)
      assignment.lookup = params.batch.lookup, assignment.requests = nullptr,
      assignment.entries_before = entries_before;
    ptx::wait_for_previous_kernel();
    of_indices = digest_of_indices(memo);
    if (has_word) memcpy(own_word, &word, sizeof word);
    const uint2 sum = sum_of_block(of_indices + (has_word ? digest_of(memo.key, word, thread) : word), space.sums[0]);
    if ((sum.x | sum.y) == 0) return;

    if (thread < params.batch.requests) planning.requests[thread] = core::resolve_request(params.batch, thread);
    __syncthreads();
  }
  if (thread < kWarpSize) {
    plans ? plan_own_part(params, part, planning, assignment, entries_before)
          : read_assignment(params.assignments + part, assignment);
    __syncwarp();
    prepare();
  }
  if (plans) ptx::fence_async_proxy();  // tensor copies will overwrite the planning space
  __syncthreads();
  if (!plans) return;

  // A caller whose other stream writes the lengths meanwhile has spoilt this call, but must not spoil later ones.
  if (__syncthreads_or(digest_of_indices(memo) != of_indices)) return;
  uint64_t word = 0;
  if (has_word) memcpy(&word, own_word, sizeof word);
  const uint2 sum = sum_of_block(of_indices + (has_word ? digest_of(memo.key, word, thread) : 0), space.sums[1]);
  if (has_word || has_balance) *stored_word = has_word ? word : uint64_t{-sum.y} << 32 | -sum.x;
}

}  // namespace rapt::gpu
