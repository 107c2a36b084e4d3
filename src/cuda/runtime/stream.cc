#include "cuda/runtime/stream.h"

#include <cudaTypedefs.h>

#include <array>

#include "cuda/runtime/pdl.h"

namespace rapt::gpu {

CudaStream::CudaStream(DeviceState& device, Stream stream)
    : device_(&device), current_(device.index_), handle_(static_cast<cudaStream_t>(stream.handle)) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  check_status(cudaStreamGetCaptureInfo(handle_, &status, &capture_), "asking about the stream");
  if (status == cudaStreamCaptureStatusInvalidated)
    check_status(cudaErrorStreamCaptureInvalidated, "joining the stream's capture");
  capture_ = status == cudaStreamCaptureStatusNone ? 0 : capture_ + 1;
  if (!is_capturing() && !DeviceState::defers_faults) device.raise_fault();
}

Sequence CudaStream::sequence() const {
  // Outside a capture a handle will not do: the per-thread stream has the same one in every thread.
  Sequence sequence{capture_, reinterpret_cast<std::uintptr_t>(handle_)};
  if (!is_capturing()) check_status(cudaStreamGetId(handle_, &sequence.stream), "asking about the stream");
  return sequence;
}

int CudaStream::sms() const {
  static const auto green_context_of =
      reinterpret_cast<PFN_cuStreamGetGreenCtx_v12040>(driver_function("cuStreamGetGreenCtx", 12040));
  CUgreenCtx context = nullptr;
  if (green_context_of == nullptr || is_capturing() || green_context_of(handle_, &context) != CUDA_SUCCESS ||
      context == nullptr)
    return device_->limits().sms;
  static const auto resource_of =
      reinterpret_cast<PFN_cuGreenCtxGetDevResource_v12040>(driver_function("cuGreenCtxGetDevResource", 12040));
  CUdevResource resource{};
  check_status(static_cast<cudaError_t>(resource_of(context, &resource, CU_DEV_RESOURCE_TYPE_SM)),
               "asking about a green context");
  return static_cast<int>(resource.sm.smCount);
}

void CudaStream::launch_with_pdl(const void* kernel, LaunchShape shape,
                                 std::initializer_list<const void*> arguments) const {
  const bool is_for_sm_90 = device_->prepare(kernel);  // earlier code has neither PDL nor clusters
  shape.is_in_pairs &= is_for_sm_90;
  const bool uses_pdl = is_for_sm_90 && shape.allows_pdl && (!is_capturing() || follows_early_trigger(*this));
  launch(kernel, shape, arguments, uses_pdl);
  if (is_capturing()) note_early_trigger(*this);
}

void CudaStream::launch(const void* kernel, LaunchShape shape, std::initializer_list<const void*> arguments,
                        bool uses_pdl) const {
  std::array<cudaLaunchAttribute, 2> attributes{};
  cudaLaunchConfig_t config{
      dim3(shape.blocks), dim3(shape.threads), static_cast<size_t>(shape.shared_bytes), handle_, attributes.data(), 0};
  const auto add = [&](cudaLaunchAttributeID id) -> cudaLaunchAttributeValue& {
    return (attributes.at(config.numAttrs++) = {.id = id}).val;
  };
  if (uses_pdl) add(cudaLaunchAttributeProgrammaticStreamSerialization).programmaticStreamSerializationAllowed = 1;
  if (shape.is_in_pairs) add(cudaLaunchAttributeClusterDimension).clusterDim = {2, 1, 1};
  check_status(cudaLaunchKernelExC(&config, kernel, const_cast<void**>(arguments.begin())), "launching a kernel");
}

}  // namespace rapt::gpu
