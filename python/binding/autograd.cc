#include "autograd.h"

#include <nanobind/stl/vector.h>

#include <span>

namespace rapt::binding {

Tensor AutogradNotes::read(nb::handle object, const char* name) {
  const Tensor tensor = to_tensor(object, name);
  if (is_recording_ && tensor && requires_grad(object)) sources_.push_back(nb::borrow(object));
  return tensor;
}

Tensor AutogradNotes::write(nb::handle object, const char* name) {
  const Tensor tensor = read(object, name);
  if (tensor) written_.add(object);
  return tensor;
}

void AutogradNotes::commit() const {
  for (const nb::handle tensor : std::span(written_.tensors).first(written_.count)) increment_version(tensor);
  if (sources_.empty()) return;
  nb::module_::import_("rapt._autograd").attr("refuse_gradients")(sources_, new_.to_list(), written_.to_list());
}

nb::list AutogradNotes::Few::to_list() const {
  nb::list list;
  for (const nb::handle tensor : std::span(tensors).first(count)) list.append(tensor);
  return list;
}

}  // namespace rapt::binding
