// The prefill kernel's loader warps: one each for Q, K and V.
#pragma once

#include "cuda/kernels/prefill/shared.cuh"
#include "cuda/ptx/hopper.cuh"
#include "cuda/ptx/matrix.cuh"

namespace rapt::gpu::prefill {

// The box holds the packed rows in order. Those past the item's are another request's, or zeros, and are never stored.
template <class C>
__device__ __forceinline__ void run_q_loader(const AttentionParams& params, const TensorMaps& maps, Shared<C>& shared) {
  const auto policy = ptx::CachePolicy::of(true);
  ptx::prefetch_tensor_map(&maps.q);
  ptx::wait_for_previous_kernel();
  shared.jobs.for_each([&](const Job& job) {
    if (job.steps == 0) return;
    const auto at = job.q_stage<C>();
    shared.q_ring.wait_until_empty(at);
    if (ptx::is_elected_lane()) {
      ptx::expect_bytes(shared.q_ring.full_barrier(at), params.tiling.tile_rows() * 2 * C::kDim);
#pragma unroll
      for (int panel = 0; panel < C::kDim / kPanelChannels; ++panel) {
        ptx::copy_box(ptx::shared_address(shared.q[at.stage()]) + panel * C::kQPanelBytes, &maps.q,
                      {panel * kPanelChannels, job.item.first_head, job.item.request.q_begin + job.item.first_token, 0},
                      shared.q_ring.full_barrier(at), policy);
      }
      shared.q_ring.publish(at);
    }
  });
}

// Loads K or V. A lone warp beside the consumers runs at some 8 clocks per instruction, and has
// about 2400 per step. So each common case has a short loop of its own, and leaves the steps it cannot take to the
// last.
template <class C>
class KeyLoader {
 public:
  __device__ KeyLoader(const AttentionParams& params, const TensorMaps& maps, Shared<C>& shared, Side side)
      : params_(params), maps_(maps), shared_(shared), side_(side) {}

  __device__ void run() {
    if (maps_.has_keys[kCached]) ptx::prefetch_tensor_map(&maps_.keys[kCached][side_]);
    if (maps_.has_keys[kFresh]) ptx::prefetch_tensor_map(&maps_.keys[kFresh][side_]);
    ptx::wait_for_previous_kernel();
    shared_.jobs.for_each([&](const Job& queued) {
      // The consumers are then some three steps from the end: time to find the next job and load its Q.
      steps_until_asking_ = side_ == kKeys ? max(queued.steps - 1, 0) : -1;
      if (steps_until_asking_ == 0) ask_for_job();
#pragma unroll 1
      for (int index = kCached; index <= kFresh; ++index) {
        const auto source = static_cast<Source>(index);
        const Job& job = ptx::unhoisted(queued);
        key_ = job.segments[source].key_of_step_0 + (source == kCached ? 0 : job.cached_steps * C::kStepKeys);
        end_ = job.segments[source].end;
        if (key_ == end_) continue;
        if (source == kCached && maps_.streams_cached_rows) {
          if (lookup().page_ids && dim() == channels()) stream_rows(job);
        } else if (maps_.has_keys[source]) {
          if (source == kCached && lookup().page_ids) {
            load_page_runs(job);
          } else {
            load_tiles(job, source);
          }
        }
#pragma unroll 1
        while (key_ < end_) load_any_step(job.item, source);
      }
    });
    ptx::wait_for_copies();
  }

 private:
  static constexpr int kPanels = C::kDim / kPanelChannels;
  static constexpr int kBlocks = core::ceil_div(C::kStepKeys, kWarpSize);  // of a key per lane

  // One copy of the code serves both sides even if V is narrower: short jobs are bound by instruction fetch.
  __device__ int channels() const { return side_ == kKeys ? C::kDim : C::kVDim; }
  __device__ bool has_panel(int panel) const { return panel < C::kVDim / kPanelChannels || side_ == kKeys; }
  __device__ int tile_bytes() const { return 2 * C::kStepKeys * channels(); }
  __device__ const core::Lookup& lookup() const { return shared_.assignment.lookup; }
  __device__ Ring<C::kStages>& ring() const { return shared_.rings[side_]; }
  __device__ char* tile() const { return (side_ == kKeys ? shared_.k[0] : shared_.v[0]) + at_.stage() * tile_bytes(); }
  __device__ int dim() const { return side_ == kKeys ? params_.problem.dims.head_dim : params_.problem.dims.v_dim; }
  __device__ const core::RowsView& rows_of(const core::SourceView& view) const {
    return side_ == kKeys ? view.k : view.v;
  }

  static __device__ int64_t row_of_key_0(const core::Request& request, Source source) {
    return source == kCached ? request.page_begin : request.fresh_begin - request.cached_count;
  }

  static __device__ int own_lane() { return ptx::thread_index() % kWarpSize; }

  __device__ void ask_for_job() const {
    if (lane_index() == 0) shared_.wants_job.arrive();
  }

  __device__ void next_step() {
    ++at_;
    key_ += C::kStepKeys;
    if (--steps_until_asking_ == 0) ask_for_job();
  }

