#include "cuda/runtime/calls.h"

#include <cudaTypedefs.h>

#include <memory>
#include <tuple>

#include "core/require.h"
#include "cuda/gpu.h"

namespace rapt::gpu {
namespace {

struct Contexts {
  PFN_cuCtxGetCurrent_v4000 get = reinterpret_cast<PFN_cuCtxGetCurrent_v4000>(driver_function("cuCtxGetCurrent"));
  PFN_cuCtxSetCurrent_v4000 set = reinterpret_cast<PFN_cuCtxSetCurrent_v4000>(driver_function("cuCtxSetCurrent"));
};

const Contexts& contexts() {
  static const Contexts functions;
  return functions;
}

}  // namespace

// Any driver of the build's major version runs its machine code.
std::string driver_problem() {
  int version = 0;
  cudaDriverGetVersion(&version);
  if (version == 0 || version / 1000 >= CUDART_VERSION / 1000) return {};
  return core::text("the NVIDIA driver supports CUDA ", version / 1000, ".", version % 1000 / 10,
                    ", and Rapt was built with CUDA ", CUDART_VERSION / 1000, ".", CUDART_VERSION % 1000 / 10,
                    ": update the driver, or build Rapt with an older toolkit");
}

void check_status(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  const std::string problem = driver_problem();
  core::fail<Error::Kind::kRuntime>("CUDA failed while ", action, ": ",
                                    problem.empty() ? cudaGetErrorString(status) : problem);
}

void* driver_function(const char* name, unsigned version) {
  int installed = 0;
  cudaDriverGetVersion(&installed);
  if (version > 12000 && installed < static_cast<int>(version)) return nullptr;
  void* function = nullptr;
  check_status(cudaGetDriverEntryPointByVersion(name, &function, version, cudaEnableDefault, nullptr),
               "loading the driver");
  return function;
}

CurrentDevice::CurrentDevice(int index) {
  contexts().get(&previous_);
  int current = -1;
  if (previous_ != nullptr) check_status(cudaGetDevice(&current), "looking for the current device");
  if (current != index) check_status(cudaSetDevice(index), "selecting a device");
}

CurrentDevice::~CurrentDevice() {
  CUcontext current = nullptr;
  contexts().get(&current);
  if (current != previous_) contexts().set(previous_);
}

void fill_now(void* memory, int byte, size_t bytes) {
  const OutsideCapture outside;
  cudaStream_t stream = nullptr;
  check_status(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "creating a stream");
  check_status(cudaMemsetAsync(memory, byte, bytes, stream), "filling memory");
  check_status(cudaStreamSynchronize(stream), "filling memory");
  cudaStreamDestroy(stream);
}

void* allocate_zeros(size_t bytes) {
  const OutsideCapture outside;
  void* memory = nullptr;
  check_status(cudaMalloc(&memory, bytes), "allocating");
  fill_now(memory, 0, bytes);
  return memory;
}

void at_end_of_graph(cudaStream_t stream, std::function<void()> action) {
  using Action = std::function<void()>;
  cudaStreamCaptureStatus status{};
  cudaGraph_t graph = nullptr;
  check_status(cudaStreamGetCaptureInfo(stream, &status, nullptr, &graph), "asking about the stream");
  auto kept = std::make_unique<Action>(std::move(action));
  const auto run = [](void* object) { (*std::unique_ptr<Action>(static_cast<Action*>(object)))(); };
  cudaUserObject_t object = nullptr;
  check_status(cudaUserObjectCreate(&object, kept.get(), run, 1, cudaUserObjectNoDestructorSync),
               "tying memory to a graph");
  std::ignore = kept.release();
  const cudaError_t retained = cudaGraphRetainUserObject(graph, object);
  cudaUserObjectRelease(object);
  check_status(retained, "tying memory to a graph");
}

}  // namespace rapt::gpu
