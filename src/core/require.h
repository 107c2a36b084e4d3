// Refusing what the host can see to be wrong. Messages are only put together once a check has failed.
#pragma once

#include <initializer_list>
#include <sstream>
#include <string>

#include "core/portable.h"
#include "rapt/error.h"
#include "rapt/tensor.h"

namespace rapt {

std::ostream& operator<<(std::ostream& stream, DType type);
std::ostream& operator<<(std::ostream& stream, Device device);

}  // namespace rapt

namespace rapt::core {

template <class... Parts>
std::string text(const Parts&... parts) {
  std::ostringstream stream;
  (stream << ... << parts);
  return stream.str();
}

template <Error::Kind kKind = Error::Kind::kValue, class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(const Parts&... parts) {
  throw Error(kKind, text(parts...));
}

template <class... Parts>
void require(bool condition, const Parts&... parts) {
  if (!condition) fail(parts...);
}

void require_range(const char* name, int64_t value, int64_t low, int64_t high);

// What errors call an argument and its parts.
struct RowNames {
  const char* whole;
  const char* indptr;
  const char* lengths;
};

inline constexpr RowNames kQueryNames = {"queries", "queries.indptr", "queries.lengths"};
inline constexpr RowNames kKeyNames = {"keys", "keys.indptr", "keys.lengths"};
inline constexpr RowNames kFreshNames = {"fresh", "fresh.indptr", "fresh.lengths"};

inline constexpr int64_t kAnySize = -1;
inline constexpr auto kWideTypes = {DType::kFloat32, DType::kFloat16, DType::kBFloat16};
inline constexpr auto kFloatTypes = {DType::kFloat32, DType::kFloat16, DType::kBFloat16, DType::kE4M3, DType::kE5M2};

// A tensor with the name under which the caller knows it. Checks chain.
struct Named {
  const char* name;
  const Tensor& tensor;

  const Named& given() const;
  const Named& on(Device device) const;
  const Named& typed(std::initializer_list<DType> types) const;
  // `axes` is for the message, as in "[rows, heads, dim]".
  const Named& shaped(const char* axes, std::initializer_list<int64_t> sizes) const;
  const Named& with_dense_rows() const;
  int narrow_stride(int axis) const;
  [[noreturn]] void fail_shape(const std::string& expected) const;
};

}  // namespace rapt::core
