#include "cuda/runtime/tensor_maps.h"

#include <cudaTypedefs.h>

#include <algorithm>
#include <array>
#include <numeric>
#include <span>

#include "cuda/runtime/device.h"

namespace rapt::gpu {
namespace {

struct Axis {
  int64_t size;
  int64_t stride_bytes;
  int box;
};

// A 16-bit tensor: its channels, then three or four more axes.
struct Mapping {
  char* data;
  int channels;
  std::array<Axis, 4> axes;
  size_t rank;

  bool is_possible() const {
    return std::ranges::all_of(std::span(axes).first(rank - 1), [](const Axis& axis) {
      const bool has_stride = 0 < axis.stride_bytes && axis.stride_bytes < int64_t{1} << 40;
      return axis.size == 1 || (1 < axis.size && axis.size <= INT32_MAX && has_stride);
    });
  }

  void encode(CUtensorMap& map) const {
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
};

// Ragged rows, `box` at a time, as kernels/prefill/config.h describes.
Mapping map_rows(const core::RowsView& view, int channels, int64_t rows, int box, Axis heads, bool heads_first) {
  const int64_t stride = rows == 1 ? 16 : view.page_stride;
  constexpr int64_t kWrappingStride = int64_t{1} << 34;  // 2^64 / kClippingRows
  const Axis clip{tile::kClippingRows, stride, box}, end{rows > 0 ? rows + 1 : 0, stride, 1};
  const Axis back{tile::kClippingRows + 1, kWrappingStride - stride, 1};
  return {view.data, channels, {heads_first ? heads : clip, heads_first ? clip : heads, end, back}, 5};
}

Mapping map_packed(const core::Problem& problem, const core::RowsView& view, int channels, int heads, int tokens) {
  return map_rows(view, channels, problem.q_rows, tokens, {problem.dims.q_heads, view.head_stride, heads}, true);
}

Mapping map_pages(const core::RowsView& rows, int channels, int page_size, int kv_heads, int64_t pages, int run) {
  return {rows.data,
          channels,
          {{{page_size, rows.slot_stride, run}, {kv_heads, rows.head_stride, 1}, {pages, rows.page_stride, 1}}},
          4};
}

bool map_source(CUtensorMap (&maps)[2], const core::SourceView& source, const core::Dims& dims,
                const core::KeyForm& form, int kv_block_keys) {
  const auto mapping = [&](const core::RowsView& rows, int channels) -> Mapping {
    if (form.is_paged) return map_pages(rows, channels, form.page_size, dims.kv_heads, source.pages, prefill::kPageRun);
    return map_rows(rows, channels, source.pages, kv_block_keys, {dims.kv_heads, rows.head_stride, 1}, false);
  };
  const Mapping k = mapping(source.k, dims.head_dim);
  const Mapping v = mapping(source.v, dims.v_dim);
  if ((form.is_paged && form.page_size % prefill::kPageRun != 0) || !k.is_possible() || !v.is_possible()) return false;
  k.encode(maps[prefill::kKeys]);
  v.encode(maps[prefill::kValues]);
  return true;
}

bool number_rows(prefill::RowNumbering& numbering, const core::RowsView& rows, int64_t pages, int page_size) {
  const int64_t page_stride = pages > 1 ? rows.page_stride : 0, slot_stride = page_size > 1 ? rows.slot_stride : 0;
  const int64_t unit = std::max<int64_t>(std::gcd(page_stride, slot_stride), 1);
  numbering = {static_cast<uint32_t>(unit), static_cast<uint32_t>(page_stride / unit),
               static_cast<uint32_t>(slot_stride / unit)};
  const int64_t last = ((pages - 1) * page_stride + (page_size - 1) * slot_stride) / unit;
  return pages > 0 && page_stride >= 0 && slot_stride >= 0 && std::max(unit, last) <= UINT32_MAX;
}

}  // namespace

bool can_map_packed(const core::Problem& problem, const core::RowsView& rows) {
  return map_packed(problem, rows, 1, 1, 1).is_possible();
}

latent::TensorMaps make_latent_maps(const core::Problem& problem, const core::KeyForm& form,
                                    const core::Tiling& tiling) {
  latent::TensorMaps maps{};
  const int tail_dim = problem.dims.head_dim - problem.main_dim;
  map_packed(problem, problem.q, problem.main_dim, tiling.tile_heads, tiling.tile_tokens).encode(maps.q);
  maps.q_tail = maps.q;
  if (tail_dim > 0)
    map_packed(problem, problem.q_tail, tail_dim, tiling.tile_heads, tiling.tile_tokens).encode(maps.q_tail);
  if (form.page_size % latent::kPageRun != 0 || core::is_fp8(problem.dims.kv_dtype) || latent::has_own_values(problem))
    return maps;
  const auto mapping = [&](const core::RowsView& rows, int channels) {
    return map_pages(rows, channels, form.page_size, problem.dims.kv_heads, problem.cached.pages, latent::kPageRun);
  };
  const Mapping main = mapping(problem.cached.k, problem.main_dim);
  const Mapping tail = tail_dim > 0 ? mapping(problem.cached.k_tail, tail_dim) : main;
  maps.has_keys = main.is_possible() && tail.is_possible();
  if (maps.has_keys) main.encode(maps.main), tail.encode(maps.tail);
  return maps;
}

prefill::TensorMaps make_prefill_maps(const core::Problem& problem, const core::KeyForm& form,
                                      const core::Tiling& tiling) {
  using tile::kCached, tile::kFresh, tile::kKeys, tile::kValues;
  prefill::TensorMaps maps{};
  const core::Dims& dims = problem.dims;
  map_packed(problem, problem.q, dims.head_dim, tiling.tile_heads, tiling.tile_tokens).encode(maps.q);
  if (dims.head_dim <= prefill::kLargestStagedDim && dims.v_dim <= prefill::kLargestStagedDim)
    map_packed(problem, problem.out.rows, dims.v_dim, tiling.tile_heads, tiling.tile_tokens).encode(maps.out);
  maps.has_keys[kCached] = !core::is_fp8(problem.dims.kv_dtype) &&
                           map_source(maps.keys[kCached], problem.cached, problem.dims, form, tiling.kv_block_keys);
  maps.has_keys[kFresh] =
      form.has_fresh && map_source(maps.keys[kFresh], problem.fresh, problem.dims, {}, tiling.kv_block_keys);
  maps.streams_cached_rows =
      !maps.has_keys[kCached] && !core::is_fp8(dims.kv_dtype) && form.is_paged &&
      number_rows(maps.cached_rows[kKeys], problem.cached.k, problem.cached.pages, form.page_size) &&
      number_rows(maps.cached_rows[kValues], problem.cached.v, problem.cached.pages, form.page_size);
  return maps;
}

}  // namespace rapt::gpu
