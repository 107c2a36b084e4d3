// Index tensors that a GPU call was given on the CPU.
#pragma once

#include "core/check_batch.h"
#include "cuda/runtime/memory.h"

namespace rapt::gpu {

// Copies them all at once, without waiting for the stream, and returns the view that points to the copies.
core::BatchView upload(const core::CheckedBatch& batch, Buffer& buffer, Arena& arena, const CudaStream& stream);

}  // namespace rapt::gpu
