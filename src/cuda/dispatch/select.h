// The launches that exist for a shape, and which of them a call takes.
#pragma once

#include <vector>

#include "core/policy.h"
#include "cuda/dispatch/kernel.h"

namespace rapt::gpu {

std::vector<Launch> possible_launches(const GpuLimits& gpu, const core::Dims& dims, core::Policy policy);

// An index into `launches`.
size_t choose_launch(const std::vector<Launch>& launches, const Call& call);

// Whether a tuning table may give the call this launch instead.
bool may_replace_choice(const Launch& launch, const Call& call);

}  // namespace rapt::gpu
