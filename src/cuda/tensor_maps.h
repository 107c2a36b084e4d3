// Describing a problem's tensors to the tensor copy engine.
#pragma once

#include "core/check_batch.h"
#include "cuda/kernels/latent/layout.h"
#include "cuda/kernels/prefill/layout.h"

namespace rapt::gpu {

// Whether the strides of Q, its tail or the output suit tensor copies.
bool can_map_packed(const core::Problem& problem, const core::RowsView& rows);

latent::TensorMaps make_latent_maps(const core::Problem& problem, const core::KeyForm& form,
                                    const core::Tiling& tiling);
prefill::TensorMaps make_prefill_maps(const core::Problem& problem, const core::KeyForm& form,
                                      const core::Tiling& tiling);

}  // namespace rapt::gpu
