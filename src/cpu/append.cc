#include <omp.h>

#include <cstring>

#include "cpu/cpu.h"

namespace rapt::cpu {
namespace {

constexpr std::int64_t kChannelsWorthThreads = 1 << 15;

void write_row(const core::AppendProblem& problem, const core::AppendSide& side, int row, core::KeyPlace place) {
  for (int head = 0; head < problem.heads; ++head) {
    const char* from = side.from.row(row, head);
    char* to = side.to.row(place, head);
    if (problem.copies_bits(side)) {
      std::memmove(to, from, static_cast<std::size_t>(side.dim) * core::size_of(problem.to_dtype));
    } else {
      const float scale = side.scale.at(0, head);
      for (int channel = 0; channel < side.dim; ++channel)
        core::append_element(problem, side, from, to, channel, scale);
    }
  }
}

}  // namespace

void append(const core::AppendProblem& problem) {
  std::vector<core::Destination> destinations(problem.rows);
  for (int row = 0; row < problem.rows; ++row) {
    destinations[row] = core::find_destination(problem, row);
    destinations[row].fault.raise();
  }
  const std::int64_t channels = std::int64_t{problem.rows} * problem.heads * (problem.k.dim + problem.v.dim);
  // Threads own slots rather than rows, so that of two rows for one slot the later always wins.
#pragma omp parallel if (channels >= kChannelsWorthThreads)
  for (int row = 0; row < problem.rows; ++row) {
    const core::KeyPlace place = destinations[row].place;
    if (!destinations[row].is_written || (place.page + place.slot) % omp_get_num_threads() != omp_get_thread_num()) {
      continue;
    }
    write_row(problem, problem.k, row, place);
    write_row(problem, problem.v, row, place);
  }
}

}  // namespace rapt::cpu
