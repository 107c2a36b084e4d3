// What torch's autograd must learn of a call, which it cannot see.
#pragma once

#include <array>
#include <vector>

#include "torch_bridge.h"

namespace rapt::binding {

class AutogradNotes {
 public:
  // Both are `to_tensor`, for an argument.
  Tensor read(nb::handle object, const char* name);
  Tensor write(nb::handle object, const char* name);
  void add_new(nb::handle result) { new_.add(result); }
  void add_written(nb::handle read_before) { written_.add(read_before); }

  // After the call: counts up the versions of what it wrote, and makes a backward pass through it fail.
  void commit() const;

 private:
  struct Few {
    std::array<nb::handle, 7> tensors;
    size_t count = 0;

    void add(nb::handle tensor) { tensors.at(count++) = tensor; }
    nb::list to_list() const;
  };

  bool is_recording_ = is_grad_enabled();
  std::vector<nb::object> sources_;  // that require grad
  Few new_;
  Few written_;
};

}  // namespace rapt::binding
