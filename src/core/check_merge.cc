#include "core/check_merge.h"

#include <cmath>

#include "core/key_tensors.h"
#include "core/overlap.h"

namespace rapt::core {
namespace {

bool is_same_view(const Tensor& a, const Tensor& b) {
  for (int axis = 0; axis < a.rank; ++axis) {
    if (a.shape[axis] > 1 && a.strides[axis] != b.strides[axis]) return false;
  }
  return a.data == b.data && size_of(a.dtype) == size_of(b.dtype);
}

// Each element is then read before it is written, by the same thread.
bool is_in_place(const Tensor& result, const Tensor& partial) {
  if (partial.rank == result.rank) return is_same_view(result, partial);
  if (!overlap(result, partial)) return false;
  for (int64_t index = 0; index < partial.shape[1]; ++index) {
    const Tensor part = along_second_axis(partial, index);
    if (!is_same_view(result, part) && overlap(result, part)) return false;
  }
  return true;
}

void check_overlaps(std::span<const Partial> partials, const Partial& result, const MergeOptions& options) {
  Writes writes;
  writes.add({"out", result.out});
  writes.add({"lse", result.lse});
  for (const auto& [out, lse] : partials) {
    writes.require_apart_from({"partials: out", out}, is_in_place(result.out, out) ? &result.out : nullptr);
    writes.require_apart_from({"partials: lse", lse}, is_in_place(result.lse, lse) ? &result.lse : nullptr);
  }
  writes.require_apart_from({"rows", options.rows});
}

}  // namespace

ResultShape merged_shape(std::span<const Partial> partials) {
  require_range("partials: their number", std::ssize(partials), 1, kMaxPartials);
  const Named first{"partials: out", partials[0].out};
  const Tensor& out = first.given().tensor;
  if (out.rank != 3 && out.rank != 4) first.fail_shape("[rows, heads, dim] or [rows, parts, heads, dim]");
  const std::array shape = {out.shape[0], out.shape[out.rank - 2], out.shape[out.rank - 1]};
  require_range("partials: the number of rows", shape[0], 0, kMaxRows);
  require_range("partials: the number of heads", shape[1], 0, kMaxHeads);
  require_range("partials: the number of channels", shape[2], 0, kMaxRows);
  return shape;
}

MergeProblem check_merge(std::span<const Partial> partials, const Partial& result, const MergeOptions& options) {
  const ResultShape shape = core::merged_shape(partials);
  const int64_t rows = shape[0];
  const int64_t heads = shape[1];
  const int64_t dim = shape[2];
  const Device device = partials[0].out.device;
  require(std::isfinite(options.lse_factor) && options.lse_factor > 0,
          "lse_factor: expected a positive, finite number, got ", options.lse_factor);

  const auto view = [&](const Named& out, const Named& lse, bool is_stack) {
    out.on(device).typed(kWideTypes);
    lse.on(device).typed({DType::kFloat32});
    const int64_t parts = is_stack ? out.tensor.shape[1] : 1;
    if (is_stack) {
      out.shaped("[rows, parts, heads, dim]", {rows, parts, heads, dim});
      lse.shaped("[rows, parts, heads]", {rows, parts, heads});
    } else {
      out.shaped("[rows, heads, dim]", {rows, heads, dim});
      lse.shaped("[rows, heads]", {rows, heads});
    }
    require_range("partials: the number of parts", parts, 0, kMaxRows);
    const int head_axis = is_stack ? 2 : 1;
    return PartialView{view_rows(out.with_dense_rows().tensor, head_axis), view_rows(lse.tensor, head_axis),
                       static_cast<int>(parts)};
  };
  MergeProblem problem{.rows = static_cast<int>(rows),
                       .heads = static_cast<int>(heads),
                       .dim = static_cast<int>(dim),
                       .dtype = partials[0].out.dtype,
                       .result_dtype = result.out.dtype,
                       .lse_to_base2 = kLog2E / options.lse_factor};
  for (const Partial& partial : partials) {
    const Named out{"partials: out", partial.out};
    problem.partials[problem.count++] = view(out, {"partials: lse", partial.lse}, partial.out.rank == 4);
    out.typed({problem.dtype});
  }
  problem.result = view({"out", result.out}, {"lse", result.lse}, false);
  if (options.rows) {
    Named{"rows", options.rows}.on(device).typed({DType::kByte}).shaped("[rows]", {rows});
    problem.row_mask = static_cast<const uint8_t*>(options.rows.data);
    problem.row_mask_stride = options.rows.strides[0];
  }
  check_overlaps(partials, result, options);
  return problem;
}

}  // namespace rapt::core
