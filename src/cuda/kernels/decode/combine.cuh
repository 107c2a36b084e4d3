// The sum of a decode unit's splits. The bits follow from the number of splits alone, whichever block adds them.
#pragma once

#include "cuda/common/meeting.cuh"
#include "cuda/kernels/decode/scheduler.cuh"

namespace rapt::gpu::decode {

// By the math warps, once they have stored the job's partial result.
template <class C>
class Combine {
 public:
  __device__ __forceinline__ Combine(const AttentionParams& params, Control& control, const Job& job,
                                     uint32_t row_vectors, int warp)
      : params_(params),
        control_(control),
        job_(job),
        row_vectors_(row_vectors),
        vectors_(uniform(job.item.rows()) * row_vectors),
        splits_(uniform(job.item.splits)),
        lanes_(SplitLanes::for_one_trip(splits_, kSplitsAtOnce)),
        warp_(warp) {}

  // Waiting for the other blocks costs about a trip, so the last to arrive does all if it needs only one.
  __device__ __forceinline__ void run(Threads<kDecodeMath> threads, bool keeps_trace) const {
    const core::WorkItem& item = job_.item;
    const bool is_shared = turns() > params_.math_warps && splits_ > 2;
    if (!is_shared &&
        is_last_to_arrive(item, control_.counters, item.first_worker, kDecodeMath, threads.count, threads.index == 0)) {
      control_.tracer.begin(params_, keeps_trace, core::Event::kReduction);
      take_share(0, 1);
    }
    if (!ptx::unhoisted_value(is_shared)) return;  // as an else, the rest would come first in the code
    // The block of the last split may have further items, so it has no share.
    const int shares = min(splits_ - 1, turns()), share = uniform(item.split);
    if (share == 0) control_.tracer.begin(params_, keeps_trace, core::Event::kReduction);  // for all of them
    Meeting meeting{};
    threads.sync();
    if (warp_ == 0) {
      Arrival arrival;
      arrival.count_in(item, control_.counters);
      meeting = arrival.meet(params_, control_.start_clock, share < shares);
    }
    const bool takes_all = threads.any(meeting.takes_all);
    if (takes_all || threads.any(meeting.have_all_come && share < shares))
      take_share(takes_all ? 0 : share, takes_all ? 1 : shares);
  }

 private:
  static constexpr int kSplitsAtOnce = 8;
  static constexpr int kRowFloats = partial_row_floats(C::kVDim), kSlotFloats = C::layout().slot_floats();

  __device__ int turns() const { return core::ceil_div<uint32_t>(vectors_ << lanes_.log2_count, kWarpSize); }

  __device__ __forceinline__ void take_share(int share, int shares) const {
#pragma unroll 1
    for (int turn = share + warp_ * shares; turn < turns(); turn += params_.math_warps * shares) take(turn);
  }

  __device__ __forceinline__ void take(int turn) const {
    const int first_split = lanes_.first_split(splits_), own_splits = lanes_.own_splits(splits_);
    const uint32_t vector = turn * lanes_.turn_vectors() + lanes_.vector_in_turn();
    const uint32_t row = min(vector, vectors_ - 1) / row_vectors_, channel = vector % row_vectors_ * 4;
    const float* first_row =
        params_.partials.slots + ((job_.item.first_slot + first_split) * kSlotFloats + row * kRowFloats);
    auto sum = sum_of_splits<FloatVector, kSplitsAtOnce>(
        own_splits, FloatRows{first_row, kSlotFloats, C::kVDim, static_cast<int>(channel)});
    lanes_.add_up(sum);
    if (lanes_.nth() == 0 && vector < vectors_) job_.rows[row].store<C::kIsPlain>(params_, channel, sum);
    __syncwarp();
  }

  const AttentionParams& params_;
  Control& control_;
  const Job& job_;
  uint32_t row_vectors_;
  uint32_t vectors_;
  int splits_;
  SplitLanes lanes_;
  int warp_;
};

}  // namespace rapt::gpu::decode
