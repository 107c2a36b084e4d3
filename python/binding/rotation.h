// `rotate` and `rotate_and_append`.
#pragma once

#include "torch_bridge.h"

namespace rapt::binding {

void bind_rotation(nb::module_& module);

}  // namespace rapt::binding
