#include "holdings.h"

#include <algorithm>
#include <utility>

namespace rapt::binding {

std::shared_ptr<Holdings> Holdings::make(Device device, Stream stream, nb::handle scratch) {
  return {new Holdings(device, stream, scratch), [](const Holdings* holdings) {
            const nb::gil_scoped_acquire gil;
            delete holdings;
          }};
}

Holdings::Holdings(Device device, Stream stream, nb::handle scratch)
    : device_(device), last_stream_(stream.handle), scratch_(keep(scratch)) {
  if (!device.is_cpu()) switch_to(stream);
}

Holdings::~Holdings() {
  record(page_ids_.tensor, true);
  record(mask_data_.tensor, true);
  record(scratch_.tensor, false);
}

Allocator Holdings::allocator() {
  return [holdings = shared_from_this()](Device device, std::size_t bytes) {
    const nb::gil_scoped_acquire gil;
    nb::object tensor = new_bytes_outside_graphs(static_cast<std::int64_t>(bytes), device);
    void* data = address_of(tensor);
    return std::shared_ptr<void>(data, [holdings, owner = tensor.release()](void*) {
      const nb::gil_scoped_acquire held;
      holdings->record(owner, false);
      owner.dec_ref();
    });
  };
}

BatchArguments Holdings::replace_batch(BatchArguments batch) {
  for (const auto& [kept, next] : {std::pair{&page_ids_, batch.page_ids}, std::pair{&mask_data_, batch.mask_data}}) {
    if (!kept->tensor.is(next)) record(kept->tensor, true);
  }
  const bool keeps_any = page_ids_.tensor.is(batch.page_ids) || mask_data_.tensor.is(batch.mask_data);
  for (Use& use : uses_) use.has_batch = use.handle == last_stream_ || (use.has_batch && keeps_any);
  page_ids_ = keep(batch.page_ids);
  mask_data_ = keep(batch.mask_data);
  return std::exchange(batch_, std::move(batch));
}

nb::tuple Holdings::kept_tensors() const { return nb::make_tuple(page_ids_.tensor, mask_data_.tensor); }

StandIns Holdings::stand_ins(nb::handle page_ids, nb::handle mask_data) const {
  const StandIns found{stand_in(page_ids_, page_ids, "keys"), stand_in(mask_data_, mask_data, "mask.data"),
                       stand_in(scratch_, nb::none(), "scratch")};
  const bool has_moved = (found.page_ids && page_ids.is_none()) || (found.mask_data && mask_data.is_none());
  // The graph would keep to the new address, and not follow later updates.
  core::require(!has_moved || !is_capturing(device_),
                "keys, mask: a tensor has moved since it was planned, so call update before capturing a run");
  return found;
}

Holdings::Kept Holdings::keep(nb::handle tensor) const {
  if (!is_tensor(tensor) || is_on_cpu(tensor) != device_.is_cpu()) return {};
  return {nb::borrow(tensor), address_of(tensor)};
}

Tensor Holdings::stand_in(const Kept& kept, nb::handle given, const char* name) const {
  const nb::handle tensor = given.is_none() ? nb::handle(kept.tensor) : given;
  if (tensor.is_none() || (is_tensor(tensor) && address_of(tensor) == kept.address)) return {};
  return to_tensor(tensor, name);
}

void Holdings::switch_to(Stream stream) {
  const auto find = [&] { return std::ranges::find(uses_, stream.handle, &Use::handle); };
  if (find() == uses_.end()) {
    Use use{stream.handle, current_stream_object(device_), true};  // which may let other threads in
    uses_.push_back(std::move(use));
  }
  find()->has_batch = true;
  last_stream_ = stream.handle;
}

void Holdings::record(nb::handle tensor, bool is_of_batch) const noexcept {
  if (tensor.is_none()) return;
  const nb::error_scope pending;
  try {
    for (const Use& use : std::vector(uses_)) {
      if (use.has_batch || !is_of_batch) tensor.attr("record_stream")(use.stream);
    }
  } catch (nb::python_error& error) {
    error.discard_as_unraisable("releasing the memory of a rapt.Plan");
  }
}

}  // namespace rapt::binding
