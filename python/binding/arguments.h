// Python arguments as the structures of the C++ API.
#pragma once

#include <optional>
#include <vector>

#include "core/check_batch.h"
#include "torch_bridge.h"

namespace rapt::binding {

struct BatchArguments {
  Batch batch;
  std::vector<nb::object> tensors;  // all that `batch` points into
  Device device;                    // a GPU if any of them is on one

  Tensor hold(nb::handle tensor, const char* name);
  Rows to_rows(nb::handle rows, const core::RowNames& names);
  Keys to_keys(nb::handle keys);
  Mask to_mask(nb::handle mask);
};

struct RunArguments {
  Operands operands;
  nb::object out;
  nb::object lse;
  std::optional<DType> out_dtype;
  bool return_lse = false;

  RunArguments(nb::handle q, nb::handle k, nb::handle v);
  // Makes the output and the LSE, unless the caller gave them.
  void allocate_results(int v_head_dim);
  nb::object results() const;
};

// Applies keyword options. Those that belong to a null destination are unknown.
void read_options(const nb::dict& options, BatchArguments* batch, RunArguments* run);

Layout to_layout(nb::handle name);
Visibility to_visibility(const nb::tuple& fields);
Slots to_slots(nb::handle slots);

}  // namespace rapt::binding
