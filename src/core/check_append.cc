#include "core/check_append.h"

#include <algorithm>
#include <cmath>

#include "core/check_batch.h"
#include "core/check_sparse.h"
#include "core/key_tensors.h"
#include "core/overlap.h"

namespace rapt::core {
namespace {

// Whether V is some of K's channels, the same in the source and in the cache, so that both writes agree.
bool repeats_keys(const AppendProblem& problem, int64_t rows) {
  const AppendSide &k = problem.k, &v = problem.v;
  const int64_t bytes_in = reinterpret_cast<std::intptr_t>(v.to.data) - reinterpret_cast<std::intptr_t>(k.to.data);
  const int64_t first = bytes_in / size_of(problem.to_dtype);
  if (first < 0 || first + v.dim > k.dim || v.scale != k.scale) return false;
  const auto from_channel = [&](RowsView rows, DType dtype) {
    rows.data += first * size_of(dtype);
    return rows;
  };
  return v.to == from_channel(k.to, problem.to_dtype) &&
         (rows == 0 || v.from == from_channel(k.from, problem.from_dtype));
}

// Whether V's pages are other pages of K's pool. The caller's slots then keep the writes apart, as they do those of
// rows.
bool is_shifted_by_pages(const AppendProblem& problem) {
  RowsView k = problem.k.to;
  const RowsView& v = problem.v.to;
  const int64_t bytes = reinterpret_cast<std::intptr_t>(v.data) - reinterpret_cast<std::intptr_t>(k.data);
  k.data = v.data;
  return bytes != 0 && k.page_stride != 0 && bytes % k.page_stride == 0 && k == v && problem.k.dim == problem.v.dim;
}

template <class RequireUnwritten>
Placing check_slots(const Slots& slots, int64_t rows, const Tensor& pages, RequireUnwritten require_unwritten) {
  require_range("k: the number of rows", rows, 0, kMaxRows);
  require_range("k_cache: the page size", pages.shape[1], 1, kMaxKeys);
  Placing placing{.pages = pages.shape[0], .page_size = pages.shape[1]};
  const auto indices = [&](const Named& named, int64_t size) {
    const IndexArray array = check_indices(named.on(pages.device), size);
    require_unwritten(named);
    return array;
  };
  const auto* positions = std::get_if<Positions>(&slots);
  const Named places =
      positions != nullptr ? Named{"slots.positions", positions->positions} : Named{"slots", std::get<Tensor>(slots)};
  placing.slots = indices(places, kAnySize);
  require(placing.slots.size <= rows, places.name, ": expected at most ", rows, " elements, as k has rows, got ",
          placing.slots.size);
  placing.rows = static_cast<int>(placing.slots.size);
  if (positions != nullptr) {
    placing.requests = indices({"slots.requests", positions->requests}, placing.rows);
    placing.indptr = indices({"slots.indptr", positions->indptr}, kAnySize);
    placing.indices = indices({"slots.indices", positions->indices}, kAnySize);
  }
  return placing;
}

}  // namespace

ScaleView check_scale(const Named& head_scales, float scale, Device device, int64_t heads) {
  require(std::isfinite(scale) && scale != 0, head_scales.name, ": expected a finite number other than 0, got ", scale);
  ScaleView view{.value = scale};
  if (!head_scales.tensor) return view;
  const Tensor& tensor = head_scales.on(device).typed({DType::kFloat32}).tensor;
  const bool is_single = std::count(tensor.shape.begin(), tensor.shape.begin() + tensor.rank, 1) == tensor.rank;
  view.per_head = static_cast<const float*>(tensor.data);
  if (!is_single) view.head_stride = head_scales.shaped("[heads]", {heads}).narrow_stride(0);
  return view;
}

AppendProblem check_append(const Tensor& k, const Tensor& v, const Cache& cache, const Slots& slots) {
  const KeyTensors pages = as_pages({"k_cache", cache.k}, {"v_cache", cache.v}, cache.layout, true);
  const Device device = pages.k.device;
  Named{"k_cache", pages.k}.typed(kFloatTypes);
  const int64_t heads = pages.k.shape[2];
  const int64_t rows = Named{"k", k}.given().typed(kFloatTypes).tensor.shape[0];
  require_range("k_cache: the number of heads", heads, 1, kMaxHeads);

  const auto side = [&](const Named& from, const Named& to, const Named& head_scales, float scale) {
    to.on(device).typed({pages.k.dtype}).shaped(kKeyAxes, {pages.k.shape[0], pages.k.shape[1], heads, kAnySize});
    const int64_t dim = to.with_dense_rows().tensor.shape[3];
    require(dim <= kMaxDim, to.name, ": expected at most ", kMaxDim, " channels, got ", dim);
    from.on(device).typed({k.dtype}).shaped("[rows, KV heads, dim]", {rows, heads, dim}).with_dense_rows();
    return AppendSide{view_rows(from.tensor, 1), view_rows(to.tensor, 2), static_cast<int>(dim),
                      check_scale(head_scales, scale, device, heads)};
  };
  AppendProblem problem{.k = side({"k", k}, {"k_cache", pages.k}, {"k_scale", cache.k_head_scales}, cache.k_scale),
                        .v = side({"v", v}, {"v_cache", pages.v}, {"v_scale", cache.v_head_scales}, cache.v_scale),
                        .from_dtype = k.dtype,
                        .to_dtype = pages.k.dtype,
                        .heads = static_cast<int>(heads)};

  Writes writes;
  writes.add({"k_cache", pages.k});
  Writes writes_of_v;
  Writes& with_v = repeats_keys(problem, rows) || is_shifted_by_pages(problem) ? writes_of_v : writes;
  with_v.add({"v_cache", pages.v});
  const auto require_unwritten = [&](const Named& named) {
    writes.require_apart_from(named);
    writes_of_v.require_apart_from(named);
  };
  require_unwritten({"k", k});
  require_unwritten({"v", v});
  require_unwritten({"k_scale", cache.k_head_scales});
  require_unwritten({"v_scale", cache.v_head_scales});

  problem.placing = check_slots(slots, rows, pages.k, require_unwritten);
  return problem;
}

PackingProblem check_packing(const Tensor& k, const Tensor& k_tail, const PackedCache& cache, const Slots& slots) {
  const Named records{"k_cache", cache.records};
  const PackedView view = check_packed(records, cache.format, Layout::kNHD);
  const auto rows_of = [&](const Named& named, int64_t rows, int64_t dim) {
    named.on(cache.records.device).typed({k.dtype}).shaped("[rows, 1, dim]", {rows, 1, dim}).with_dense_rows();
    return view_rows(named.tensor, 1);
  };
  Named{"k", k}.given().typed(kWideTypes);
  const int channels = view.record.channels();
  PackingProblem problem{.k = rows_of({"k", k}, kAnySize, k_tail ? kAnySize : channels),
                         .dtype = k.dtype,
                         .record = view.record,
                         .codes = view.codes,
                         .scales = view.scales};
  require_range("k: the number of channels", k.shape[2], 1, channels);
  problem.main_dim = static_cast<int>(k.shape[2]);
  if (k_tail) problem.k_tail = rows_of({"k_tail", k_tail}, k.shape[0], channels - problem.main_dim);
  Writes writes;
  writes.add(records);
  const auto require_unwritten = [&](const Named& named) { writes.require_apart_from(named); };
  require_unwritten({"k", k});
  require_unwritten({"k_tail", k_tail});
  problem.placing = check_slots(slots, k.shape[0], as_pages(records, Layout::kNHD, true), require_unwritten);
  return problem;
}

}  // namespace rapt::core
