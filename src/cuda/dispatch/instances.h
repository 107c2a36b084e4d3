// The kernels in this build. src/cuda/CMakeLists.txt lists the instantiations.
#pragma once

#include <algorithm>
#include <span>
#include <string_view>

#include "cuda/common/params.h"

namespace rapt::gpu {

struct Instance {
  std::string_view family;  // its folder
  DType q_dtype;
  int qk_dim;
  int v_dim;
  DType kv_dtype;
  Sparsity sparsity;
  const char* name;
  const void* function;

  bool has_dims(int of_keys, int of_values) const { return qk_dim == of_keys && v_dim == of_values; }

  // In a wgmma kernel. One for 16 bits can take an FP8 cache too, but its loaders must then dequantise as they go.
  bool copies_as_stored(const core::Dims& dims) const { return core::is_fp8(kv_dtype) == core::is_fp8(dims.kv_dtype); }
};

std::span<const Instance> attention_instances();
const void* planner_kernel();
const void* append_kernel();
const void* packing_kernel();
const void* merge_kernel();

// The first that has the types and room for the dims, or null. One for lists of keys in any type takes records too.
inline const Instance* find_instance(std::string_view family, const core::Dims& dims) {
  const auto instances = attention_instances();
  const auto found = std::ranges::find_if(instances, [&](const Instance& instance) {
    const bool takes_any_list = instance.sparsity == Sparsity::kListed && instance.kv_dtype == kAnyType;
    if (instance.sparsity != dims.sparsity && !(takes_any_list && dims.sparsity == Sparsity::kPacked)) return false;
    return (instance.q_dtype == dims.dtype || instance.q_dtype == kAnyType) &&
           (instance.kv_dtype == dims.kv_dtype || instance.kv_dtype == kAnyType) && instance.qk_dim >= dims.head_dim &&
           instance.v_dim >= dims.v_dim && instance.family == family;
  });
  return found == instances.end() ? nullptr : &*found;
}

// The same where tile::Types holds. An instantiation for FP8 copies 16 codes at a time, and no other takes FP8 queries.
inline const Instance* find_wgmma_instance(std::string_view family, core::Dims dims) {
  const bool has_whole_chunks = dims.head_dim % 16 == 0 && dims.v_dim % 16 == 0;
  if (core::is_fp8(dims.kv_dtype)) dims.kv_dtype = has_whole_chunks ? DType::kE4M3 : kAnyType;
  const Instance* found = find_instance(family, dims);
  return found != nullptr && core::is_fp8(found->q_dtype) == core::is_fp8(dims.dtype) ? found : nullptr;
}

}  // namespace rapt::gpu