  __device__ void copy_boxes(Source source, int row, int slot, int head, int page, ptx::CachePolicy policy) const {
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      if (!has_panel(panel)) break;
      ptx::copy_box(ptx::shared_address(tile()) + panel * C::kKeyPanelBytes + row * kPanelRowBytes,
                    &maps_.keys[source][side_], {panel * kPanelChannels, slot, head, page}, ring().full_barrier(at_),
                    policy);
    }
  }

  // Ragged keys, a tile per copy. Scores of keys past the end are replaced, but their values must be finite.
  __device__ void load_tiles(const Job& job, Source source) {
    const core::Item& item = job.item;
    const core::Request& request = item.request;
    const int finite_end = min(request.end_key(), source == kCached ? request.cached_count : request.key_count);
    const int stop = side_ == kKeys ? end_ : min(end_, finite_end - C::kStepKeys + 1);
    const int first_row = static_cast<int>(row_of_key_0(request, source));
    const int head = item.kv_head;
    const auto policy = ptx::CachePolicy::of(job.is_only_reader);
#pragma unroll 1
    for (; key_ < stop; next_step()) {
      ring().wait_until_empty(at_);
      if (ptx::is_elected_lane()) {
        ptx::expect_bytes(ring().full_barrier(at_), tile_bytes());
        copy_boxes(source, 0, first_row + key_, head, 0, policy);
      }
      __syncwarp();
      ring().publish(at_);
    }
  }

  // Pages that hold whole runs of keys, a run per copy.
  __device__ void load_page_runs(const Job& job) {
    const core::Item& item = job.item;
    constexpr int kRuns = C::kStepKeys / kPageRun;
    const core::Request& request = item.request;
    const int stop = min(end_, min(request.end_key(), request.cached_count) - C::kStepKeys + 1);
    if (key_ % kPageRun != 0 || key_ >= stop) return;
    const int head = item.kv_head;
    const int own_run = min(own_lane(), kRuns - 1) * kPageRun;
    const auto policy = ptx::CachePolicy::of(job.is_only_reader);
    const bool is_elected = ptx::is_elected_lane();
    auto id = core::fetch_page_id(lookup(), request.page_begin, key_ + own_run);
#pragma unroll 1
    for (; key_ < stop; next_step()) {
      const core::KeyPlace place = core::locate_key(lookup(), 0, key_ + own_run, id);
      if (__any_sync(kAllLanes, !core::is_in_pool(place.page, params_.problem.cached.pages))) return;
      if (key_ + C::kStepKeys < stop)
        id = core::fetch_page_id(lookup(), request.page_begin, key_ + C::kStepKeys + own_run);
      ring().wait_until_empty(at_);
      if (own_lane() == 0) ptx::expect_bytes(ring().full_barrier(at_), tile_bytes());
#pragma unroll
      for (int run = 0; run < kRuns; ++run) {
        const int slot = __shfl_sync(kAllLanes, place.slot, run);
        const int page = __shfl_sync(kAllLanes, static_cast<int>(place.page), run);
        if (is_elected) copy_boxes(kCached, run * kPageRun, slot, head, page, policy);
      }
      ring().publish(at_);
    }
  }

  __device__ uint32_t own_place(int block_row, int lane) const {
    return ptx::shared_address(tile()) + (block_row + lane / 8) * kPanelRowBytes + 16 * (lane % 8 ^ lane / 8);
  }

  // Four rows of a block of 32, whose row i lane i has. An FP8 chunk lands in the first half of its place.
  template <int kChunkBytes, class IsValid, class... Policy>
  __device__ void copy_four_rows(const char* own_row, int lane, uint32_t to, int row, IsValid is_valid_channel,
                                 Policy... policy) const {
    const int chunk = lane % 8;
    const auto address = __shfl_sync(kAllLanes, reinterpret_cast<uint64_t>(own_row), row + lane / 8);
    const char* from = reinterpret_cast<const char*>(address) + chunk * kChunkBytes;
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      if (!has_panel(panel)) break;
      ptx::copy<kChunkBytes>((to ^ (row & 4) << 4) + row * kPanelRowBytes + panel * C::kKeyPanelBytes,
                             from + panel * 8 * kChunkBytes, is_valid_channel(panel * kPanelChannels + 8 * chunk),
                             policy...);
    }
  }

  // Whole rows from pages of any size, by cp.async.
  __device__ void stream_rows(const Job& job) {
    const core::Item& item = job.item;
    const core::SourceView& cache = params_.problem.cached;
    const auto key_of = [&](int key, int block) { return min(key + block * kWarpSize + own_lane(), end_ - 1); };
    core::IndexArray::Fetched ids[kBlocks];
    const auto fetch = [&](int key) {
      const core::Lookup pages = lookup();
      __builtin_assume(pages.page_ids.data != nullptr);
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        ids[block] = core::fetch_page_id(pages, item.request.page_begin, key_of(key, block));
      }
    };
    fetch(key_);
    const auto policy = ptx::CachePolicy::of(job.is_only_reader);
