// The GPU's choices: a variant, the stages of decode, and the split policy.
#pragma once

#include <vector>

#include "cuda/launch_choice.h"
#include "tuning/choice.h"

namespace rapt::gpu {

struct TunedLaunch {
  tuning::Choice choice;
  Launch launch;
  size_t index;  // of the launch on whose schedules it runs
};

// Choices that differ only in their stages share schedules. Another split policy needs its own, so its launch is
// appended to `launches`, where `choose_launch` never prefers it to the usual one.
std::vector<TunedLaunch> add_tuned(const DeviceState& device, std::vector<Launch>& launches, const core::Dims& dims,
                                   const std::vector<tuning::Choice>& choices);

struct Pick {
  size_t index;
  const Launch& launch;
  const tuning::Choice* choice;  // null if the launch is the usual one
};

// The launch of `choice` if there is one and it can serve the call, or else the usual one.
Pick pick_launch(const DeviceState& device, const std::vector<Launch>& launches, const std::vector<TunedLaunch>& tuned,
                 const Call& call, const tuning::Choice* choice);

// If the thread has one. `choice` is that which the launch came from, or null.
void fill_survey(const DeviceState& device, const std::vector<Launch>& launches, const Call& call, const Launch& taken,
                 const tuning::Choice* choice);

}  // namespace rapt::gpu
