#include "cuda/kernels/registry.h"
#include "cuda/runtime/tensor_map.h"

namespace rapt::gpu::prefill {
namespace {

Layout layout_of(const Instance& instance) {
  return {instance.q_dtype, instance.qk_dim, instance.v_dim, instance.kv_dtype};
}

std::optional<Launch> configure(const Target& target, bool has_short_tiles) {
  return launch_of(find_wgmma_instance("prefill", target.dims), target, has_short_tiles);
}

Estimate estimate(const Launch& /*launch*/, const Call& call) {
  return {call.typical_rows() > core::kMostDecodeRows ? Estimate::kGood : Estimate::kFair};
}

// Short tiles are for a batch that fits one wave of them. Over more keys, larger tiles fill the SMs by splitting, and
// read each key less often.
Estimate estimate_short_tiles(const Launch& launch, const Call& call) {
  constexpr double kMostKeys = 768;
  const core::Tiling& tiling = launch.tiling();
  const int64_t tiles = call.requests() * core::ceil_div<int64_t>(call.typical_tokens(), tiling.tile_tokens);
  const bool is_small = tiles * tiling.rounds <= tiling.workers() && call.most_keys() <= kMostKeys * call.requests();
  return is_small && !call.may_meet_any_mix() ? Estimate{estimate(launch, call).fit, -1} : Estimate{Estimate::kPoor};
}

void start(const Start& start) {
  const Layout layout = layout_of(start.instance);
  Start own = start;
  own.shape.threads = layout.threads(), own.shape.shared_bytes = layout.total_bytes();
  own(make_maps(start));
}

bool map_source(CUtensorMap (&maps)[2], const core::SourceView& source, const core::Dims& dims,
                const core::KeyForm& form, int kv_block_keys, int per_channel) {
  const auto mapping = [&](const core::RowsView& rows, int channels) -> Mapping {
    if (form.is_paged) return map_pages(rows, channels, form.page_size, dims.kv_heads, source.pages, kPageRun);
    return map_ragged(rows, channels, dims.kv_heads, source.pages, kv_block_keys);
  };
  const Mapping k = mapping(source.k, dims.head_dim / per_channel);
  const Mapping v = mapping(source.v, dims.v_dim / per_channel);
  if ((form.is_paged && form.page_size % kPageRun != 0) || !k.is_possible() || !v.is_possible()) return false;
  k.encode(maps[kKeys]);
  v.encode(maps[kValues]);
  return true;
}

// 16-bit fresh keys need an instantiation in their own type, which dequantises slowly.
const Instance& instance_for(const Instance& found, const core::Problem& problem) {
  core::Dims dims = problem.dims;
  if (!problem.has_fresh || dims.kv_dtype == dims.dtype) return found;
  dims.kv_dtype = kAnyType, dims.head_dim = found.qk_dim, dims.v_dim = found.v_dim;
  const Instance* own = find_instance(found.family, dims);
  if (own == nullptr || own->qk_dim != found.qk_dim)
    core::fail<Error::Kind::kRuntime>("this build of Rapt has no prefill kernel for fresh keys beside an FP8 cache");
  return *own;
}

}  // namespace

std::optional<Launch> launch_of(const Instance* instance, const Target& target, bool has_short_tiles) {
  const core::Dims& dims = target.dims;
  if (instance == nullptr || !target.gpu.is_hopper || dims.head_dim % 8 != 0 || dims.v_dim % 8 != 0)
    return std::nullopt;
  const Layout layout = layout_of(*instance);
  const int rows = has_short_tiles ? kGroupRows : layout.rows();
  // The tensor cores do a tile's key in rows * channels / 2048 clocks, and the softmax adds some, or all of its time
  // to a lone warpgroup's.
  const int softmax_channels = has_short_tiles ? 224 : 64;
  const core::Costs costs{.per_unit = 4000,
                          .per_key_load = rows * (layout.dim + layout.v_dim + softmax_channels) / 2048,
                          .rows_per_block = kGroupRows,
                          .per_combine = 5000,
                          .per_split = rows * layout.v_dim / 10,
                          .least_share = 4000};
  Program program{.tiling = core::Tiling::of(dims, rows, layout.kv_block_keys(), target.sms, 1, costs),
                  .slot_floats = layout.partial_floats()};
  if (dims.group % program.tiling.tile_heads != 0) return std::nullopt;  // Q's box has one width
  constexpr int kSectionBytes = 32 << 20;
  program.tiling.section_keys = kSectionBytes / ((dims.head_dim + dims.v_dim) * core::size_of(dims.kv_dtype));
  program.tiling.page_run = kPageRun;
  if (target.is_batch_invariant) program.cut_into_chunks(1024);
  return Launch{instance, {program.tiling.workers(), layout.threads(), layout.total_bytes()}, {program}};
}

TensorMaps make_maps(const Start& start) {
  const core::Problem& problem = start.params.problem;
  const core::Tiling& tiling = start.params.tiling;
  const core::KeyForm& form = start.call.batch.form;
  TensorMaps maps{};
  const core::Dims& dims = problem.dims;
  map_packed(problem, problem.q, dims.head_dim * core::size_of(dims.dtype) / 2, tiling.tile_heads, tiling.tile_tokens)
      .encode(maps.q);
  if (dims.head_dim <= kLargestStagedDim && dims.v_dim <= kLargestStagedDim)
    map_packed(problem, problem.out.rows, dims.v_dim, tiling.tile_heads, tiling.tile_tokens).encode(maps.out);
  const int per_channel = core::is_fp8(start.instance.kv_dtype) ? 2 : 1;
  const bool is_copied_as_stored = start.instance.copies_as_stored(dims);
  maps.has_keys[kCached] = is_copied_as_stored && map_source(maps.keys[kCached], problem.cached, dims, form,
                                                             tiling.kv_block_keys, per_channel);
  maps.has_keys[kFresh] =
      form.has_fresh && map_source(maps.keys[kFresh], problem.fresh, dims, {}, tiling.kv_block_keys, per_channel);
  maps.streams_cached_rows =
      !maps.has_keys[kCached] && is_copied_as_stored && form.is_paged && start.params.cached_rows.fits();
  return maps;
}

constinit const Kernel kKernel{"prefill", kAccepts, [](const Target& target) { return configure(target, false); },
                               estimate,  start,    instance_for};

constinit const Kernel kShortTiles{
    "prefill-64",         kAccepts, [](const Target& target) { return configure(target, true); },
    estimate_short_tiles, start,    instance_for};

}  // namespace rapt::gpu::prefill
