// A tensor's layout through DLPack's C exchange, which torch has from 2.10 on. Reading the same from the tensor's
// attributes takes five calls into Python, and those are a third of a run's host time.
#pragma once

#include <nanobind/ndarray.h>

#include <algorithm>

#include "rapt/tensor.h"

namespace rapt::binding {

class DlpackReader {
 public:
  explicit DlpackReader(nanobind::handle tensor_type) {
    const nanobind::object capsule = nanobind::getattr(tensor_type, "__dlpack_c_exchange_api__", nanobind::none());
    if (!nanobind::isinstance<nanobind::capsule>(capsule)) return;
    const auto& api = *static_cast<const Api*>(nanobind::cast<nanobind::capsule>(capsule).data());
    if (api.major_version == 1 && api.view != nullptr) type_ = tensor_type, view_ = api.view;
  }

  // Fills in all but the dtype. False for a subclass, which may override its attributes, and for whatever Rapt refuses.
  bool read(nanobind::handle object, Tensor& tensor) const {
    constexpr int kCpu = nanobind::device::cpu::value, kCuda = nanobind::device::cuda::value;
    if (!object.type().is(type_)) return false;
    nanobind::dlpack::dltensor view;
    if (view_(object.ptr(), &view) != 0) {
      PyErr_Clear();
      return false;
    }
    const auto [kind, index] = view.device;
    if ((kind != kCpu && kind != kCuda) || view.ndim > Tensor::kMaxRank) return false;
    if (kind == kCuda) tensor.device.cuda_index = index;
    tensor.data = static_cast<char*>(view.data) + view.byte_offset;
    tensor.rank = view.ndim;
    std::copy_n(view.shape, view.ndim, tensor.shape.begin());
    std::copy_n(view.strides, view.ndim, tensor.strides.begin());
    return true;
  }

 private:
  using View = int (*)(void* object, nanobind::dlpack::dltensor* view);

  // The start of DLPackExchangeAPI.
  struct Api {
    std::uint32_t major_version;
    std::uint32_t minor_version;
    const void* earlier_version;
    std::array<void (*)(), 3> for_managed_tensors;
    View view;
  };

  nanobind::handle type_;
  View view_ = nullptr;
};

}  // namespace rapt::binding
