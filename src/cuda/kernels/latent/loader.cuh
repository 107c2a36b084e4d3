// The latent kernel's loader warps. Each brings 16 keys of every step. Its first 16 lanes find one each, and the
// others find those of a later step, for prefetching.
#pragma once

#include "cuda/kernels/latent/scheduler.cuh"
#include "cuda/ptx/matrix.cuh"

namespace rapt::gpu::latent {

template <DType kType, bool kHasOwnValues>
class Loader {
 public:
  __device__ Loader(const AttentionParams& params, const TensorMaps& maps, Shared& shared, int index)
      : params_(params), maps_(maps), shared_(shared), first_row_(index * kPageRun) {}

  __device__ void run() {
    ptx::griddepcontrol_wait();
    shared_.jobs.for_each([&](const Job& job) {
      if (uniform(job.steps()) > 0) load(job);
      if (first_row_ == 0 && own_lane() == 0) queue_job_after(job, ptx::unhoisted(params_), shared_);
    });
    ptx::cp_async_wait_all();
  }

 private:
  static constexpr int kPrefetchLead = 2;  // steps

  struct Row {
    const char* main;
    const char* tail;
  };

  static __device__ int own_lane() { return ptx::thread_index() % kWarpSize; }
  static __device__ bool is_first(const Job& job) { return job.outline.q_count == 0; }
  __device__ const core::Lookup& lookup() const { return shared_.scheduler.assignment.lookup; }
  __device__ int tail_channels() const { return params_.problem.dims.head_dim - params_.problem.main_dim; }

  __device__ __forceinline__ void load(const Job& job) {
    auto id = fetch_page_id(job, 0);
    load_left_queries(job);
    // Until the scorer has finished the job before, there is no place for the rest.
    if (is_first(job)) load_rest_of_queries(job);
#pragma unroll 1
    for (int step = 0; step < job.steps(); ++step) {
      if constexpr (kHasOwnValues) load_rows(job, step, locate(job, step, id), kKeys, false);
      const core::KeyPlace place = locate(job, step, id);
      id = fetch_page_id(job, step + 1);
      const bool is_mapped = !kHasOwnValues && step < count_mapped_steps(maps_, job);
      if (is_mapped && __all_sync(kAllLanes, core::is_in_pool(place.page, params_.problem.cached.pages))) {
        load_boxes(job, step, place);
      } else {
        load_rows(job, step, place, kHasOwnValues ? kValues : kKeys, is_mapped);
      }
      tail_.advance(1, kTailSlots);
      if (step == 0 && !is_first(job)) load_rest_of_queries(job);
    }
  }

  // A panel for each warp.
  __device__ __forceinline__ void load_left_queries(const Job& job) {
    const PipelineState at = take_slot();
    const int panel = first_row_ / kPageRun;
    if (ptx::elect_sync()) {
      ptx::MBarrier& full = shared_.halves.full_barrier(at);
      const int4 box = box_of(job.item);
      ptx::mbarrier_expect_tx(full, params_.tiling.tile_rows() * kPanelRowBytes);
      ptx::tma_load(ptx::shared_address(shared_.tiles.halves[at.stage]) + panel * kPanelBytes, &maps_.q,
                    ragged_corner(panel, box), full, query_policy());
      if (!is_first(job)) ptx::tma_prefetch(&maps_.q, ragged_corner(kHalfPanels + panel, box));
    }
    __syncwarp();
    shared_.halves.publish(at);
  }

  __device__ __forceinline__ void load_rest_of_queries(const Job& job) {
    shared_.queries.wait_until_empty(query_stage(job));
    const int panel = first_row_ / kPageRun;
    if (ptx::elect_sync()) {
      ptx::MBarrier& full = shared_.queries.full_barrier(query_stage(job));
      const int4 box = box_of(job.item);
      const uint32_t to = ptx::shared_address(shared_.tiles.q_rest);
      const bool brings_tail = panel == kHalfPanels - 1;
      ptx::mbarrier_expect_tx(full, (1 + brings_tail) * params_.tiling.tile_rows() * kPanelRowBytes);
      ptx::tma_load(to + panel * kPanelBytes, &maps_.q, ragged_corner(kHalfPanels + panel, box), full, query_policy());
      if (brings_tail) {
        ptx::tma_load(to + kHalfPanels * kPanelBytes, &maps_.q_tail, ragged_corner(tail_panel(), box), full,
                      query_policy());
      }
      shared_.queries.publish(query_stage(job));
    }
    __syncwarp();
  }

  static __device__ ptx::CachePolicy query_policy() { return ptx::CachePolicy::of(true); }
  // An absent tail is read from beyond its tensor, as zeros.
  __device__ int tail_panel() const { return tail_channels() > 0 ? 0 : kMainChannels / kPanelChannels; }

