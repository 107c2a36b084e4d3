#include "cuda/dispatch/census.h"

#include <deque>
#include <vector>

namespace rapt::gpu {
namespace {

template <class T>
std::vector<T> download(const T* data, size_t count, const CudaStream& stream) {
  std::vector<T> copy(count);
  // To pageable memory, so the bytes are there when this returns.
  check_status(cudaMemcpyAsync(copy.data(), data, count * sizeof(T), cudaMemcpyDeviceToHost, stream.handle()),
               "reading a plan");
  return copy;
}

// A walk on the host follows a request's pointer to its spans, which `copies` then holds.
void download_spans(core::Request& request, std::deque<std::vector<core::KeyRange>>& copies, const CudaStream& stream) {
  if (request.span_count > 0)
    request.spans = copies.emplace_back(download(request.spans, request.span_count, stream)).data();
}

}  // namespace

core::ItemCounts count_items(std::span<const PlannerParams::Schedule> schedules, const Launch& launch,
                             const core::Problem& problem, const CudaStream& stream) {
  core::require(!stream.is_capturing(),
                "describe: expected a stream that is not being captured, since it reads the plan back");
  const OutsideCapture outside;
  core::ItemCounts counts;
  for (const PlannerParams::Schedule& schedule : schedules) {
    const core::Tiling& tiling = schedule.tiling;
    const std::vector plans = download(schedule.block_plans, tiling.workers(), stream);
    const Assignment& first = plans.front().start.assignment;
    if (first.workers == 0) continue;
    std::vector requests = download(first.requests, first.request_count, stream);
    std::deque<std::vector<core::KeyRange>> spans;
    for (core::Request& request : requests) download_spans(request, spans, stream);
    const bool splits_share_combine = launch.all_programs.at(&schedule - schedules.data()).shares_combine;
    const auto add = [&](const core::Part& part, int worker) {
      counts.add_part(core::Extents::of(problem), tiling, first.lookup, requests.data(), part, worker,
                      splits_share_combine);
    };
    if (first.queue_entries == 0) {
      for (int worker = 0; worker < first.workers; ++worker) {
        core::Part part = plans[worker].start.assignment.part;
        if (part.begin.request < first.request_count) part.first_request = requests[part.begin.request];
        add(part, worker);
      }
      continue;
    }
    const std::vector entries_before = download(first.entries_before, first.request_count + 1, stream);
    const core::CostedBatch batch{requests.data(), nullptr, first.request_count};
    for (int entry = 0; entry < static_cast<int>(first.queue_entries); ++entry) {
      add(core::find_queued_part(tiling, batch, entries_before.data(), entry), 0);
    }
  }
  return counts;
}

}  // namespace rapt::gpu
