// Python arguments as the structures of the C++ API.
#pragma once

#include <optional>
#include <vector>

#include "autograd.h"

namespace rapt::binding {

struct BatchArguments {
  Batch batch;
  std::vector<nb::object> tensors;   // all that `batch` points into
  nb::handle page_ids = nb::none();  // two of those
  nb::handle mask_data = nb::none();
  Device device;  // a GPU if any of them is on one

  Tensor hold(nb::handle tensor, const char* name, nb::handle* also_as = nullptr);
  Rows to_rows(nb::handle rows, const core::RowNames& names);
  Keys to_keys(nb::handle keys);
  Mask to_mask(nb::handle mask);
  Spans to_spans(nb::handle spans);
};

struct RunArguments {
  AutogradNotes autograd;
  Operands operands;
  std::array<nb::handle, 3> caches;  // k, v and k_tail, or None
  nb::object out;
  nb::object lse;
  std::optional<DType> out_dtype;
  bool return_lse = false;

  RunArguments(nb::handle q, nb::handle k, nb::handle v);
  // Makes the output and the LSE, unless the caller gave them.
  void allocate_results(const ResultShape& sizes);
  // After the call. Returns its results.
  nb::object finish();
};

// Applies keyword options. Those that belong to a null destination are unknown.
void read_options(const nb::dict& options, BatchArguments* batch, RunArguments* run);

// At import, like `look_up_torch`.
void look_up_batch_classes();

Resources to_resources(nb::handle scratch, nb::handle max_sms, nb::handle batch_invariant);
Layout to_layout(nb::handle name);
KvFormat to_kv_format(nb::handle name);
// With a present one, None leaves a field as it is.
Visibility to_visibility(const nb::tuple& fields, const Visibility* present = nullptr);
Scale to_scale(nb::handle object, const char* name, AutogradNotes& autograd);
Cache to_cache(nb::handle k_cache, nb::handle v_cache, nb::handle k_scale, nb::handle v_scale, nb::handle layout,
               AutogradNotes& autograd);
Slots to_slots(nb::handle slots);
std::optional<Rotary> to_rotary(nb::handle rotary, AutogradNotes& autograd);
std::optional<Norm> to_norm(nb::handle norm, const char* name, AutogradNotes& autograd);

}  // namespace rapt::binding
