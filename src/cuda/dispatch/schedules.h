// Launches with the memory that they need. A stored plan holds a schedule for each launch that a run could choose, so
// a run never plans again, and whichever launch a graph has captured follows every update.
#pragma once

#include <vector>

#include "cuda/dispatch/kernel.h"
#include "cuda/runtime/memory.h"

namespace rapt::gpu {

class Schedules {
 public:
  Schedules(const core::Dims& dims, std::vector<Launch> launches, const Tensor& scratch, Arena& arena,
            const CudaStream& stream);

  DeviceState& device() const { return *device_; }
  const std::vector<Launch>& launches() const { return launches_; }
  bool has_own_scratch() const { return has_own_scratch_; }

  // For a plan that runs again and again.
  void keep_key_notes(const CudaStream& stream);

  // Leaves the planning to the blocks of the attention kernel.
  void adopt(const core::CheckedBatch& batch, const CudaStream& stream);
  void plan(const core::CheckedBatch& batch, const CudaStream& stream);

  // One for each of the launch's programs.
  std::span<const PlannerParams::Schedule> schedules_of(size_t index) const;

  // `other_scratch` is null for the usual one.
  void run(size_t index, const Call& call, const CudaStream& stream, Sequence sequence, void* other_scratch) const;

 private:
  DeviceState* device_;
  std::vector<Launch> launches_;
  Arena* arena_;
  void* scratch_;
  bool has_own_scratch_;
  int* key_notes_ = nullptr;
  Buffer uploads_;
  Buffer block_plan_memory_;
  Buffer request_memory_;
  PlannerParams planner_{};
  std::vector<PlannerParams::Schedule> schedules_;  // empty where blocks plan for themselves
};

}  // namespace rapt::gpu
