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

void pack_row(const core::PackingProblem& problem, int row, core::KeyPlace place) {
  const core::Record& record = problem.record;
  char* codes = problem.codes.row(place, 0);
  const int group = 1 << record.log2_group;
  for (int first = 0; first < record.codes; first += group) {
    float largest = 0;
    for (int channel = first; channel < first + group; ++channel)
      largest = std::fmax(largest, std::abs(problem.channel(row, channel)));
    const int exponent = core::Record::exponent_for(largest);
    record.store_scale(problem.scales.row(place, 0), first, exponent);
    for (int channel = first; channel < first + group; ++channel)
      codes[channel] = static_cast<char>(core::Record::code_of(problem.channel(row, channel), exponent));
  }
  for (int channel = record.codes; channel < record.channels(); ++channel) {
    core::store_wide_number(codes + record.wide_offset, DType::kBFloat16, channel - record.codes,
                            problem.channel(row, channel));
  }
}

template <class Write>
void for_each_written_row(const core::Placing& placing, std::int64_t row_channels, Write write) {
  std::vector<core::Destination> destinations(placing.rows);
  for (int row = 0; row < placing.rows; ++row) {
    destinations[row] = core::find_destination(placing, row);
    destinations[row].fault.raise();
  }
  // Threads own slots rather than rows, so that of two rows for one slot the later always wins.
#pragma omp parallel if (placing.rows * row_channels >= kChannelsWorthThreads)
  for (int row = 0; row < placing.rows; ++row) {
    const core::KeyPlace place = destinations[row].place;
    if (destinations[row].is_written && (place.page + place.slot) % omp_get_num_threads() == omp_get_thread_num())
      write(row, place);
  }
}

}  // namespace

void append(const core::AppendProblem& problem) {
  for_each_written_row(problem.placing, std::int64_t{problem.heads} * (problem.k.dim + problem.v.dim),
                       [&](int row, core::KeyPlace place) {
                         write_row(problem, problem.k, row, place);
                         write_row(problem, problem.v, row, place);
                       });
}

void append_packed(const core::PackingProblem& problem) {
  for_each_written_row(problem.placing, problem.record.channels(),
                       [&](int row, core::KeyPlace place) { pack_row(problem, row, place); });
}

void store_new_rows(const core::NewRows& new_rows) {
  for (const core::RotationProblem& rotation : new_rows.rotations) rotate(rotation);
  if (new_rows.append) append(*new_rows.append);
  if (new_rows.packing) append_packed(*new_rows.packing);
}

}  // namespace rapt::cpu
