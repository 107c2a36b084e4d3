#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>

namespace rapt {

enum class DType : std::uint8_t { kFloat32, kFloat16, kBFloat16, kE4M3, kE5M2, kInt32, kInt64, kByte };

// The CPU, or the CUDA device with this index.
struct Device {
  int cuda_index = -1;

  bool is_cpu() const { return cuda_index < 0; }
  bool operator==(const Device&) const = default;
};

// A strided view of the caller's memory. A default-constructed one stands for "not given".
struct Tensor {
  static constexpr int kMaxRank = 5;

  void* data = nullptr;
  DType dtype = DType::kFloat32;
  Device device;
  int rank = -1;
  std::array<std::int64_t, kMaxRank> shape{};
  std::array<std::int64_t, kMaxRank> strides{};  // in elements

  static Tensor contiguous(void* data, DType dtype, std::initializer_list<std::int64_t> shape, Device device = {});

  explicit operator bool() const { return rank >= 0; }
};

// [rows, heads, V dim] of an output. Its LSE has the first two.
using ResultShape = std::array<std::int64_t, 3>;

}  // namespace rapt