  __device__ uint32_t own_part(const char* panels) const {
    return ptx::shared_address(panels) + first_row_ * kPanelRowBytes;
  }

  __device__ int first_key(const Job& job, int step) const {
    return job.segment_of(step).key_of_step_0 + step * kKvBlockKeys + first_row_;
  }
  __device__ int keys_left(const Job& job, int step) const { return job.segment_of(step).end - first_key(job, step); }
  __device__ int own_key(const Job& job, int step) const {
    const uint32_t lane = own_lane();
    return min(first_key(job, step) + static_cast<int>(lane % kPageRun + lane / kPageRun * kPrefetchLead * kKvBlockKeys),
               job.segment_of(step).end - 1);
  }

  __device__ core::IndexArray::Fetched fetch_page_id(const Job& job, int step) const {
    if (step >= job.cached_steps) return {};
    return core::fetch_page_id(lookup(), job.item.request.page_begin, own_key(job, step));
  }

  __device__ core::KeyPlace locate(const Job& job, int step, core::IndexArray::Fetched id) const {
    return core::locate_key(lookup(), job.item.request, own_key(job, step), id);
  }

  // Copies a half, and the tail if it has a place, from the row that each lane points to. Channels that the rows lack
  // become zeros. An FP8 chunk lands in the first half of its place.
  template <int kChunkBytes>
  __device__ void copy_half(const char* panels, const char* tail, int half, Row own, int main_dim,
                            ptx::CachePolicy policy) const {
    const int lane = own_lane();
    const int chunk = lane % 8;
    const uint32_t own_offset = lane / 8 * kPanelRowBytes + 16 * (chunk ^ lane / 8);
    const auto copy = [&](auto panel_count, const char* to, const char* own_row, int channels) {
      const uint32_t own_to = ptx::hide_uniform_terms(own_part(to) + own_offset, lane);
#pragma unroll
      for (int row = 0; row < kPageRun; row += 4) {
        const auto address = __shfl_sync(kAllLanes, reinterpret_cast<uint64_t>(own_row), row + lane / 8);
        const char* from = reinterpret_cast<const char*>(address) + chunk * kChunkBytes;
#pragma unroll
        for (int panel = 0; panel < decltype(panel_count)::value; ++panel) {
          ptx::cp_async<kChunkBytes>((own_to ^ (row & 4) << 4) + row * kPanelRowBytes + panel * kPanelBytes,
                                 from + panel * 8 * kChunkBytes, panel * kPanelChannels + 8 * chunk < channels, policy);
        }
      }
    };
    copy(std::integral_constant<int, kHalfPanels>{}, panels, own.main + half * (kHalfChannels / 8 * kChunkBytes),
         main_dim - half * kHalfChannels);
    if (tail != nullptr) copy(std::integral_constant<int, 1>{}, tail, own.tail, tail_channels());
  }

  // Memory serves the SMs unevenly once its queues are long, and a job's first step comes sooner if it comes alone.
  __device__ PipelineState take_slot() {
    const PipelineState at = take<kHalfSlots>(next_half_);
    shared_.halves.wait_until_empty(at);
    constexpr int kSlotsInFlight = 2;
    PipelineState earlier = at;
    earlier.advance(kHalfSlots - kSlotsInFlight, kHalfSlots);
    shared_.halves.wait_until_full({earlier.stage, earlier.parity ^ 1});
    return at;
  }

  // Whether keys should leave L2 first. That spares the partial results, but slows a long stream by up to 3%.
  __device__ bool leaves_first(const Job& job) const { return job.steps() < 48 || params_.tiling.team > 1; }

  __device__ int4 box_of_run(const Job& job, core::KeyPlace place) const {
    return {0, __shfl_sync(kAllLanes, place.slot, 0), job.item.kv_head,
            __shfl_sync(kAllLanes, static_cast<int>(place.page), 0)};
  }

  __device__ void load_boxes(const Job& job, int step, core::KeyPlace place) {
    const int4 box = box_of_run(job, place);
    const bool has_keys = keys_left(job, step) > 0;
    const auto policy = ptx::CachePolicy::of(leaves_first(job));
#pragma unroll
    for (int half = kLeft; half <= kRight; ++half) {
      const PipelineState at = take_slot();
      if (has_keys && ptx::elect_sync()) {
        ptx::MBarrier& full = shared_.halves.full_barrier(at);
        ptx::mbarrier_expect_tx(full, (kHalfPanels + (half == kLeft)) * kPageRun * kPanelRowBytes);
#pragma unroll
        for (int panel = 0; panel < kHalfPanels; ++panel) {
          ptx::tma_load(own_part(shared_.tiles.halves[at.stage]) + panel * kPanelBytes, &maps_.main,
                        int4{half * kHalfChannels + panel * kPanelChannels, box.y, box.z, box.w}, full, policy);
        }
        if (half == kLeft) {
          ptx::tma_load(own_part(shared_.tiles.tails[tail_.stage]), &maps_.tail,
                        int4{tail_panel() * kPanelChannels, box.y, box.z, box.w}, full, policy);
        }
      }
      __syncwarp();
      shared_.halves.publish(at);
    }
  }

