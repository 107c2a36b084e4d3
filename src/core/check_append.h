#pragma once

#include "core/append_problem.h"
#include "rapt/append.h"

namespace rapt::core {

AppendProblem check_append(const Tensor& k, const Tensor& v, const Cache& cache, const Slots& slots);
PackingProblem check_packing(const Tensor& k, const Tensor& k_tail, const PackedCache& cache, const Slots& slots);

}  // namespace rapt::core
