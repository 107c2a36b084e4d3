// From a row of floats to a stored row of a result.
#pragma once

#include <type_traits>

#include "core/number.h"

namespace rapt::cpu {

// Stores channel_at(0) to channel_at(dim - 1). With the type outside the loop, the compiler can vectorise it.
template <class Channel>
void store_row(char* to, DType type, int dim, Channel channel_at) {
  const auto store_as = [&](auto known_type) {
#pragma omp simd
    for (int channel = 0; channel < dim; ++channel) core::store_number(to, known_type, channel, channel_at(channel));
  };
  if (type == DType::kFloat32) return store_as(std::integral_constant<DType, DType::kFloat32>{});
  if (type == DType::kBFloat16) return store_as(std::integral_constant<DType, DType::kBFloat16>{});
  store_as(type);
}

}  // namespace rapt::cpu
