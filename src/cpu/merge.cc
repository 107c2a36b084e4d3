#include <algorithm>
#include <array>

#include "cpu/cpu.h"
#include "cpu/kernel.h"
#include "cpu/store.h"

namespace rapt::cpu {
namespace {

constexpr std::int64_t kChannelsWorthThreads = 1 << 15;
constexpr int kChunkChannels = 256;

void merge_head(const core::MergeProblem& problem, const Kernel& kernel, int row, int head) {
  const core::SoftmaxState merged = problem.merged_state(row, head);
  const float normaliser = merged.normaliser();
  for (std::ptrdiff_t first = 0; first < problem.dim; first += kChunkChannels) {
    const int count = std::min(kChunkChannels, problem.dim - static_cast<int>(first));
    std::array<float, kChunkChannels> sums{};
    problem.for_each_part(row, head, [&](core::SoftmaxState part, const char* out) {
      if (part.reference == -core::kInfinity) return;  // its output may be anything
      std::array<float, kChunkChannels> values;
      kernel.widen(out + first * core::size_of(problem.dtype), problem.dtype, count, values.data());
      const float weight = part.weight_at(merged.reference);
#pragma omp simd
      for (int channel = 0; channel < count; ++channel) sums[channel] += weight * values[channel];
    });
    store_row(problem.result.out.row(row, head) + first * core::size_of(problem.result_dtype), problem.result_dtype,
              count, [&](int channel) { return sums[channel] * normaliser; });
  }
  problem.store_lse(row, head, merged);
}

}  // namespace

void merge(const core::MergeProblem& problem) {
  const Kernel& kernel = *active_kernel();
  const std::int64_t channels = std::int64_t{problem.rows} * problem.heads * problem.dim;
#pragma omp parallel for collapse(2) if (channels >= kChannelsWorthThreads)
  for (int row = 0; row < problem.rows; ++row) {
    for (int head = 0; head < problem.heads; ++head) {
      if (problem.is_wanted(row)) merge_head(problem, kernel, row, head);
    }
  }
}

}  // namespace rapt::cpu
