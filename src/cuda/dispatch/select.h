// Which of the possible launches a call takes.
#pragma once

#include <optional>
#include <vector>

#include "core/check_batch.h"
#include "cuda/dispatch/kernel.h"

namespace rapt::gpu {

struct Call {
  const core::CheckedBatch& batch;
  const core::Problem& problem;
  bool has_plan;
  bool is_captured;  // and so may have to serve other lengths
};

// An index into `launches`.
size_t choose_launch(const std::vector<Launch>& launches, const Call& call);

// Whether a tuning table may give the call this launch instead.
bool may_replace_choice(const Launch& launch, const Call& call);

bool mixed_can_serve(const std::vector<Launch>& launches, const core::KeyForm& form, const core::Problem& problem);

// Known only of uniform queries.
std::optional<core::Event> kind_of_all(const core::BatchView& batch, int group);

bool inputs_are_aligned(const core::Problem& problem);

}  // namespace rapt::gpu
