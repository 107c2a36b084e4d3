#include "core/key_tensors.h"

#include <algorithm>
#include <utility>

namespace rapt::core {
namespace {

void swap_axes(Tensor& tensor, int a, int b) {
  std::swap(tensor.shape[a], tensor.shape[b]);
  std::swap(tensor.strides[a], tensor.strides[b]);
}

}  // namespace

Tensor along_second_axis(Tensor all, int64_t index) {
  if (all.data != nullptr) all.data = static_cast<char*>(all.data) + index * all.strides[1] * size_of(all.dtype);
  for (auto* axes : {&all.shape, &all.strides}) std::shift_left(axes->begin() + 1, axes->end(), 1);
  --all.rank;
  return all;
}

Tensor as_pages(const Named& named, Layout layout, bool is_paged) {
  Tensor tensor = named.given().tensor;
  const bool heads_first = layout == Layout::kHND;
  if (is_paged && tensor.rank == 4) {
    if (heads_first) swap_axes(tensor, 1, 2);
    return tensor;
  }
  if (tensor.rank != 3) {
    if (is_paged) named.fail_shape(heads_first ? "[pages, heads, slots, dim]" : "[pages, slots, heads, dim]");
    named.fail_shape(heads_first ? "[heads, rows, dim]" : "[rows, heads, dim]");
  }
  if (heads_first && !is_paged) swap_axes(tensor, 0, 1);
  for (auto* axes : {&tensor.shape, &tensor.strides}) std::shift_right(axes->begin() + 1, axes->end(), 1);
  tensor.shape[1] = 1;
  ++tensor.rank;
  return tensor;
}

KeyTensors as_pages(const Named& k, const Named& v, Layout layout, bool is_paged) {
  if (v.tensor) return {as_pages(k, layout, is_paged), as_pages(v, layout, is_paged)};
  if (k.given().tensor.rank < 4 || k.tensor.shape[1] != 2) {
    k.fail_shape(text("[pages, 2, ...], holding K and V, since there is no ", v.name));
  }
  return {as_pages({k.name, along_second_axis(k.tensor, 0)}, layout, is_paged),
          as_pages({k.name, along_second_axis(k.tensor, 1)}, layout, is_paged)};
}

RowsView view_rows(const Tensor& tensor, int head_axis) {
  const auto stride = [&](int axis) {
    return tensor.shape[axis] > 1 ? tensor.strides[axis] * size_of(tensor.dtype) : 0;
  };
  return {static_cast<char*>(tensor.data), stride(0), head_axis == 2 ? stride(1) : 0, stride(head_axis)};
}

}  // namespace rapt::core
