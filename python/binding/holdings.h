// The torch tensors that a plan refers to.
#pragma once

#include <memory>
#include <vector>

#include "arguments.h"

namespace rapt::binding {

// Torch hands a freed tensor's memory to the next one of the same stream at once. So whatever a plan lets go of is
// first recorded on the streams that have used it. All members need the interpreter's lock.
class Holdings : public std::enable_shared_from_this<Holdings> {
 public:
  // The last owner may be a CUDA graph, or a thread without the interpreter's lock.
  static std::shared_ptr<Holdings> make(Device device, Stream stream, nb::handle scratch);

  Holdings(const Holdings&) = delete;
  Holdings& operator=(const Holdings&) = delete;

  // From torch's allocator. The function and its blocks share the ownership of these holdings.
  Allocator allocator();

  // Before anything is queued there.
  void use_on(Stream stream) {
    if (stream.handle != last_stream_) switch_to(stream);
  }

  // Returns the batch before, so that the caller can drop it outside its own locks.
  [[nodiscard]] BatchArguments replace_batch(BatchArguments batch);

  // The page ids and the mask's data, each None unless the plan reads them at every run.
  nb::tuple kept_tensors() const;

  // Takes tensors for the page ids and the mask, or None. Those at the planned address need no stand-in, while one of
  // the plan's own that `resize_` or `set_` has moved stands in for itself.
  StandIns stand_ins(nb::handle page_ids, nb::handle mask_data) const;

 private:
  struct Kept {
    nb::object tensor = nb::none();
    void* address = nullptr;
  };

  struct Use {
    void* handle;
    nb::object stream;
    bool has_batch;  // has read the present one
  };

  Holdings(Device device, Stream stream, nb::handle scratch);
  ~Holdings();

  Kept keep(nb::handle tensor) const;
  Tensor stand_in(const Kept& kept, nb::handle given, const char* name) const;
  void switch_to(Stream stream);
  void record(nb::handle tensor, bool is_of_batch) const noexcept;

  Device device_;
  void* last_stream_;
  std::vector<Use> uses_;
  BatchArguments batch_;
  Kept page_ids_;
  Kept mask_data_;
  Kept scratch_;
};

}  // namespace rapt::binding
