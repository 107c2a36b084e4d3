#include "core/check_batch.h"

#include <algorithm>

#include "core/host_plan.h"
#include "core/number.h"
#include "core/overlap.h"
#include "core/planned_request.h"

namespace rapt::core {
namespace {

// A null pointer means an absent tensor, so empty ones point here.
constexpr int64_t kNothing = 0;

const void* address_of(const Tensor& tensor) { return tensor.data != nullptr ? tensor.data : &kNothing; }

IndexArray view_indices(const Named& named) {
  const Tensor& tensor = named.typed({DType::kInt32, DType::kInt64}).tensor;
  for (int axis = 0; axis < tensor.rank; ++axis) {
    require(0 <= tensor.strides[axis] && tensor.strides[axis] <= INT32_MAX, named.name,
            ": expected strides from 0 to 2^31 - 1, got ", tensor.strides[axis]);
  }
  const int last = tensor.rank - 1;
  return {address_of(tensor), tensor.shape[last], static_cast<int>(tensor.strides[last]),
          tensor.dtype == DType::kInt64};
}

class BatchChecker {
 public:
  explicit BatchChecker(Device device) : device_(device) {}

  CheckedBatch check(const Batch& batch, const Visibility& visibility) && {
    BatchView& view = checked_.view;
    checked_.form = form_of(batch);
    view.requests = count_requests(batch.queries);
    view.has_fresh = checked_.form.has_fresh;
    view.lookup.page_size = Divisor::of(checked_.form.page_size);
    view.left = narrowed(kUnbounded, visibility.window_left);
    view.right = visibility.causal && !batch.mask ? 0 : narrowed(kUnbounded, visibility.window_right);
    require_range("attention_chunk", visibility.attention_chunk, 0, INT64_MAX);
    view.attention_chunk = static_cast<int>(std::min<int64_t>(visibility.attention_chunk, kMaxKeys));

    const auto rows = [&](const auto& variant, const RowNames& names, int64_t limit) {
      return std::visit([&](const auto& form) { return slices(form, names, limit); }, variant);
    };
    view.queries = rows(batch.queries, kQueryNames, kMaxRows);
    view.cached = rows(batch.keys, kKeyNames, INT64_MAX / 2);
    if (batch.fresh) view.fresh = rows(*batch.fresh, kFreshNames, kMaxRows);
    view.first_keys = per_request({"first_keys", batch.first_keys});
    view.end_keys = per_request({"end_keys", batch.end_keys});
    view.causal_flags = per_request({"causal_flags", batch.causal_flags});
    view.left_windows = per_request({"left_windows", batch.left_windows});
    view.right_windows = per_request({"right_windows", batch.right_windows});
    if (batch.mask) check_mask(*batch.mask);
    if (batch.spans) check_spans(*batch.spans);
    const bool has_bounds = view.left < kUnbounded || view.right < kUnbounded || view.first_keys || view.end_keys ||
                            view.causal_flags || view.left_windows || view.right_windows;
    require(!checked_.form.is_pool || !has_bounds,
            "keys: a Pool's have no positions, so causal, windows, first_keys and end_keys cannot apply");
    require_range("max_q_len", batch.max_q_len, 0, INT64_MAX);
    checked_.max_q_len = checked_.hinted_max_q_len = batch.max_q_len;
    require_range("max_kv_len", batch.max_kv_len, 0, INT64_MAX);
    checked_.max_kv_len = batch.max_kv_len;
    if (!device_.is_cpu()) check_host_values();
    return std::move(checked_);
  }

 private:
  static int count_requests(const Rows& queries) {
    int64_t requests = 0;
    if (const auto* uniform = std::get_if<Uniform>(&queries)) {
      requests = uniform->requests;
    } else {
      requests = check_indices({"queries.indptr", std::get<Ragged>(queries).indptr}).size - 1;
      require(requests >= 0, "queries.indptr: expected one element more than there are requests, got none");
    }
    require_range("queries: the number of requests", requests, 0, kMaxRequests);
    return static_cast<int>(requests);
  }

  void place(const Named& named) {
    if (device_.is_cpu() || !named.tensor.device.is_cpu()) {
      named.on(device_);
    } else if (const auto [begin, end] = range_of(named.tensor); end > begin) {
      checked_.to_upload.push_back({named.tensor.data, static_cast<size_t>(end - begin)});
    }
  }

  Tensor if_on_device(const Tensor& tensor) const { return tensor.device == device_ ? tensor : Tensor{}; }

  IndexArray indices(const Named& named, int64_t size) {
    const IndexArray array = check_indices(named, size);
    place(named);
    return array;
  }

