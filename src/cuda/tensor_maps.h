// Describing a problem's tensors to the tensor copy engine.
#pragma once

#include "core/check_batch.h"
#include "cuda/kernels/latent/layout.h"
#include "cuda/kernels/prefill/layout.h"

namespace rapt::gpu {

// The prefill kernel has no other way to load Q.
bool can_map_queries(const core::Problem& problem);

latent::TensorMaps make_latent_maps(const core::Problem& problem, const core::KeyForm& form);
prefill::TensorMaps make_prefill_maps(const core::Problem& problem, const core::KeyForm& form,
                                      const core::Tiling& tiling);

}  // namespace rapt::gpu
