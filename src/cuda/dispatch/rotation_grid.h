// How the threads of the rotation kernels share a row.
#pragma once

#include <algorithm>
#include <bit>

#include "core/rotation.h"
#include "cuda/common/params.h"

namespace rapt::gpu {

// Whether every run of a side is one load and one store of a vector, and a norm's sum stays within a warp.
inline bool has_whole_runs(const core::RotationProblem& problem, const core::RotationSide& side) {
  if (side.heads == 0 || side.dim == 0) return true;
  const bool keeps_type = side.to_dtype == problem.dtype && side.scale.value == 1 && side.scale.per_head == nullptr;
  const bool is_stored_whole =
      core::is_fp8(side.to_dtype) ? side.to.is_aligned_to(8) : keeps_type && side.to.is_aligned_to(16);
  const bool has_simple_norm =
      side.pieces() <= kWarpSize && reinterpret_cast<std::uintptr_t>(side.norm.weight) % 16 == 0;
  return (side.dim | side.pairing.first_channel | side.pairing.pairs) % core::kRunChannels == 0 &&
         side.from.is_aligned_to(16) && side.copy.is_aligned_to(16) && is_stored_whole &&
         (!side.norm.is_on || has_simple_norm);
}

struct RotationGrid {
  uint32_t first_thread[core::RotationProblem::kSides];  // a warp has one side
  core::Divisor lanes[core::RotationProblem::kSides];    // of a head; under a norm, a power of two
  int blocks_per_row;
  bool has_thread_per_piece;  // or else per head, which serves any call

  static RotationGrid of(const core::RotationProblem& problem) {
    RotationGrid grid{};
    grid.has_thread_per_piece =
        core::is_16_bit(problem.dtype) && problem.table.cos.is_aligned_to(16) && problem.table.sin.is_aligned_to(16) &&
        std::ranges::all_of(problem.sides, [&](const auto& side) { return has_whole_runs(problem, side); });
    int threads = 0;
    for (int nth = 0; nth < core::RotationProblem::kSides; ++nth) {
      const core::RotationSide& side = problem.sides[nth];
      const unsigned pieces = grid.has_thread_per_piece ? std::max(side.pieces(), 1) : 1;
      const auto lanes = static_cast<int>(side.norm.is_on ? std::bit_ceil(pieces) : pieces);
      grid.first_thread[nth] = threads, grid.lanes[nth] = core::Divisor::of(lanes);
      threads += core::round_up(side.heads * lanes, kWarpSize);
    }
    grid.blocks_per_row = std::max(core::ceil_div(threads, kRowKernelThreads), 1);
    return grid;
  }
};

const void* rotation_kernel(const RotationGrid& grid, DType dtype);

}  // namespace rapt::gpu
