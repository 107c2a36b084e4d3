#include "core/require.h"

#include <algorithm>
#include <array>
#include <span>

#include "core/number.h"

namespace rapt {

std::ostream& operator<<(std::ostream& stream, DType type) {
  constexpr std::array kNames = {"float32",     "float16", "bfloat16", "float8_e4m3fn",
                                 "float8_e5m2", "int32",   "int64",    "bool or uint8"};
  return stream << kNames.at(static_cast<size_t>(type));
}

std::ostream& operator<<(std::ostream& stream, Device device) {
  return device.is_cpu() ? stream << "cpu" : stream << "cuda:" << device.cuda_index;
}

Tensor Tensor::contiguous(void* data, DType dtype, std::initializer_list<std::int64_t> shape, Device device) {
  Tensor tensor{.data = data, .dtype = dtype, .device = device, .rank = static_cast<int>(shape.size())};
  core::require_range("rank", tensor.rank, 0, kMaxRank);
  std::ranges::copy(shape, tensor.shape.begin());
  std::int64_t stride = 1;
  for (int axis = tensor.rank - 1; axis >= 0; --axis) {
    tensor.strides[axis] = stride;
    stride *= tensor.shape[axis];
  }
  return tensor;
}

}  // namespace rapt

namespace rapt::core {
namespace {

std::string listed(std::span<const int64_t> sizes) {
  std::string list;
  for (const int64_t size : sizes) list += text(list.empty() ? "" : ", ", size == kAnySize ? "*" : text(size));
  return "[" + list + "]";
}

std::span<const int64_t> sizes_of(const Tensor& tensor) { return std::span(tensor.shape).first(tensor.rank); }

bool is_empty(const Tensor& tensor) { return std::ranges::count(sizes_of(tensor), 0) > 0; }

}  // namespace

void require_range(const char* name, int64_t value, int64_t low, int64_t high) {
  require(low <= value && value <= high, name, ": expected ", low, " to ", high, ", got ", value);
}

const Named& Named::given() const {
  require(static_cast<bool>(tensor), name, ": expected a tensor, got none");
  require(tensor.rank <= Tensor::kMaxRank, name, ": expected at most ", Tensor::kMaxRank, " axes, got ", tensor.rank);
  require(std::ranges::all_of(sizes_of(tensor), [](int64_t size) { return size >= 0; }), name, ": a size is negative");
  require(tensor.data != nullptr || is_empty(tensor), name, ": has elements but no memory");
  const auto misalignment = reinterpret_cast<std::uintptr_t>(tensor.data) & (size_of(tensor.dtype) - 1);
  require(misalignment == 0, name, ": its address is not a multiple of its element size");
  return *this;
}

const Named& Named::on(Device device) const {
  given();
  require(tensor.device == device, name, ": expected device ", device, ", got ", tensor.device);
  return *this;
}

const Named& Named::typed(std::initializer_list<DType> types) const {
  if (std::ranges::find(types, tensor.dtype) != types.end()) return *this;
  std::string expected;
  for (const DType type : types) expected += text(expected.empty() ? "" : " or ", type);
  fail<Error::Kind::kType>(name, ": expected dtype ", expected, ", got ", tensor.dtype);
}

const Named& Named::shaped(const char* axes, std::initializer_list<int64_t> sizes) const {
  const auto matches = [](int64_t expected, int64_t size) { return expected == kAnySize || expected == size; };
  if (!std::ranges::equal(sizes, sizes_of(tensor), matches)) fail_shape(text(axes, " = ", listed(sizes)));
  return *this;
}

const Named& Named::with_dense_rows() const {
  const int last = tensor.rank - 1;
  require(tensor.strides[last] == 1 || tensor.shape[last] == 1 || is_empty(tensor), name,
          ": expected stride 1 on the last axis, got ", tensor.strides[last]);
  return *this;
}

int Named::narrow_stride(int axis) const {
  const int64_t stride = tensor.shape[axis] > 1 ? tensor.strides[axis] : 0;
  require(INT32_MIN <= stride && stride <= INT32_MAX, name, ": expected strides below 2^31, got ", stride);
  return static_cast<int>(stride);
}

void Named::fail_shape(const std::string& expected) const {
  fail(name, ": expected shape ", expected, ", got ", listed(sizes_of(tensor)));
}

}  // namespace rapt::core
