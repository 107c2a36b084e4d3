// How the blocks of a split unit wait for each other, so that each can combine a share of its rows.
#pragma once

#include "cuda/common/counters.cuh"
#include "cuda/common/threads.cuh"
#include "cuda/common/trace.cuh"

namespace rapt::gpu {

// How a block's wait has ended.
struct Meeting {
  bool have_all_come;        // then it may combine its share
  bool takes_all;            // it came last, after some other had given up
  bool has_nobody_given_up;  // before the last arrived, so each share is combined once
};

// By one warp, some barrier after the block has stored its partial result.
class Arrival {
 public:
  __device__ __forceinline__ void count_in(const core::WorkItem& item, const Counters& counters) {
    counter_ = counters.at(item.first_worker), splits_ = item.splits;
    before_ = ptx::atom_add_acq_rel_if(lane_index() == 0, counter_, 1);
  }

  // A block that has not started may be waiting for this one's SM, and one that saw other lengths never comes. So a
  // block may give up.
  __device__ __forceinline__ Meeting meet(const AttentionParams& params, long long start_clock,
                                          bool waits = true) const {
    constexpr uint32_t kGivenUp = 1 << 16;
    constexpr int kStartClocks = 8000, kPatienceClocks = 50'000;
    const uint32_t splits = uniform(splits_);
    uint32_t seen = uniform(before_) + 1;
    const auto have_all_come = [&] { return seen % kGivenUp == splits; };
    const bool takes_all = have_all_come() && seen >= kGivenUp;
    // Blocks that started together end further apart the longer they ran.
    const long long now = clock64(), expected = now + (now - start_clock) / 4;
    for (; waits && !have_all_come() && seen < kGivenUp; seen = uniform(ptx::ld_acquire(counter_))) {
      const long long late = clock64() - expected;
      if (uniform(late > kStartClocks && (late > kPatienceClocks || !Counters::have_all_blocks_started(params)))) break;
    }
    if (waits && !have_all_come()) seen = uniform(ptx::atom_add_acq_rel_if(lane_index() == 0, counter_, kGivenUp));
    return {have_all_come(), takes_all, seen < kGivenUp};
  }

 private:
  uint32_t* counter_ = nullptr;
  uint32_t splits_ = 0;
  uint32_t before_ = 0;
};

// For a kernel whose blocks note their split units, in shared memory, and meet the others after their last item. A unit
// has as many shares as splits.
class SharedCombine {
 public:
  __device__ void init() {
    count_ = 0;
    start_clock_ = clock64();
  }

  // By one thread, some barrier before `run`.
  __device__ __forceinline__ void note(const AttentionParams& params, const core::WorkItem& item) {
    if (item.splits > 1 && !params.tiling.has_chunks()) copy_words(units_[count_++].item, item);
  }

  // Calls prepare(item, share) for the shares that may fall to this block, the first time while it waits. What that
  // returns combines the share, and is told whether nobody else reads it.
  template <NamedBarrier kBarrier, class Prepare>
  __device__ __forceinline__ void run(const AttentionParams& params, const Counters& counters, Tracer& tracer,
                                      Threads<kBarrier> threads, Prepare prepare) {
    const int count = uniform(count_), warp = uniform(threads.index / kWarpSize);
    if (count == 0) return;
    threads.sync();
    // A warp each, so that both arrivals are out before either wait.
    Arrival arrival;
    if (warp < count) arrival.count_in(units_[warp].item, counters);
#pragma unroll 1
    for (int index = 0, done = 0; index < count;) {
      const core::WorkItem& item = units_[index].item;
      const int splits = uniform(item.splits), share = item.split + done;
      if (done == 0) tracer.begin(params, threads.index == 0, core::Event::kReduction);
      const auto combine = prepare(item, share < splits ? share : share - splits);
      if (index + done == 0) {
        if (warp < count) {
          const Meeting meeting = arrival.meet(params, start_clock_);
          if (lane_index() == 0) units_[warp].meeting = meeting;
        }
        __syncwarp();
        threads.sync();
      }
      const Meeting meeting = units_[index].meeting;
      if (uniform(meeting.have_all_come) != 0) combine(meeting.has_nobody_given_up);
      if (uniform(meeting.takes_all) != 0 && ++done < splits) continue;
      tracer.end(params, threads.index == 0);
      ++index, done = 0;
    }
  }

 private:
  struct SplitUnit {
    core::WorkItem item;
    Meeting meeting;
  };

  SplitUnit units_[2];  // only a part's first item and its last can be split
  long long start_clock_;
  int count_;
};

}  // namespace rapt::gpu
