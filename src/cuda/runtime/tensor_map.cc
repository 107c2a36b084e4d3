#include "cuda/runtime/tensor_map.h"

#include <cudaTypedefs.h>

#include <algorithm>
#include <span>

#include "cuda/common/tile.h"
#include "cuda/runtime/calls.h"

namespace rapt::gpu {
namespace {

using Axis = Mapping::Axis;

Mapping map_rows(const core::RowsView& view, int channels, int64_t rows, int box, Axis heads, bool heads_first) {
  const int64_t stride = rows == 1 ? 16 : view.page_stride;
  constexpr int64_t kWrappingStride = int64_t{1} << 34;  // 2^64 / kClippingRows
  const Axis clip{tile::kClippingRows, stride, box}, end{rows > 0 ? rows + 1 : 0, stride, 1};
  const Axis back{tile::kClippingRows + 1, kWrappingStride - stride, 1};
  return {view.data, channels, {heads_first ? heads : clip, heads_first ? clip : heads, end, back}, 5};
}

}  // namespace

bool Mapping::is_possible() const {
  return std::ranges::all_of(std::span(axes).first(rank - 1), [](const Axis& axis) {
    const bool has_stride = 0 < axis.stride_bytes && axis.stride_bytes < int64_t{1} << 40;
    return axis.size == 1 || (1 < axis.size && axis.size <= INT32_MAX && has_stride);
  });
}

void Mapping::encode(CUtensorMap& map) const {
  static const auto encode_tiled =
      reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(driver_function("cuTensorMapEncodeTiled"));
  std::array<cuuint64_t, 5> sizes = {static_cast<cuuint64_t>(channels)};
  std::array<cuuint64_t, 4> strides{};
  std::array<cuuint32_t, 5> box = {tile::kPanelChannels};
  constexpr std::array<cuuint32_t, 5> kDense = {1, 1, 1, 1, 1};
  for (size_t axis = 0; axis + 1 < rank; ++axis) {
    sizes[axis + 1] = axes[axis].size;
    strides[axis] = axes[axis].size == 1 ? 16 : axes[axis].stride_bytes;
    box[axis + 1] = axes[axis].box;
  }
  const CUresult status =
      encode_tiled(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, rank, data, sizes.data(), strides.data(), box.data(),
                   kDense.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                   CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  check_status(static_cast<cudaError_t>(status), "describing a tensor");
}

Mapping map_packed(const core::Problem& problem, const core::RowsView& rows, int channels, int heads, int tokens) {
  return map_rows(rows, channels, problem.q_rows, tokens, {problem.dims.q_heads, rows.head_stride, heads}, true);
}

Mapping map_pages(const core::RowsView& rows, int channels, int page_size, int kv_heads, int64_t pages, int run) {
  return {rows.data,
          channels,
          {{{page_size, rows.slot_stride, run}, {kv_heads, rows.head_stride, 1}, {pages, rows.page_stride, 1}}},
          4};
}

Mapping map_ragged(const core::RowsView& rows, int channels, int kv_heads, int64_t keys, int box) {
  return map_rows(rows, channels, keys, box, {kv_heads, rows.head_stride, 1}, false);
}

bool can_map_packed(const core::Problem& problem, const core::RowsView& rows) {
  return map_packed(problem, rows, 1, 1, 1).is_possible();
}

}  // namespace rapt::gpu
