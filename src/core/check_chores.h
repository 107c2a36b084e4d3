#pragma once

#include <functional>

#include "core/chores.h"
#include "rapt/attention.h"

namespace rapt::core {

// Returns memory that lasts until the call has been made.
using Temporaries = std::function<void*(std::size_t bytes)>;

// `problem` is that of the same operands. It then reads any rotated queries from a temporary.
Chores check_chores(const Operands& operands, bool is_paged, const Temporaries& temporaries, Problem& problem);

}  // namespace rapt::core
