// Whether PDL pays for the next kernel of a stream that is being captured. In a graph it saves microseconds after a
// kernel that triggers early, and costs half of one after any other.
#pragma once

#include "cuda/runtime/stream.h"

namespace rapt::gpu {

// CUDA does not tell which kernels do. But another library's is likely to if it was launched with PDL itself.
bool follows_early_trigger(const CudaStream& stream);

// After the launch of one of Rapt's that does.
void note_early_trigger(const CudaStream& stream);

}  // namespace rapt::gpu
