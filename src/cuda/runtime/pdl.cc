#include "cuda/runtime/pdl.h"

#include <cudaTypedefs.h>

#include <algorithm>
#include <span>
#include <utility>

namespace rapt::gpu {
namespace {

constexpr unsigned kDriverVersion = 12030;  // the first whose graphs have PDL

// With its capture, since a later graph may reuse the node's address.
thread_local std::pair<unsigned long long, CUgraphNode> last_trigger;

// Those that the stream's next node will depend on. They last until the next call on the stream.
std::span<const CUgraphNode> last_nodes(cudaStream_t stream) {
  static const auto capture_info =
      reinterpret_cast<PFN_cuStreamGetCaptureInfo_v12030>(driver_function("cuStreamGetCaptureInfo", kDriverVersion));
  if (capture_info == nullptr) return {};
  CUstreamCaptureStatus status{};
  const CUgraphNode* nodes = nullptr;
  const CUgraphEdgeData* edges = nullptr;  // the driver refuses to leave these out
  size_t count = 0;
  check_status(static_cast<cudaError_t>(capture_info(stream, &status, nullptr, nullptr, &nodes, &edges, &count)),
               "asking about the stream's capture");
  return {nodes, status == CU_STREAM_CAPTURE_STATUS_ACTIVE ? count : 0};
}

bool was_launched_with_pdl(CUgraphNode node) {
  static const auto dependencies_of = reinterpret_cast<PFN_cuGraphNodeGetDependencies_v12030>(
      driver_function("cuGraphNodeGetDependencies", kDriverVersion));
  CUgraphNode first = nullptr;
  CUgraphEdgeData edge{};
  size_t count = 1;
  check_status(static_cast<cudaError_t>(dependencies_of(node, &first, &edge, &count)), "asking about a graph's node");
  return count > 0 && edge.type == CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC;
}

}  // namespace

bool follows_early_trigger(const CudaStream& stream) {
  return std::ranges::any_of(last_nodes(stream.handle()), [&](CUgraphNode node) {
    return last_trigger == std::pair(stream.capture(), node) || was_launched_with_pdl(node);
  });
}

void note_early_trigger(const CudaStream& stream) {
  for (CUgraphNode node : last_nodes(stream.handle())) last_trigger = {stream.capture(), node};
}

}  // namespace rapt::gpu
