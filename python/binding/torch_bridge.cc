#include "torch_bridge.h"

#include <algorithm>
#include <array>
#include <utility>

#include "dlpack.h"

namespace rapt::binding {
namespace {

// Handles that are never released, since the interpreter may end before static objects do.
struct Torch {
  nb::handle module = nb::module_::import_("torch").release();
  nb::handle tensor_type = member("Tensor");
  DlpackReader dlpack{tensor_type};
  nb::handle empty = member("empty");
  nb::handle is_grad_enabled = member("is_grad_enabled");
  nb::handle increment_version = nb::getattr(module.attr("autograd").attr("graph"), "increment_version").release();
  nb::handle current_device = cuda_function("_cuda_getDevice");
  nb::handle raw_stream = cuda_function("_cuda_getCurrentRawStream");
  nb::handle raw_allocate = cuda_function("_cuda_cudaCachingAllocator_raw_alloc");
  nb::handle raw_free = cuda_function("_cuda_cudaCachingAllocator_raw_delete");
  nb::handle new_empty = tensor_member("new_empty");
  nb::handle new_empty_strided = tensor_member("new_empty_strided");
  std::array<std::pair<nb::handle, DType>, 11> dtypes = {{{member("bfloat16"), DType::kBFloat16},
                                                          {member("float16"), DType::kFloat16},
                                                          {member("int32"), DType::kInt32},
                                                          {member("float32"), DType::kFloat32},
                                                          {member("float8_e4m3fn"), DType::kE4M3},
                                                          {member("float8_e5m2"), DType::kE5M2},
                                                          {member("int64"), DType::kInt64},
                                                          {member("uint64"), DType::kInt64},
                                                          {member("uint8"), DType::kByte},
                                                          {member("bool"), DType::kByte},
                                                          {member("int8"), DType::kByte}}};
  nb::handle cpu = interned("cpu");
  nb::handle data_ptr = tensor_member("data_ptr");
  nb::handle dtype = tensor_member("dtype");
  nb::handle is_cpu = tensor_member("is_cpu");
  nb::handle is_cuda = tensor_member("is_cuda");
  nb::handle get_device = tensor_member("get_device");
  nb::handle requires_grad = tensor_member("requires_grad");
  nb::handle shape = tensor_member("shape");
  nb::handle stride = tensor_member("stride");

  nb::handle member(const char* name) const { return nb::getattr(module, name).release(); }
  // Looking these up on each tensor would add to the host time of every call.
  nb::handle tensor_member(const char* name) const { return nb::getattr(tensor_type, name).release(); }
  // A torch without CUDA lacks these.
  nb::handle cuda_function(const char* name) const {
    return nb::getattr(module.attr("_C"), name, nb::none()).release();
  }
};

const Torch& torch() {
  static const Torch instance;
  return instance;
}

nb::object get(nb::handle property, nb::handle tensor) {
  PyObject* value = Py_TYPE(property.ptr())->tp_descr_get(property.ptr(), tensor.ptr(), nullptr);
  if (value == nullptr) throw nb::python_error();
  return nb::steal(value);
}

void read_axes(nb::handle tuple, std::array<std::int64_t, Tensor::kMaxRank>& axes, int rank) {
  for (int axis = 0; axis < rank; ++axis) axes[axis] = PyLong_AsLongLong(PyTuple_GET_ITEM(tuple.ptr(), axis));
}

nb::object to_tuple(Sizes sizes) {
  nb::object tuple = nb::steal(PyTuple_New(std::ssize(sizes)));
  for (Py_ssize_t axis = 0; axis < std::ssize(sizes); ++axis)
    PyTuple_SetItem(tuple.ptr(), axis, PyLong_FromLongLong(sizes.begin()[axis]));
  return tuple;
}

nb::handle from_dtype(DType dtype) {
  return std::ranges::find(torch().dtypes, dtype, &std::pair<nb::handle, DType>::second)->first;
}

}  // namespace

void look_up_torch() { torch(); }

nb::handle interned(const char* text) { return PyUnicode_InternFromString(text); }

bool is_a(nb::handle object, nb::handle type) {
  return PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(type.ptr())) != 0;
}

bool is_tensor(nb::handle object) { return is_a(object, torch().tensor_type); }

void* address_of(nb::handle tensor) { return PyLong_AsVoidPtr(torch().data_ptr(tensor).ptr()); }

bool is_on_cpu(nb::handle tensor) { return get(torch().is_cpu, tensor).is(Py_True); }

bool is_grad_enabled() { return torch().is_grad_enabled().is(Py_True); }

bool requires_grad(nb::handle tensor) { return get(torch().requires_grad, tensor).is(Py_True); }

void increment_version(nb::handle tensor) { torch().increment_version(tensor); }

int to_int(nb::handle object, const char* name, int low, int high) {
  const auto value = to_value<std::int64_t>(object, name, "an integer");
  core::require_range(name, value, low, high);
  return static_cast<int>(value);
}

