// Describing a problem's tensors to the tensor copy engine.
#pragma once

#include "core/check_batch.h"
#include "cuda/kernels/prefill/layout.h"

namespace rapt::gpu {

// The prefill kernel has no other way to load Q.
bool can_map_queries(const core::Problem& problem);

prefill::TensorMaps make_tensor_maps(const core::Problem& problem, const core::KeyForm& form,
                                     const core::Tiling& tiling);

}  // namespace rapt::gpu
