// Tensors, streams and memory from torch, through its Python interface alone: one binary serves every torch version.
#pragma once

#include <nanobind/nanobind.h>

#include <initializer_list>
#include <mutex>

#include "api/internal.h"

namespace rapt::binding {

namespace nb = nanobind;

// At import. Done on first use, it would run Python under a static object's guard, which is another lock.
void look_up_torch();

// A string that Python looks up by address. It lives as long as the process.
nb::handle interned(const char* text);

bool is_a(nb::handle object, nb::handle type);
bool is_tensor(nb::handle object);

// None gives an absent tensor. `name` is for error messages.
Tensor to_tensor(nb::handle object, const char* name);
DType to_dtype(nb::handle object, const char* name);
Device to_device(nb::handle object);

Stream current_stream(Device device);
nb::object current_stream_object(Device device);
bool is_capturing(Device device);

void* address_of(nb::handle tensor);
bool is_on_cpu(nb::handle tensor);

bool is_grad_enabled();
bool requires_grad(nb::handle tensor);
void increment_version(nb::handle tensor);

using Sizes = std::initializer_list<std::int64_t>;

nb::object new_tensor(Sizes shape, DType dtype, Device device);
// Never from the pool of a graph that is being captured, which may hand the same memory to another graph.
nb::object new_bytes_outside_graphs(std::int64_t bytes, Device device);
// These are quicker. The first has the other tensor's type, and both have its device.
nb::object new_tensor_beside(nb::handle other, Sizes shape);
nb::object new_tensor_beside(nb::handle other, Sizes shape, Sizes strides, DType dtype);

// From torch's allocator, for a call on the device's current stream.
Allocator allocator_for_call(Device device, Stream stream);

// CPU calls take long enough to let other threads in. GPU calls only launch, and would wait to get the lock back.
template <class Call>
void call_on(Device device, Call call) {
  if (!device.is_cpu()) return call();
  const nb::gil_scoped_release unlocked;
  call();
}

// Any call into Python may let go of the interpreter's lock and then need it back. So whoever waits for another lock
// must not hold that one.
template <template <class> class Lock, class Mutex>
Lock<Mutex> acquire(Mutex& mutex) {
  Lock<Mutex> lock(mutex, std::try_to_lock);
  if (!lock) {
    const nb::gil_scoped_release unlocked;
    lock.lock();
  }
  return lock;
}

[[noreturn]] void fail_type(const char* name, const char* expected, nb::handle got);

template <class T>
T to_value(nb::handle object, const char* name, const char* expected) {
  T value{};
  if (!nb::try_cast(object, value)) fail_type(name, expected, object);
  return value;
}

int to_int(nb::handle object, const char* name, int low, int high);

}  // namespace rapt::binding
