#include "core/host_plan.h"

#include "core/planned_request.h"

namespace rapt::core {

std::vector<Request> resolve_requests(const BatchView& batch, std::vector<KeyRange>& spans) {
  spans.resize(batch.spans.begins.size);
  std::vector<Request> requests(batch.requests);
  for (int index = 0; index < batch.requests; ++index) {
    requests[index] = resolve_in_planner(batch, index, spans.data());
    requests[index].fault.raise();
  }
  return requests;
}

std::vector<Part> plan_parts(const Tiling& tiling, std::span<const Request> requests) {
  std::vector<int64_t> cost_before = {0};
  int64_t units = 0;
  for (const Request& request : requests) {
    cost_before.push_back(cost_before.back() + cost_of_request(tiling, request));
    units += int64_t{tiling.rounds} * tiling.tiles(request);
  }
  const CostedBatch batch{requests.data(), cost_before.data(), static_cast<int>(requests.size())};
  const Division division = divide(tiling, cost_before.back(), units, !batch.has_outlier(0, 1));

  std::vector<Part> parts(tiling.parts);
  Cut begin = find_cut(tiling, batch, division, 0);
  for (int part = 0; part < tiling.parts; ++part) {
    const Cut end = find_cut(tiling, batch, division, part + 1);
    parts[part] = make_part(batch, begin, end);
    begin = end;
  }
  return parts;
}

}  // namespace rapt::core
