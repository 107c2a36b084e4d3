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
#pragma unroll
      for (int panel = 0; panel < C::kDim / kPanelChannels; ++panel) {
        ptx::copy_box(ptx::shared_address(shared.q[at.stage()]) + panel * C::kQPanelBytes, &maps.q,
                      {panel * kPanelChannels, job.item.first_head, job.item.request.q_begin + job.item.first_token, 0},
                      params.tiling.tile_rows() * kPanelRowBytes, shared.q_ring.full_barrier(at), policy);
      }
      shared.q_ring.publish(at);
    }
  });
}

// Loads K or V, of kChannels at most. Whole ragged tiles and whole runs of a page go by tensor copy. Threads copy the
// rest: other page sizes, FP8, pages outside the pool, and the last rows of a request, which need zeros after them.
template <class C, int kChannels>
class KeyLoader {
 public:
  __device__ KeyLoader(const AttentionParams& params, const TensorMaps& maps, Shared<C>& shared, Side side)
      : params_(params), maps_(maps), shared_(shared), side_(side) {}

  __device__ void run() {
    if (maps_.has_keys[kCached]) ptx::prefetch_tensor_map(&maps_.keys[kCached][side_]);
    if (maps_.has_keys[kFresh]) ptx::prefetch_tensor_map(&maps_.keys[kFresh][side_]);
    ptx::wait_for_previous_kernel();
    shared_.jobs.for_each([&](const Job& job) {
      if (job.steps == 0) ask_for_job();
      PageIds ids = fetch(job, 0);
#pragma unroll 1
      for (int step = 0; step < job.steps; ++step, ++at_) {
        ring().wait_until_empty(at_);
        // Finding the next job and loading its Q takes about as long as the steps that the consumers then have left.
        if (step == max(job.steps - 2, 0)) ask_for_job();
        const bool threads_copy = start_copies(job, step, ids);
        ids = fetch(job, step + 1);
        if (threads_copy) finish_thread_copies(job.source_of(step));
        __syncwarp();
        if (lane_index() == 0) ring().publish(at_);
      }
    });
  }

 private:
  static constexpr int kPanels = kChannels / kPanelChannels;
  static constexpr int kBlocks = core::ceil_div(C::kStepKeys, kWarpSize);  // of a key per lane

  struct PageIds {
    core::IndexArray::Fetched of_block[kBlocks];

    __device__ core::IndexArray::Fetched pop() {
      const auto first = of_block[0];
#pragma unroll
      for (int k = 1; k < kBlocks; ++k) of_block[k - 1] = of_block[k];
      return first;
    }
  };

  __device__ const core::Lookup& lookup() const { return shared_.assignment.lookup; }
  __device__ Ring<C::kStages>& ring() const { return shared_.rings[side_]; }
  __device__ char* tile() const { return side_ == kKeys ? shared_.k[at_.stage()] : shared_.v[at_.stage()]; }

  __device__ void ask_for_job() const {
    if (side_ == kKeys && lane_index() == 0) shared_.wants_job.arrive();
  }