  IndexArray offsets(const Named& named) { return indices(named, checked_.view.requests + 1); }
  IndexArray per_request(const Named& named) {
    return named.tensor ? indices(named, checked_.view.requests) : IndexArray{};
  }

  Slices slices(const Ragged& rows, const RowNames& names, int64_t limit) {
    return {.indptr = offsets({names.indptr, rows.indptr}),
            .lengths = per_request({names.lengths, rows.lengths}),
            .list_size = limit};
  }

  Slices slices(const Uniform& rows, const RowNames& names, int64_t limit) const {
    require(rows.requests == checked_.view.requests, names.whole, ": expected ", checked_.view.requests,
            " requests, as the queries have, got ", rows.requests);
    require(0 <= rows.length && rows.length <= kMaxKeys, names.whole, ": expected a length from 0 to ", kMaxKeys,
            ", got ", rows.length);
    require(rows.requests * rows.length <= limit, names.whole, ": expected at most ", limit, " rows in all, got ",
            rows.requests * rows.length);
    return {.stride = rows.length, .pages = rows.length, .list_size = limit};
  }

  Slices slices(const PageList& list, const RowNames& names, int64_t /*limit*/) {
    require(!(list.lengths && list.last_page_lengths), "keys: expected lengths or last_page_lengths, got both");
    const bool of_last_page = static_cast<bool>(list.last_page_lengths);
    checked_.view.lookup.page_ids = indices({"keys.indices", list.indices}, kAnySize);
    checked_.page_ids = if_on_device(list.indices);
    return {.indptr = offsets({names.indptr, list.indptr}),
            .lengths = of_last_page ? per_request({"keys.last_page_lengths", list.last_page_lengths})
                                    : per_request({names.lengths, list.lengths}),
            .list_size = checked_.view.lookup.page_ids.size,
            .lengths_of_last_page = of_last_page};
  }

  Slices slices(const BlockTable& blocks, const RowNames& names, int64_t limit) {
    const Named table{"keys.table", blocks.table};
    table.given().shaped("[requests, pages]", {blocks.rows ? kAnySize : checked_.view.requests, kAnySize});
    checked_.view.table_rows = {per_request({"keys.rows", blocks.rows}), blocks.table.shape[0]};
    checked_.view.lookup.page_ids = view_indices(table);
    place(table);
    checked_.page_ids = if_on_device(blocks.table);
    return {.lengths = indices({names.lengths, blocks.lengths}, checked_.view.requests),
            .stride = blocks.table.strides[0],
            .pages = blocks.table.shape[1],
            .list_size = limit};
  }

  static Slices slices(Pool /*pool*/, const RowNames& /*names*/, int64_t limit) { return {.list_size = limit}; }

  void check_mask(const Mask& mask) {
    BatchView& view = checked_.view;
    const Named data{"mask.data", mask.data};
    place(data.given().typed({DType::kByte}).shaped("[bytes]", {kAnySize}).with_dense_rows());
    checked_.mask_data = if_on_device(mask.data);
    view.lookup.mask = static_cast<const uint8_t*>(address_of(mask.data));
    view.lookup.mask_is_packed = mask.packed;
    view.lookup.mask_is_fresh_only = mask.fresh_only;
    view.mask_bytes = mask.data.shape[0];
    view.mask_columns = per_request({"mask.column_offsets", mask.column_offsets});
    if (!mask.offsets && view.requests <= 1) return;
    view.mask_offsets = indices({"mask.offsets", mask.offsets}, kAnySize);
    const int64_t extra = view.mask_offsets.size - view.requests;
    require(extra == 0 || extra == 1, "mask.offsets: expected ", view.requests, " or ", view.requests + 1,
            " elements, got ", view.mask_offsets.size);
  }

  void check_spans(const Spans& spans) {
    require(checked_.view.lookup.mask == nullptr, "spans: expected none beside a mask, which replaces the causal rule");
    const Named bounds{"spans.bounds", spans.bounds};
    const IndexArray pair = view_indices(bounds.given().shaped("[spans, 2]", {kAnySize, 2}));
    const int64_t count = spans.bounds.shape[0];
    require_range("spans.bounds: the number of spans", count, 0, kMaxSpans);
    place(bounds);
    const bool needs_offsets = spans.indptr || checked_.view.requests > 1;
    checked_.view.spans = {.owners = {.indptr = needs_offsets ? offsets({"spans.indptr", spans.indptr}) : IndexArray{},
                                      .pages = count,
                                      .list_size = count},
                           .begins = {pair.data, count, static_cast<int>(spans.bounds.strides[0]), pair.wide},
                           .to_end = pair.stride,
                           .left = narrowed(kUnbounded, spans.window_left)};
  }

