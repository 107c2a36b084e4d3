// Which of its split units a block merges, settled while their keys are still being read.
//
// Meeting after the partial results are out would add two trips to L2, a fifth of a short call. Instead a block marks
// its slot as pending when it begins a split, and meets the others at once. It then knows that they are running, and
// only has to poll for their results. It merges after its own last job, so nobody waits for a block that is waiting.
#pragma once

#include "cuda/common/split_kv.cuh"
#include "cuda/common/threads.cuh"
#include "cuda/common/trace.cuh"

namespace rapt::gpu {

class Splits {
 public:
  __device__ void init(int marking_warps, int math_warps) {
    for (End& end : ends_) end.is_marked.init(marking_warps), end.is_settled.init(1), end.item.splits = 0;
    has_finished_.init(math_warps);
  }

  // By the scheduler's first lane.
  __device__ void add(const core::WorkItem& item) { end_of(item).item = item; }

  // Each warp that marks the item's slot arrives here.
  __device__ ptx::MBarrier& is_marked(const core::WorkItem& item) { return end_of(item).is_marked; }

  // By the scheduler warp, after its last job.
  __device__ __forceinline__ void settle(const Partials& partials) {
    __syncwarp();
    if (lane_index() >= kEnds) return;
    End& end = ends_[lane_index()];
    if (end.item.splits == 0) return end.is_settled.arrive();
    const long long start = clock64();
    end.is_marked.wait(0);
    Meeting meeting(partials.arrivals + end.item.first_worker, end.item.splits);
    end.takes_all = meeting.inherits();
    long long deadline = 0;
    end.is_complete = meeting.wait_and_leave([&] {
      if (deadline == 0 && has_finished_.test(0)) deadline = Meeting::deadline_of_block_since(start);
      return (deadline == 0 || clock64() < deadline) && !ptx::timed_out();
    });
    end.is_settled.arrive();
    meeting.end();
  }

  // By the math warps, after their last job. merge_slices(item, takes_all) merges the block's slices, or all.
  template <class MergeSlices>
  __device__ __forceinline__ void merge(const AttentionParams& params, Tracer& tracer, bool keeps_trace,
                                        MergeSlices merge_slices) {
    has_finished_.arrive_if(lane_index() == 0);
#pragma unroll 1
    for (End& end : ends_) {
      end.is_settled.wait(0);
      if (end.item.splits == 0) continue;
      tracer.begin(params, keeps_trace, core::Event::kReduction);
      if (end.is_complete) merge_slices(end.item, end.takes_all);
      tracer.end(params, keeps_trace);
    }
  }

 private:
  struct End {
    core::WorkItem item;
    ptx::MBarrier is_marked;
    ptx::MBarrier is_settled;
    bool is_complete;  // if not, the last block to arrive merges this one's share
    bool takes_all;
  };

  // Only a part's first item can continue a unit, and only its last can begin one.
  static constexpr int kEnds = 2;
  __device__ End& end_of(const core::WorkItem& item) { return ends_[item.split == 0 ? 1 : 0]; }

  End ends_[kEnds];
  ptx::MBarrier has_finished_;
};

}  // namespace rapt::gpu
