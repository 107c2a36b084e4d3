// The GPU's choices: a variant, the stages of decode, and the split policy.
#pragma once

#include <optional>
#include <vector>

#include "cuda/launch_choice.h"
#include "tuning/choice.h"

namespace rapt::gpu {

// One of the `usual` launches, changed as the choice says. Empty if this build or this device cannot do that.
std::optional<Launch> tuned_launch(const DeviceState& device, const std::vector<Launch>& usual, const core::Dims& dims,
                                   const tuning::Choice& choice);

struct TunedLaunch {
  tuning::Choice choice;
  Launch launch;
  size_t index;  // of the launch on whose schedules it runs
};

// For a stored plan. Choices that differ only in their stages share schedules. Another split policy needs its own, so
// its launch is appended to `launches`, where `choose_launch` never prefers it to the usual one.
std::vector<TunedLaunch> add_tuned(const DeviceState& device, std::vector<Launch>& launches, const core::Dims& dims,
                                   const std::vector<tuning::Choice>& choices);

// If the thread has one. `choice` is that which the launch came from, or null.
void fill_survey(const DeviceState& device, const std::vector<Launch>& launches, const Call& call, const Launch& taken,
                 const tuning::Choice* choice);

}  // namespace rapt::gpu
