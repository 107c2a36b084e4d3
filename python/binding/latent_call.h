// FlashMLA's decode call. It has no plan to keep and is short on the GPU, so its time is mostly the host's: this takes
// its tensors as they come, where the general call would need four torch views.
#pragma once

#include "torch_bridge.h"

namespace rapt::binding {

nb::tuple attend_to_latents(nb::handle q, nb::handle k_cache, nb::handle block_table, nb::handle cache_seqlens,
                            nb::handle head_dim_v, nb::handle scale, bool causal);

}  // namespace rapt::binding
