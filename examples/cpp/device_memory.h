// Rapt takes views of its caller's memory. This stands in for a program's own tensor library.
#pragma once

#include <rapt/rapt.h>

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <initializer_list>
#include <memory>
#include <stdexcept>
#include <vector>

#ifdef WITH_CUDA
#include <cuda_runtime_api.h>

inline void check_cuda(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}
#endif

// The CPU, and the first GPU if there is one.
inline std::vector<rapt::Device> available_devices() {
  std::vector<rapt::Device> devices(1);
#ifdef WITH_CUDA
  // Without any driver the version is 0. With one that is too old, the error should be heard.
  int driver = 0, gpus = 0;
  check_cuda(cudaDriverGetVersion(&driver));
  if (const cudaError_t status = cudaGetDeviceCount(&gpus); driver > 0 && status != cudaErrorNoDevice)
    check_cuda(status);
  if (gpus > 0) devices.push_back({.cuda_index = 0});
#endif
  return devices;
}

// Owns tensors on one device, until it is destroyed.
class DeviceMemory {
 public:
  explicit DeviceMemory(rapt::Device device) : device_(device) {}

  template <class T>
  rapt::Tensor upload(const std::vector<T>& values, rapt::DType dtype, std::initializer_list<std::int64_t> shape) {
    const std::size_t bytes = values.size() * sizeof(T);
    void* data = blocks_.emplace_back(allocate(bytes)).get();
    copy(data, values.data(), bytes);
    return rapt::Tensor::contiguous(data, dtype, shape, device_);
  }

  template <class T>
  void download(const rapt::Tensor& tensor, std::vector<T>& values) const {
    copy(values.data(), tensor.data, values.size() * sizeof(T));
  }

 private:
  std::shared_ptr<void> allocate(std::size_t bytes) const {
#ifdef WITH_CUDA
    if (!device_.is_cpu()) {
      void* data = nullptr;
      check_cuda(cudaMalloc(&data, bytes));
      return {data, cudaFree};
    }
#endif
    return std::shared_ptr<std::byte[]>(new std::byte[bytes]);
  }

  // On a GPU this waits for the default stream, where the example's calls run.
  void copy(void* to, const void* from, std::size_t bytes) const {
#ifdef WITH_CUDA
    if (!device_.is_cpu()) return check_cuda(cudaMemcpy(to, from, bytes, cudaMemcpyDefault));
#endif
    std::memcpy(to, from, bytes);
  }

  rapt::Device device_;
  std::vector<std::shared_ptr<void>> blocks_;
};
