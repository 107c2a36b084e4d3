// The GPU's choices: a kernel and a split policy.
#pragma once

#include <vector>

#include "cuda/dispatch/select.h"
#include "tuning/choice.h"

namespace rapt::gpu {

struct TunedLaunch {
  tuning::Choice choice;
  size_t index;
};

// Another split policy needs schedules of its own, so its launch is appended to `launches`, where `choose_launch` never
// prefers it to the usual one.
std::vector<TunedLaunch> add_tuned(std::vector<Launch>& launches, const std::vector<tuning::Choice>& choices);

struct Pick {
  size_t index;
  const tuning::Choice* choice;  // null if the launch is the usual one
};

// The launch of `choice` if there is one and it can serve the call, or else the usual one.
Pick pick_launch(const std::vector<Launch>& launches, const std::vector<TunedLaunch>& tuned, const Call& call,
                 const tuning::Choice* choice);

// If the thread has one.
void fill_survey(const std::vector<Launch>& launches, const Call& call, Pick taken);

}  // namespace rapt::gpu
