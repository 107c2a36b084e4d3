// How large a batch can be, as far as the host can tell without reading its lengths.
#pragma once

#include "core/problem.h"

namespace rapt::core {

// Given the sizes of its page list and its pool.
inline double most_cached_keys(const BatchView& batch, const Problem& problem) {
  const Slices& slices = batch.cached;
  const int64_t listed = batch.lookup.page_ids ? batch.lookup.page_ids.size : problem.cached.pages;
  return static_cast<double>(slices.indptr ? listed : slices.pages * batch.requests) * batch.lookup.page_size.value;
}

inline double most_cached_and_fresh_keys(const BatchView& batch, const Problem& problem) {
  return most_cached_keys(batch, problem) + static_cast<double>(problem.fresh.pages);
}

}  // namespace rapt::core