  bool host_reads(const IndexArray& array) const {
    return !array || array.size == 0 ||
           std::ranges::any_of(checked_.to_upload, [&](const HostBytes& bytes) { return bytes.data == array.data; });
  }
  bool host_reads(const Slices& slices) const { return host_reads(slices.indptr) && host_reads(slices.lengths); }

  // Checks as much of `slices` as is on the host, and calls visit(request, slice) if that is all of it.
  template <class Visit>
  void scan(Slices slices, int page_size, FaultKind bad_offsets, FaultKind bad_length, Visit visit) const {
    if (!host_reads(slices.indptr)) return;
    const bool is_complete = host_reads(slices.lengths);
    if (!is_complete && !slices.indptr) return;
    if (!is_complete) slices.lengths = {}, slices.lengths_of_last_page = false;
    // Of uniform requests the last one says it all.
    const int requests = checked_.view.requests;
    for (int request = slices.indptr || slices.lengths ? 0 : std::max(requests - 1, 0); request < requests; ++request) {
      const Slice slice =
          resolve_slice(slices, fetch_slice(slices, request), request, page_size, bad_offsets, bad_length);
      if (is_complete || slice.fault.kind() == bad_offsets) slice.fault.raise();
      if (is_complete && slice.count > 0) visit(request, slice);
    }
  }

  void need_pages(int request, const Slice& slice) {
    const Lookup& lookup = checked_.view.lookup;
    const auto need = [&](int64_t page) {
      const Fault fault = page_fault(lookup, request, page);
      if (page < 0 || page == INT64_MAX) fault.raise();
      checked_.cached_pages.raise_to(page + 1, fault);
    };
    if (!lookup.page_ids) return need(slice.begin + slice.count - 1);
    const IndexArray& rows = checked_.view.table_rows.picks;
    if (!host_reads(lookup.page_ids) || !host_reads(rows)) return;
    int64_t begin = page_offset(checked_.view, slice);
    if (rows) find_table_row(checked_.view, request, begin).raise();
    for (int key = 0; key < slice.count; key += lookup.page_size.value) need(locate_key(lookup, begin, key).page);
  }

  void check_host_values() {
    const BatchView& view = checked_.view;
    const auto need_rows = [](Need& need, FaultKind kind, int request, const Slice& slice) {
      need.raise_to(slice.begin + slice.count, Fault::of(kind, request, slice.begin + slice.count));
    };
    if (host_reads(view.queries)) checked_.max_q_len = 0;
    scan(view.queries, 1, FaultKind::kQueryOffsets, FaultKind::kQueryLength, [&](int request, const Slice& slice) {
      need_rows(checked_.q_rows, FaultKind::kQueryRows, request, slice);
      checked_.max_q_len = std::max<int64_t>(checked_.max_q_len, slice.count);
    });
    scan(view.cached, checked_.form.page_size, FaultKind::kKeyOffsets, FaultKind::kKeyLength,
         [&](int request, const Slice& slice) { need_pages(request, slice); });
    if (view.has_fresh) {
      scan(view.fresh, 1, FaultKind::kFreshOffsets, FaultKind::kFreshLength, [&](int request, const Slice& slice) {
        need_rows(checked_.fresh_rows, FaultKind::kFreshRows, request, slice);
      });
    }
    const bool reads_all =
        std::ranges::all_of(request_tensors(view), [&](const IndexArray* array) { return host_reads(*array); }) &&
        host_reads(view.spans.owners) && host_reads(view.spans.begins) && host_reads(view.table_rows.picks);
    std::vector<KeyRange> spans;
    if (reads_all && (view.first_keys || view.end_keys || view.lookup.mask != nullptr || view.needs_planner()))
      resolve_requests(view, spans);
  }

  Device device_;
  CheckedBatch checked_;
};

}  // namespace

KeyForm form_of(const Batch& batch) {
  const bool is_pool = std::holds_alternative<Pool>(batch.keys);
  KeyForm form{.is_paged = is_pool, .has_fresh = batch.fresh.has_value(), .is_pool = is_pool};
  std::visit(
      [&](const auto& keys) {
        if constexpr (requires { keys.page_size; }) {
          require_range("keys.page_size", keys.page_size, 1, kMaxKeys);
          form.is_paged = true;
          form.page_size = static_cast<int>(keys.page_size);
        }
      },
      batch.keys);
  return form;
}

IndexArray check_indices(const Named& named, int64_t size) {
  return view_indices(named.given().shaped("[elements]", {size}));
}

IndexArray view_last_axis(const Named& named) { return view_indices(named.given()); }

CheckedBatch check_batch(const Batch& batch, const Visibility& visibility, Device device) {
  return BatchChecker(device).check(batch, visibility);
}

}  // namespace rapt::core
