#pragma once

#include "core/merge_problem.h"
#include "rapt/merge.h"

namespace rapt::core {

// [rows, heads, dim] of the result that these call for.
ResultShape merged_shape(std::span<const Partial> partials);

MergeProblem check_merge(std::span<const Partial> partials, const Partial& result, const MergeOptions& options);

}  // namespace rapt::core
