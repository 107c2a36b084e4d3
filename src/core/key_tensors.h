// K and V in any accepted layout, seen as [pages, slots, heads, dim].
#pragma once

#include "core/problem.h"
#include "core/require.h"
#include "rapt/attention.h"

namespace rapt::core {

inline constexpr const char* kKeyAxes = "[pages, slots, KV heads, dim] (axes in NHD order)";

struct KeyTensors {
  Tensor k;
  Tensor v;
};

// all[:, index]
Tensor along_second_axis(Tensor all, int64_t index);

Tensor as_pages(const Named& named, Layout layout, bool is_paged);

// Also takes apart a `k` that holds both.
KeyTensors as_pages(const Named& k, const Named& v, Layout layout, bool is_paged);

// Of [rows, heads, ...] or [pages, slots, heads, ...]; `head_axis` says which. Strides that no index multiplies are 0.
RowsView view_rows(const Tensor& tensor, int head_axis);

}  // namespace rapt::core
