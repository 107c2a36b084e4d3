#include <omp.h>

#include "cpu/cpu.h"

namespace rapt::cpu {

void rotate(const core::RotationProblem& problem) {
  constexpr std::int64_t kChannelsWorthThreads = 1 << 13;
  const auto& sides = problem.sides;
  for (int row = 0; row < problem.rows; ++row)
    problem.fault_of(row, problem.destination_of(sides[problem.reporting_side()], row), problem.position_of(row))
        .raise();
  std::int64_t channels = 0;
  for (const core::RotationSide& side : sides) channels += std::int64_t{problem.rows} * side.heads * side.dim;
#pragma omp parallel if (channels >= kChannelsWorthThreads)
  for (int row = 0; row < problem.rows; ++row) {
    for (const core::RotationSide& side : sides) {
      const core::Destination destination = problem.destination_of(side, row);
      // As in append, threads own slots, so that of two rows for one slot the later always wins.
      const std::int64_t owner = destination.is_written ? destination.place.page + destination.place.slot : row;
      if (owner % omp_get_num_threads() != omp_get_thread_num()) continue;
      for (int head = 0; head < side.heads; ++head) core::rotate_head(problem, side, row, head, destination);
    }
  }
}

}  // namespace rapt::cpu