void fail_type(const char* name, const char* expected, nb::handle got) {
  const bool is_brief = PyLong_Check(got.ptr()) || PyFloat_Check(got.ptr()) || PyUnicode_Check(got.ptr());
  core::fail<Error::Kind::kType>(name, ": expected ", expected, ", got ",
                                 (is_brief ? nb::repr(got) : nb::inst_name(got)).c_str());
}

DType to_dtype(nb::handle object, const char* name) {
  for (const auto& [known, dtype] : torch().dtypes) {
    if (object.is(known)) return dtype;
  }
  core::fail<Error::Kind::kType>(name, ": dtype ", nb::repr(object).c_str(), " is not one that Rapt takes");
}

Tensor to_tensor(nb::handle object, const char* name) {
  if (object.is_none()) return {};
  if (!is_tensor(object)) fail_type(name, "a tensor", object);
  const Torch& names = torch();
  Tensor tensor{.dtype = to_dtype(get(names.dtype, object), name)};
  if (names.dlpack.read(object, tensor)) return tensor;
  if (get(names.is_cuda, object).is(Py_True)) {
    tensor.device.cuda_index = nb::cast<int>(names.get_device(object));
  } else if (!is_on_cpu(object)) {
    core::fail(name, ": expected device cpu or cuda, got ", nb::str(nb::handle(nb::getattr(object, "device"))).c_str());
  }
  const nb::object shape = get(names.shape, object);
  tensor.rank = static_cast<int>(PyTuple_GET_SIZE(shape.ptr()));
  core::require(tensor.rank <= Tensor::kMaxRank, name, ": expected at most ", Tensor::kMaxRank, " axes, got ",
                tensor.rank);
  read_axes(shape, tensor.shape, tensor.rank);
  read_axes(names.stride(object), tensor.strides, tensor.rank);
  tensor.data = address_of(object);
  return tensor;
}

Device to_device(nb::handle object) {
  const nb::object device = torch().module.attr("device")(object);
  const nb::object type = device.attr("type");
  if (type.equal(torch().cpu)) return {};
  core::require(type.equal(nb::str("cuda")), "device: expected cpu or cuda, got ", nb::str(nb::handle(device)).c_str());
  const nb::object index = device.attr("index");
  return {nb::cast<int>(index.is_none() ? torch().module.attr("cuda").attr("current_device")() : index)};
}

Stream current_stream(Device device) {
  if (device.is_cpu()) return {};
  return {PyLong_AsVoidPtr(torch().raw_stream(device.cuda_index).ptr())};
}

nb::object current_stream_object(Device device) {
  return torch().module.attr("cuda").attr("current_stream")(device.cuda_index);
}

bool is_capturing(Device device) { return !device.is_cpu() && api::is_capturing(device, current_stream(device)); }

nb::object new_tensor(Sizes shape, DType dtype, Device device) {
  const nb::object place = device.is_cpu() ? nb::borrow(torch().cpu) : nb::int_(device.cuda_index);
  return torch().empty(to_tuple(shape), nb::arg("dtype") = from_dtype(dtype), nb::arg("device") = place);
}

// Torch tells a graph's allocations by their stream.
nb::object new_bytes_outside_graphs(std::int64_t bytes, Device device) {
  if (!is_capturing(device)) return new_tensor({bytes}, DType::kByte, device);
  const nb::object cuda = torch().module.attr("cuda");
  const nb::object scope = cuda.attr("stream")(cuda.attr("default_stream")(device.cuda_index));
  const auto leave = [&] { scope.attr("__exit__")(nb::none(), nb::none(), nb::none()); };
  scope.attr("__enter__")();
  nb::object tensor;
  try {
    tensor = new_tensor({bytes}, DType::kByte, device);
  } catch (const nb::python_error&) {
    leave();
    throw;
  }
  leave();
  return tensor;
}

nb::object new_tensor_beside(nb::handle other, Sizes shape) { return torch().new_empty(other, to_tuple(shape)); }

nb::object new_tensor_beside(nb::handle other, Sizes shape, Sizes strides, DType dtype) {
  return torch().new_empty_strided(other, to_tuple(shape), to_tuple(strides), nb::arg("dtype") = from_dtype(dtype));
}

Allocator allocator_for_call(Device device, Stream stream) {
  if (device.is_cpu()) return {};
  // The raw allocator is quicker than making a tensor, but serves only torch's current device.
  if (nb::cast<int>(torch().current_device()) != device.cuda_index) {
    return [](Device place, std::size_t bytes) {
      nb::object tensor = new_tensor({static_cast<std::int64_t>(bytes)}, DType::kByte, place);
      void* data = address_of(tensor);
      return std::shared_ptr<void>(data, [owner = std::move(tensor)](void*) {});
    };
  }
  return [stream](Device, std::size_t bytes) {
    const nb::object address = torch().raw_allocate(bytes, reinterpret_cast<std::uintptr_t>(stream.handle));
    return std::shared_ptr<void>(PyLong_AsVoidPtr(address.ptr()),
                                 [](void* data) { torch().raw_free(reinterpret_cast<std::uintptr_t>(data)); });
  };
}

}  // namespace rapt::binding
