// Describing a problem's tensors to the TMA copy engine.
#pragma once

#include "core/check_batch.h"
#include "cuda/kernels/latent/config.h"
#include "cuda/kernels/prefill/config.h"

namespace rapt::gpu {

// Whether the strides of Q, its tail or the output suit TMA copies.
bool can_map_packed(const core::Problem& problem, const core::RowsView& rows);

latent::TensorMaps make_latent_maps(const core::Problem& problem, const core::KeyForm& form,
                                    const core::Tiling& tiling);
prefill::TensorMaps make_prefill_maps(const core::Problem& problem, const core::KeyForm& form,
                                      const core::Tiling& tiling);

}  // namespace rapt::gpu