  template <DType kCache>
  __device__ void dequantise(char* panels, char* tail) const {
#pragma unroll 1
    for (int panel = 0; panel < kHalfPanels + (tail != nullptr); ++panel) {
      char* rows = (panel < kHalfPanels ? panels + panel * kPanelBytes : tail) + first_row_ * kPanelRowBytes;
      auto* chunks = reinterpret_cast<uint4*>(rows) + own_lane();
      constexpr int kChunks = kPageRun * kPanelRowBytes / 16 / kWarpSize;
      uint2 codes[kChunks];
#pragma unroll
      for (int k = 0; k < kChunks; ++k) codes[k] = *reinterpret_cast<const uint2*>(chunks + k * kWarpSize);
#pragma unroll
      for (int k = 0; k < kChunks; ++k) chunks[k * kWarpSize] = ptx::dequantise_to<kType, kCache>(codes[k]);
    }
  }

  // Small pages, ragged keys, FP8, V apart, custom masks, and pages outside the pool.
  __device__ void load_rows(const Job& job, int step, core::KeyPlace place, Side side, bool is_mapped) {
    const core::Problem& problem = params_.problem;
    const core::SourceView& view = step < job.cached_steps ? problem.cached : problem.fresh;
    const bool is_fp8 = step < job.cached_steps && core::is_fp8(problem.dims.kv_dtype);
    const bool is_hidden = step >= job.first_masked_step && !job.item.sees(lookup(), own_key(job, step));
    Row row{(side == kKeys ? view.k : view.v).row(place, job.item.kv_head)};
    row.tail = side == kKeys ? view.k_tail.row(place, job.item.kv_head) : row.main;
    if (!core::is_in_pool(place.page, view.pages)) {
      report(params_.fault_slot, core::page_fault(lookup(), job.item.request.index, place.page));
      row.main = row.tail = params_.nan_row + side * kNanRowBytes;
    }
    if (is_hidden || (side == kValues && keys_left(job, step) <= own_lane() % kPageRun))
      row.main = row.tail = params_.nan_row + kNanRowBytes;  // zeros
    char* tail = side == kKeys ? shared_.tiles.tails[tail_.stage] : nullptr;
    const int main_dim = side == kKeys ? problem.main_dim : problem.dims.v_dim;
    is_fp8 ? load_fp8(row, main_dim, tail) : load_halves(job, row, main_dim, tail, is_mapped);
  }

  // Nobody else fences a step that counts as mapped.
  __device__ void load_halves(const Job& job, Row row, int main_dim, char* tail, bool is_mapped) {
#pragma unroll 1
    for (int half = kLeft; half <= kRight; ++half) {
      const PipelineState at = take_slot();
      copy_half<16>(shared_.tiles.halves[at.stage], half == kLeft ? tail : nullptr, half, row, main_dim,
                    ptx::CachePolicy::of(leaves_first(job)));
      if (is_mapped) {
        ptx::cp_async_wait_all();
        ptx::fence_proxy_async();
        shared_.halves.publish(at);
      } else {
        shared_.halves.publish_after_copies(at);
      }
    }
  }

  // The warp has to wait for its copies, so they had better come from L2.
  __device__ void load_fp8(Row row, int main_dim, char* tail) {
    PipelineState at = next_half_;
#pragma unroll 1
    for (int half = kLeft; half <= kRight; ++half) {
      copy_half<8>(shared_.tiles.halves[take_slot().stage], half == kLeft ? tail : nullptr, half, row, main_dim, {});
    }
    if (own_lane() >= kPageRun) ptx::prefetch_l2(row.tail), ptx::prefetch_bytes(row.main, main_dim);
    ptx::cp_async_wait_all();
    __syncwarp();
#pragma unroll 1
    for (int half = kLeft; half <= kRight; ++half, tail = nullptr, at.advance(1, kHalfSlots)) {
      char* panels = shared_.tiles.halves[at.stage];
      params_.problem.dims.kv_dtype == DType::kE4M3 ? dequantise<DType::kE4M3>(panels, tail)
                                                    : dequantise<DType::kE5M2>(panels, tail);
      shared_.halves.publish(at);
    }
  }

  const AttentionParams& params_;
  const TensorMaps& maps_;
  Shared& shared_;
  int first_row_;
  PipelineState next_half_{};
  PipelineState tail_{};
};

}  // namespace rapt::gpu::latent