  __device__ PageIds fetch(const Job& job, int step) const {
    PageIds ids{};
    if (step >= job.cached_steps || !lookup().page_ids) return ids;
    const int own_key = job.first_key_of<C>(step) + lane_index();
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      const int key = min(own_key + block * kWarpSize, job.keys[kCached].end - 1);
      ids.of_block[block] = core::fetch_page_id(lookup(), job.item.request.page_begin, key);
    }
    return ids;
  }

  __device__ void copy_boxes(Source source, int row, int rows, int slot, int head, int page) const {
#pragma unroll 1
    for (int panel = 0; panel < kPanels; ++panel) {
      ptx::copy_box(ptx::shared_address(tile()) + panel * C::kKeyPanelBytes + row * kPanelRowBytes,
                    &maps_.keys[source][side_], {panel * kPanelChannels, slot, head, page}, rows * kPanelRowBytes,
                    ring().full_barrier(at_), ptx::CachePolicy::of(false));
    }
  }

  // Lane i has the address of row first_row + i. An FP8 chunk lands in the first half of its place.
  template <int kChunkBytes>
  __device__ void copy_rows(const char* own_row, int first_row, int valid_rows) const {
    const int lane_row = lane_index() / 8;
    const int chunk = lane_index() % 8;
    const int dim = side_ == kKeys ? params_.problem.dims.head_dim : params_.problem.dims.v_dim;
    const uint32_t to = ptx::shared_address(tile()) + (first_row + lane_row) * kPanelRowBytes + 16 * (chunk ^ lane_row);
#pragma unroll 2
    for (int rows = 0; rows < min(kWarpSize, C::kStepKeys - first_row); rows += 4) {
      const auto address = __shfl_sync(kAllLanes, reinterpret_cast<uint64_t>(own_row), rows + lane_row);
      const char* from = reinterpret_cast<const char*>(address) + chunk * kChunkBytes;
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        ptx::copy<kChunkBytes>((to ^ (rows & 4) << 4) + rows * kPanelRowBytes + panel * C::kKeyPanelBytes,
                               from + panel * 8 * kChunkBytes,
                               rows + lane_row < valid_rows && panel * kPanelChannels + 8 * chunk < dim);
      }
    }
  }

  template <DType kCache>
  __device__ void widen_tile() const {
    auto* chunks = reinterpret_cast<uint4*>(tile()) + lane_index();
#pragma unroll 4
    for (int first = 0; first < C::kStepKeys * kChannels / 8; first += kWarpSize) {
      chunks[first] = ptx::widen_to<C::kType, kCache>(*reinterpret_cast<const uint2*>(chunks + first));
    }
  }

  __device__ bool is_fp8(Source source) const {
    return source == kCached && core::is_fp8(params_.problem.dims.kv_dtype);
  }

  __device__ void finish_thread_copies(Source source) const {
    ptx::wait_for_copies();
    if (is_fp8(source)) {
      __syncwarp();
      if (params_.problem.dims.kv_dtype == DType::kE4M3) {
        widen_tile<DType::kE4M3>();
      } else {
        widen_tile<DType::kE5M2>();
      }
    }
    ptx::fence_async_proxy();
  }

  // Returns whether threads copy any of the rows.
  __device__ bool start_copies(const Job& job, int step, PageIds ids) const {
    const core::Problem& problem = params_.problem;
    const core::Item& item = job.item;
    const core::Request& request = item.request;
    const Source source = job.source_of(step);
    const int begin = job.first_key_of<C>(step);
    const int end = job.keys[source].end;
    const bool is_paged = source == kCached && lookup().page_ids;
    const int64_t row_of_key_0 = source == kCached ? request.page_begin : request.fresh_begin - request.cached_count;

    // Scores of keys past the end are replaced, but their values must be finite.
    const int finite_end = min(request.end_key(), source == kCached ? request.cached_count : request.key_count);
    if (maps_.has_keys[source] && !is_paged && (side_ == kKeys || begin + C::kStepKeys <= finite_end)) {
      if (ptx::is_elected_lane()) {
        copy_boxes(source, 0, C::kStepKeys, static_cast<int>(row_of_key_0) + begin, item.kv_head, 0);
      }
      return false;
    }

    const core::SourceView& view = source == kCached ? problem.cached : problem.fresh;
    const core::RowsView& rows = side_ == kKeys ? view.k : view.v;
    bool threads_copy = false;
    const bool has_runs = is_paged && maps_.has_keys[kCached] && begin % kPageRun == 0;
#pragma unroll 1
    for (int row = 0; row < C::kStepKeys && (side_ == kValues || begin + row < end); row += kWarpSize) {
      const int key = min(begin + row + lane_index(), end - 1);
      const core::KeyPlace place =
          is_paged ? core::locate_key(lookup(), 0, key, ids.pop()) : core::KeyPlace{row_of_key_0 + key, 0};
      const bool is_bad = !core::is_in_pool(place.page, view.pages);
      const int block_rows = min(kWarpSize, C::kStepKeys - row);
      if (has_runs && begin + row + block_rows <= end && !__any_sync(kAllLanes, is_bad)) {
#pragma unroll
        for (int run = 0; run < kWarpSize; run += kPageRun) {
          const int slot = __shfl_sync(kAllLanes, place.slot, run);
          const int page = __shfl_sync(kAllLanes, static_cast<int>(place.page), run);
          if (run < block_rows && ptx::is_elected_lane())
            copy_boxes(kCached, row + run, kPageRun, slot, item.kv_head, page);
        }
        continue;
      }
      const char* own_row = rows.row(place, item.kv_head);
      if (is_bad) {
        report(params_.fault_word, core::page_fault(lookup(), item.request_index, place.page));
        own_row = params_.nan_row + side_ * kNanRowBytes;
      }
      threads_copy = true;
      if (is_fp8(source)) {
        copy_rows<8>(own_row, row, end - begin - row);
      } else {
        copy_rows<16>(own_row, row, end - begin - row);
      }
    }
    return threads_copy;
  }

  const AttentionParams& params_;
  const TensorMaps& maps_;
  Shared<C>& shared_;
  Side side_;
  RingCounter<C::kStages> at_;
};

}  // namespace rapt::gpu::prefill
