// Validation of a batch: from the caller's description to a BatchView.
#pragma once

#include <vector>

#include "core/batch_view.h"
#include "core/require.h"
#include "rapt/attention.h"

namespace rapt::core {

// What decides how the tensors of a run are read.
struct KeyForm {
  bool is_paged = false;
  int page_size = 1;
  bool has_fresh = false;
  bool is_pool = false;  // and so paged, with whatever size a run's pages have

  bool operator==(const KeyForm&) const = default;
};

KeyForm form_of(const Batch& batch);

// How many rows or pages a batch needs of a tensor, as far as the host can see, and the fault if it has fewer.
struct Need {
  int64_t count = 0;
  Fault fault;

  void raise_to(int64_t needed, Fault otherwise) {
    if (needed > count) *this = {needed, otherwise};
  }
  void check(int64_t available) const {
    if (available < count) fault.raise();
  }
};

struct HostBytes {
  const void* data;
  size_t size;
};

struct CheckedBatch {
  BatchView view{};
  KeyForm form;
  int64_t max_q_len = 0;         // 0 if unknown
  int64_t hinted_max_q_len = 0;  // the caller's word, which unlike the present lengths holds for later batches too
  int64_t max_kv_len = 0;        // likewise
  Need q_rows;
  Need cached_pages;
  Need fresh_rows;
  std::vector<HostBytes> to_upload;  // the CPU tensors of a GPU call, which `view` still points to
  Tensor page_ids;                   // these two if they are on the call's device, where a plan reads them at each run
  Tensor mask_data;
};

CheckedBatch check_batch(const Batch& batch, const Visibility& visibility, Device device);

// A 1-D index tensor of `size` elements, or of any number.
IndexArray check_indices(const Named& named, int64_t size = kAnySize);
// The first row of one with more axes.
IndexArray view_last_axis(const Named& named);

}  // namespace rapt::core
