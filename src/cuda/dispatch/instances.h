// The kernels in this build. src/cuda/CMakeLists.txt lists the instantiations.
#pragma once

#include <algorithm>
#include <span>
#include <string_view>

#include "cuda/common/params.h"

namespace rapt::gpu {

struct Instance {
  std::string_view family;  // its folder
  DType dtype;              // of Q, unless the family's launch.cc says otherwise
  int dim;
  const char* name;
  const void* function;
};

std::span<const Instance> attention_instances();
const void* planner_kernel();
const void* append_kernel();
const void* merge_kernel();

// The first whose dim fits, or null.
template <class Fits>
const Instance* find_instance(std::string_view family, DType dtype, Fits fits) {
  const auto instances = attention_instances();
  const auto found = std::ranges::find_if(instances, [&](const Instance& instance) {
    return instance.dtype == dtype && instance.family == family && fits(instance.dim);
  });
  return found == instances.end() ? nullptr : &*found;
}

}  // namespace rapt::gpu
