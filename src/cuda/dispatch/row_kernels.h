// The launches that bring new rows into a cache.
#pragma once

#include "core/chores.h"
#include "cuda/runtime/stream.h"

namespace rapt::gpu {

void store_new_rows(const core::NewRows& new_rows, const CudaStream& stream);

}  // namespace rapt::gpu
