// Validation of what sparse attention adds: lists of keys, packed records and a second cache.
#pragma once

#include "core/check_batch.h"
#include "core/problem.h"

namespace rapt::core {

struct PackedView {
  Record record;
  RowsView codes;
  RowsView scales;
  int64_t pages;
  int64_t page_size;
};

PackedView check_packed(const Named& named, KvFormat format, Layout layout);

// The places of a query's lists, and at least one; 0 without lists.
int count_listed_keys(const Operands& operands);

// Refuses a batch that lists of keys cannot go with, or that needs them.
void require_fit(const Dims& dims, const CheckedBatch& batch);

// Completes a problem that is checked but for this, and for the cache if that is packed.
void check_sparse(const Operands& operands, const CheckedBatch& batch, Device device, Problem& problem);

}  // namespace rapt::core
