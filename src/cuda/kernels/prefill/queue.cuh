// The requests near a worker's place in the queue of core/dynamic_scheduler.h. Each lane of its scheduler warp holds
// one, so that a claim is usually the only trip to memory on the way to a job.
#pragma once

#include "cuda/kernels/prefill/shared.cuh"

namespace rapt::gpu::prefill {

class QueueWindow {
 public:
  __device__ __forceinline__ QueueWindow(const AttentionParams& params, Assignment& assignment,
                                         const Progress& progress)
      : params_(params), assignment_(assignment), progress_(progress) {}

  // To the entry claimed last, and those only grow. Returns whether this lane has its request.
  __device__ __forceinline__ bool move_on() {
    if (lanes_up_to_entry() == kAllLanes) {
      int first = assignment_.part.begin.request;
      for (look(first); lanes_up_to_entry() == kAllLanes; look(first)) first += kWarpSize - 1;
      if (lane_index() == 0) assignment_.part.begin.request = first;
      request_ =
          RequestSource{params_.batch, assignment_.requests}[min(first + lane_index(), assignment_.request_count - 1)];
      __syncwarp();
      look(assignment_.part.begin.request);  // again, as resolving a request takes all registers
    }
    return lanes_up_to_entry() >> lane_index() == 1;
  }

  // By that lane.
  __device__ __forceinline__ core::Part part() const {
    return core::queued_part(params_.tiling, request_, assignment_.part.begin.request + lane_index(),
                             entry() - entries_before_);
  }

 private:
  __device__ uint32_t entry() const { return assignment_.queue_entries - 1 - progress_.entries_left; }
  __device__ uint32_t lanes_up_to_entry() const { return __ballot_sync(kAllLanes, entries_before_ <= entry()); }

  __device__ void look(int first) {
    const volatile uint32_t* entries_before = assignment_.entries_before;
    entries_before_ = entries_before[min(first + lane_index(), assignment_.request_count)];
  }

  const AttentionParams& params_;
  Assignment& assignment_;  // whose part begins at the first lane's request
  const Progress& progress_;
  uint32_t entries_before_ = 0;  // the lane's request. With 0 in all lanes, the first entry loads the window
  core::Request request_;
};

}  // namespace rapt::gpu::prefill
