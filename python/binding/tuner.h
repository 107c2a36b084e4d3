// Loading a tuning table, and what `rapt tune` needs in order to make one.
#pragma once

#include <nanobind/nanobind.h>

namespace rapt::binding {

void bind_tuner(nanobind::module_& module);

}  // namespace rapt::binding
