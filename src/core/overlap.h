// Whether strided tensors share memory. The answer is exact, so views that interleave without meeting pass.
#pragma once

#include <algorithm>
#include <array>

#include "core/require.h"
#include "rapt/new_rows.h"

namespace rapt::core {

struct ByteRange {
  int64_t begin;
  int64_t end;

  bool meets(const ByteRange& other) const { return std::max(begin, other.begin) < std::min(end, other.end); }
};

// From the first byte of its lowest element to the last of its highest.
ByteRange range_of(const Tensor& tensor);

// Layouts so tangled that a million steps do not decide count as overlapping.
bool overlap(const Tensor& a, const Tensor& b);
bool overlaps_itself(const Tensor& tensor);

// Of tensors with the same leading sizes: whether each row of channels can meet only the other's row of that index.
bool lie_row_for_row(const Tensor& a, const Tensor& b);

// What one call writes, which must overlap nothing else that it writes or reads. Absent tensors are passed over.
class Writes {
 public:
  // It keeps a reference to the tensor.
  void add(const Named& written);
  // For one that is already known to be safe against itself and all those before.
  void add_unchecked(const Named& written);
  // `except` is a written tensor that the caller has found to be safe against this one.
  void require_apart_from(const Named& other, const Tensor* except = nullptr) const {
    if (other.tensor) require_apart_from_present(other, except);
  }
  template <class... Tensors>
  void require_apart_from_each(const char* name, const Tensors&... tensors) const {
    (require_apart_from({name, tensors}), ...);
  }
  void require_apart_from_slots(const char* name, const Slots& slots) const;

 private:
  void require_apart_from_present(const Named& other, const Tensor* except) const;

  struct Entry {
    const char* name;
    const Tensor* tensor;
    ByteRange range;
  };

  std::array<Entry, 8> entries_;
  int count_ = 0;
};

}  // namespace rapt::core
