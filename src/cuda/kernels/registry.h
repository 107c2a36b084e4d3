// The descriptions of all attention kernels, and what one kernel's launch.cc takes from another's.
#pragma once

#include "cuda/dispatch/kernel.h"
#include "cuda/kernels/prefill/config.h"

namespace rapt::gpu {

namespace decode {
inline constexpr Features kAccepts = kCommonOptions.with(
    {Feature::kBias, Feature::kUnusualOutput, Feature::kQueriesNotForTma, Feature::kOutputNotForTma});
extern const Kernel kKernel;
extern const Kernel kTwoBlocks;  // on each SM, with half of the warps each
bool stores_new_rows(const core::Tiling& tiling, const core::NewRows& new_rows);
void start_with_chores(const Start& usual);
}  // namespace decode

namespace prefill {
inline constexpr Features kAccepts =
    kCommonOptions.with({Feature::kBias, Feature::kUnlikeSources, Feature::kLargePool});
extern const Kernel kKernel;
extern const Kernel kShortTiles;  // of one warpgroup, to spread a small batch over more SMs
std::optional<Launch> launch_of(const Instance* instance, const Target& target, bool has_short_tiles = false);
TensorMaps make_maps(const Start& start);
}  // namespace prefill

namespace mixed {
extern const Kernel kKernel;
}

namespace latent {
extern const Kernel kKernel;
extern const Kernel kFewerHeads;  // per tile: for more tokens each, or to spread a small batch over more SMs

// For both MLA kernels.
const Instance* find_instance_for(std::string_view family, core::Dims dims);
const Instance& instance_for(const Instance& found, const core::Problem& problem);
void split_off_tails(core::Problem& problem);
}  // namespace latent

namespace striped {
extern const Kernel kKernel;
}

namespace general {
extern const Kernel kKernel;
}

}  // namespace rapt::gpu
