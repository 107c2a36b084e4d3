// Tensors, streams and memory from torch, through its Python interface alone: one binary serves every torch version.
#pragma once

#include <nanobind/nanobind.h>

#include <initializer_list>

#include "rapt/rapt.h"

namespace rapt::binding {

namespace nb = nanobind;

// A string that Python looks up by address. It lives as long as the process.
nb::handle interned(const char* text);

bool is_a(nb::handle object, nb::handle type);
bool is_tensor(nb::handle object);

// None gives an absent tensor. `name` is for error messages.
Tensor to_tensor(nb::handle object, const char* name);
DType to_dtype(nb::handle object, const char* name);
Device to_device(nb::handle object);

Stream current_stream(Device device);
void* address_of(nb::handle tensor);

using Sizes = std::initializer_list<std::int64_t>;

nb::object new_tensor(Sizes shape, DType dtype, Device device);
// These are quicker. The first has the other tensor's type, and both have its device.
nb::object new_tensor_beside(nb::handle other, Sizes shape);
nb::object new_tensor_beside(nb::handle other, Sizes shape, Sizes strides, DType dtype);

// Both take from torch's allocator. The second makes no tensor, and needs its device to be the current one.
std::shared_ptr<void> allocate(Device device, std::size_t bytes);
Allocator allocator_for_call(Stream stream);

// CPU calls take long enough to let other threads in. GPU calls only launch, and would wait to get the lock back.
template <class Call>
void call_on(Device device, Call call) {
  const Stream stream = current_stream(device);
  if (!device.is_cpu()) return call(stream);
  const nb::gil_scoped_release unlocked;
  call(stream);
}

[[noreturn]] void fail_type(const char* name, const char* expected, nb::handle got);

template <class T>
T to_value(nb::handle object, const char* name, const char* expected) {
  T value{};
  if (!nb::try_cast(object, value)) fail_type(name, expected, object);
  return value;
}

}  // namespace rapt::binding
