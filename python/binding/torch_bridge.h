// Tensors, streams and memory from torch, through its Python interface alone: one binary serves every torch version.
#pragma once

#include <nanobind/nanobind.h>

#include <initializer_list>

#include "rapt/rapt.h"

namespace rapt::binding {

namespace nb = nanobind;

// A string that Python looks up by address. It lives as long as the process.
nb::handle interned(const char* text);

bool is_tensor(nb::handle object);

// None gives an absent tensor. `name` is for error messages.
Tensor to_tensor(nb::handle object, const char* name);
DType to_dtype(nb::handle object, const char* name);
Device to_device(nb::handle object);

Stream current_stream(Device device);
nb::object new_tensor(std::initializer_list<std::int64_t> shape, DType dtype, Device device);
std::shared_ptr<void> allocate(Device device, std::size_t bytes);

[[noreturn]] void fail_type(const char* name, const char* expected, nb::handle got);

template <class T>
T to_value(nb::handle object, const char* name, const char* expected) {
  T value{};
  if (!nb::try_cast(object, value)) fail_type(name, expected, object);
  return value;
}

}  // namespace rapt::binding
