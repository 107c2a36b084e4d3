// The kernels in this build. CMakeLists.txt beside this file lists the instantiations.
#pragma once

#include <span>

#include "cuda/common/params.h"

namespace rapt::gpu {

enum class Family : core::uint8_t { decode, prefill, mixed, latent, striped, general };

constexpr bool has_latent_rows(Family family) { return family == Family::latent || family == Family::striped; }

struct KernelEntry {
  Family family;
  DType dtype;  // of the cache for decode, else of Q
  int dim;
  const char* name;
  const void* function;
};

std::span<const KernelEntry> attention_kernels();
const void* planner_kernel();
const void* append_kernel();
const void* merge_kernel();

}  // namespace rapt::gpu
