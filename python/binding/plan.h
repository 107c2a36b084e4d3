// rapt._core.Plan.
#pragma once

#include "torch_bridge.h"

namespace rapt::binding {

void bind_plan(nb::module_& module);

}  // namespace rapt::binding