#pragma unroll 1
    for (; key_ < end_; next_step()) {
      const int lane = own_lane();
      int pages[kBlocks];
      bool is_bad = false;
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        const int64_t page = lookup().page_ids.value_of(ids[block]);
        is_bad |= !core::is_in_pool(page, core::lesser<int64_t>(cache.pages, INT32_MAX));
        pages[block] = static_cast<int>(page);
      }
      if (__any_sync(kAllLanes, is_bad)) return;
      if (key_ + C::kStepKeys < end_) fetch(key_ + C::kStepKeys);
      ring().wait_until_empty(at_);
      const int rows = end_ - key_;
#pragma unroll 1
      for (int first = 0; first < (side_ == kKeys ? min(rows, C::kStepKeys) : C::kStepKeys); first += kWarpSize) {
        const core::KeyPlace place{pages[0], lookup().page_size.remainder(key_of(key_ + first, 0))};
        const char* own_row = rows_of(cache).row(place, item.kv_head);
        const uint32_t to = ptx::hide_uniform_terms(own_place(first, lane), lane);
#pragma unroll
        for (int row = 0; row < kWarpSize; row += 4) {
          if (row > 0 && row == C::kStepKeys % kWarpSize && first + row == C::kStepKeys) break;
          copy_four_rows<16>(
              own_row, lane, to, row, [&](int) { return row + lane / 8 < rows - first; }, policy);
        }
#pragma unroll
        for (int block = 1; block < kBlocks; ++block) pages[block - 1] = pages[block];
      }
      ring().publish_after_copies(at_);
    }
  }

  template <DType kCache>
  __device__ void widen_tile() const {
    auto* chunks = reinterpret_cast<uint4*>(tile()) + own_lane();
#pragma unroll 4
    for (int first = 0; first < tile_bytes() / 16; first += kWarpSize) {
      chunks[first] = ptx::widen_to<C::kType, kCache>(*reinterpret_cast<const uint2*>(chunks + first));
    }
  }

  // FP8, short rows, pages outside the pool, and the last keys of a request, whose values need zeros after them.
  __device__ void load_any_step(const core::Item& item, Source source) {
    const core::Problem& problem = params_.problem;
    const core::SourceView& view = source == kCached ? problem.cached : problem.fresh;
    const bool is_paged = source == kCached && lookup().page_ids;
    const bool is_fp8 = source == kCached && core::is_fp8(problem.dims.kv_dtype);
    const int lane = own_lane();
    const int rows = min(end_ - key_, C::kStepKeys);
    const auto key_of = [&](int row) { return key_ + min(row + lane, rows - 1); };
    const auto fetch = [&](int row) {
      return is_paged ? core::fetch_page_id(lookup(), item.request.page_begin, key_of(row))
                      : core::IndexArray::Fetched{};
    };
    auto id = fetch(0);
    ring().wait_until_empty(at_);
#pragma unroll 1
    for (int first = 0; first < rows; first += kWarpSize) {
      const core::KeyPlace place = is_paged ? core::locate_key(lookup(), 0, key_of(first), id)
                                            : core::KeyPlace{row_of_key_0(item.request, source) + key_of(first), 0};
      id = fetch(first + kWarpSize);
      const char* own_row = rows_of(view).row(place, item.kv_head);
      if (!core::is_in_pool(place.page, view.pages)) {
        report(params_.fault_word, core::page_fault(lookup(), item.request.index, place.page));
        own_row = params_.nan_row + side_ * kNanRowBytes;
      }
      const auto copy = [&, valid = dim()](auto chunk_bytes) {
#pragma unroll 2
        for (int row = 0; row < min(kWarpSize, rows - first); row += 4) {
          copy_four_rows<chunk_bytes>(own_row, lane, own_place(first, lane), row,
                                      [&](int channel) { return first + row + lane / 8 < rows && channel < valid; });
        }
      };
      is_fp8 ? copy(std::integral_constant<int, 8>{}) : copy(std::integral_constant<int, 16>{});
    }
    if (side_ == kValues) {
#pragma unroll 4
      for (int chunk = core::round_up(rows, 4) * 8 + lane; chunk < C::kStepKeys * 8; chunk += kWarpSize) {
#pragma unroll
        for (int panel = 0; panel < C::kVDim / kPanelChannels; ++panel)
          reinterpret_cast<uint4*>(tile() + panel * C::kKeyPanelBytes)[chunk] = {};
      }
    }
    ptx::wait_for_copies();
    __syncwarp();
    if (is_fp8) problem.dims.kv_dtype == DType::kE4M3 ? widen_tile<DType::kE4M3>() : widen_tile<DType::kE5M2>();
    ptx::fence_async_proxy();
    ring().publish(at_);
    next_step();
  }

  const AttentionParams& params_;
  const TensorMaps& maps_;
  Shared<C>& shared_;
  Side side_;
  RingCounter<C::kStages> at_;
  int key_ = 0;  // the next step's first
  int end_ = 0;  // of this source's keys in the job
  int steps_until_asking_ = 0;
};

}  // namespace rapt::gpu::prefill
