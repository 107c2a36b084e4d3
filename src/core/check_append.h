#pragma once

#include "core/append_problem.h"
#include "core/require.h"
#include "rapt/append.h"

namespace rapt::core {

// A scale by which values are divided as they are stored.
ScaleView check_scale(const Named& head_scales, float scale, Device device, int64_t heads);

AppendProblem check_append(const Tensor& k, const Tensor& v, const Cache& cache, const Slots& slots);
PackingProblem check_packing(const Tensor& k, const Tensor& k_tail, const PackedCache& cache, const Slots& slots);

}  // namespace rapt::core
