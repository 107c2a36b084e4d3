#include "cuda/kernels/registry.h"

namespace rapt::gpu {

std::span<const Kernel* const> all_kernels() {
  static constexpr std::array kAll = {&decode::kKernel,      &decode::kTwoBlocks, &prefill::kKernel,
                                      &prefill::kShortTiles, &mixed::kKernel,     &latent::kKernel,
                                      &latent::kFewerHeads,  &striped::kKernel,   &general::kKernel};
  return kAll;
}

}  // namespace rapt::gpu
