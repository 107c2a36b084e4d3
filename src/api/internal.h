// All that the Python binding takes from the library besides its public headers: the way errors are worded, and the
// hooks of the tuner and of tests.
#pragma once

#include "api/tuning.h"
#include "core/limits.h"
#include "core/number.h"
#include "core/require.h"
#include "rapt/rapt.h"
#include "tuning/survey.h"

namespace rapt::api {

// Of a result whose type the caller has not chosen.
inline DType default_out_dtype(DType queries) { return core::is_fp8(queries) ? DType::kBFloat16 : queries; }

// Of ragged keys, in any layout.
std::int64_t count_keys(const KeySource& source);

bool is_capturing(Device device, Stream stream);

// This kernel then serves every GPU call that it can. An empty name restores the usual choice.
void force_kernel(std::string_view name);

}  // namespace rapt::api
