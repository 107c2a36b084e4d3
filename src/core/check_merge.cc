#include "core/check_merge.h"

#include <cmath>

#include "core/key_tensors.h"

namespace rapt::core {

std::array<int64_t, 3> merged_shape(std::span<const Partial> partials) {
  require_range("partials: their number", std::ssize(partials), 1, kMaxPartials);
  const Named first{"partials: out", partials[0].out};
  const Tensor& out = first.given().tensor;
  if (out.rank != 3 && out.rank != 4) first.fail_shape("[rows, heads, dim] or [rows, parts, heads, dim]");
  return {out.shape[0], out.shape[out.rank - 2], out.shape[out.rank - 1]};
}

MergeProblem check_merge(std::span<const Partial> partials, const Partial& result, const MergeOptions& options) {
  const std::array<int64_t, 3> shape = merged_shape(partials);
  const int64_t rows = shape[0];
  const int64_t heads = shape[1];
  const int64_t dim = shape[2];
  const Device device = partials[0].out.device;
  require_range("partials: the number of rows", rows, 0, kMaxRows);
  require_range("partials: the number of heads", heads, 0, kMaxHeads);
  require_range("partials: the number of channels", dim, 0, kMaxRows);
  require(std::isfinite(options.lse_factor) && options.lse_factor > 0,
          "lse_factor: expected a positive, finite number, got ", options.lse_factor);

  const auto view = [&](const Named& out, const Named& lse, bool is_stack) {
    out.on(device).typed({DType::kFloat16, DType::kBFloat16, DType::kFloat32});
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
  problem.result =
      view(Named{"out", result.out}.given().writable(), Named{"lse", result.lse}.given().writable(), false);
  if (options.rows) {
    Named{"rows", options.rows}.on(device).typed({DType::kByte}).shaped("[rows]", {rows});
    problem.row_mask = static_cast<const uint8_t*>(options.rows.data);
    problem.row_mask_stride = options.rows.strides[0];
  }
  return problem;
}

}  // namespace rapt::core
