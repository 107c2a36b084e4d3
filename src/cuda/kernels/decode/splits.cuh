// Who merges a split unit, settled while its keys are still being read.
//
// Counting arrivals after the partial results are out would add two trips to L2, a fifth of a short call. Instead a
// block marks its slot as pending when it begins a piece, and counts itself in at once. The last to do so knows that
// all the others are running, so it can wait for their results. It merges after its own last job, so nobody waits for
// a block that is itself waiting.
#pragma once

#include "cuda/parts/completion.cuh"

namespace rapt::gpu::decode {

class Splits {
 public:
  __device__ void init(int math_warps) {
    for (int end = 0; end < kEnds; ++end) is_marked_[end].init(math_warps), items_[end].pieces = 0;
    is_settled_.init(kEnds);
  }

  // Chunks are too many to leave to the end.
  static __device__ bool has(const AttentionParams& params, const core::Item& item) {
    return item.pieces > 1 && params.tiling.most_chunks == 0;
  }

  // By the scheduler's first lane.
  __device__ void add(const core::Item& item) { items_[end_of(item)] = item; }

  // By each math warp, once the previous kernel has ended.
  __device__ void begin(const core::Item& item, const Completion<kDecodeMath>& completion) {
    completion.mark_pending();
    __syncwarp();
    if (lane_index() == 0) is_marked_[end_of(item)].arrive();
  }

  // By the scheduler warp, after its last job. Leaves the items that this block merges.
  __device__ void count_in(const Partials& partials) {
    const int end = lane_index();
    if (end >= kEnds) return;
    if (core::Item& item = items_[end]; item.pieces > 0) {
      uint32_t* counter = partials.arrivals + item.first_worker;
      is_marked_[end].wait(0);
      if (ptx::add_in_order(counter, 1) + 1 == item.pieces) {
        *counter = 0;
      } else {
        item.pieces = 0;
      }
    }
    is_settled_.arrive();
  }

  // By the math warps, at the end of a job that is known to be their last.
  __device__ bool merges(const core::Item& item) {
    is_settled_.wait(0);
    return items_[end_of(item)].pieces > 0;
  }

  // By the math warps, after their last job: the other items.
  template <class Visit>
  __device__ void for_each_left_to_merge(Visit visit) {
    is_settled_.wait(0);
#pragma unroll 1
    for (const core::Item& item : items_) {
      if (item.pieces > 0 && !item.is_final) visit(item);
    }
  }

 private:
  // Only a part's first item can continue a unit, and only its last can begin one.
  static constexpr int kEnds = 2;
  static __device__ int end_of(const core::Item& item) { return item.piece == 0 ? 1 : 0; }

  core::Item items_[kEnds];
  ptx::Barrier is_marked_[kEnds];
  ptx::Barrier is_settled_;
};

}  // namespace rapt::gpu::decode
