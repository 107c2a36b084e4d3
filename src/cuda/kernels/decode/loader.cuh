// The decode program's loader warps: from page ids to K and V rows in the ring.
#pragma once

#include "cuda/kernels/decode/shared.cuh"
#include "cuda/parts/faults.cuh"
#include "cuda/ptx/copy.cuh"

namespace rapt::gpu::decode {

// Lane i has the address of the step's row i. Each instruction copies whole 128-byte lines of several rows.
template <class C>
__device__ __forceinline__ void copy_rows(uint32_t stage, const char* k_row, const char* v_row, int valid_rows,
                                          ptx::CachePolicy policy) {
  constexpr Layout kLayout = C::layout();
  constexpr int kRowChunks = C::kRowBytes / 16;
  constexpr int kLanesPerRow = core::lesser(kRowChunks, 8);
  const int lane = lane_index();
  const int own_row = lane / kLanesPerRow;
  const int own_chunk = lane % kLanesPerRow;
  const uint32_t to = ptx::hide_uniform_terms(stage + kLayout.chunk_offset(own_row, own_chunk), lane);
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    const auto source = reinterpret_cast<uint64_t>(side == 0 ? k_row : v_row);
#pragma unroll
    for (int rows = 0; rows < C::kStepKeys; rows += kWarpSize / kLanesPerRow) {
      const char* from = reinterpret_cast<const char*>(__shfl_sync(kAllLanes, source, rows + own_row)) + 16 * own_chunk;
#pragma unroll
      for (int chunks = 0; chunks < kRowChunks; chunks += kLanesPerRow) {
        // Rows past the end become zeros: a stale V row times a zero probability may be NaN.
        ptx::copy_16(kLayout.moved(to, rows, chunks) + side * kLayout.values_offset(), from + 16 * chunks,
                     rows + own_row < valid_rows, policy);
      }
    }
  }
}

template <class C>
__device__ __forceinline__ void run_loader(const AttentionParams& params, Shared<C> shared, int loader) {
  const DecodeGeometry& geometry = params.decode;
  const core::SourceView& cache = params.problem.cached;
  Control& control = shared.control();
  const uint32_t ring = ptx::shared_address(shared.ring());
  const int stride_keys = geometry.loader_warps * C::kStepKeys;
  const int own_row = lane_index() % C::kStepKeys;
  // This warp's stages are every loader_warps-th of the ring, whichever jobs they fall in.
  RingPosition at{loader, 0};
  int step = loader;

  control.jobs.for_each([&](const Job& job) {
    const core::Item& item = job.item;
    const core::Lookup lookup = control.lookup;
    const int64_t page_begin = item.request.page_begin;
    const int end = item.keys.end;
    const int steps = job.steps;
    const int trigger_step = item.is_final ? steps - geometry.trigger_lead_steps : steps;
    const char* k_head = cache.k.row(0, item.kv_head);
    const char* v_head = cache.v.row(0, item.kv_head);
    // Keys that another tile of rows will read should stay in L2.
    const auto policy = ptx::CachePolicy::of(geometry.evict_first && item.tokens == item.request.q_count &&
                                             params.tiling.slices_per_kv_head == 1);
    const auto fetch = [&](int key) {
      return key < end ? core::fetch_page_id(lookup, page_begin, key) : core::IndexArray::Fetched{};
    };

    int key = item.keys.begin + step * C::kStepKeys + own_row;
    ptx::wait_for_previous_kernel();
    auto page_id = fetch(key);
#pragma unroll 1
    for (; step < steps; step += geometry.loader_warps, key += stride_keys) {
      if (step >= trigger_step) ptx::let_next_kernel_start();
      const auto next_page_id = fetch(key + stride_keys);
      const core::KeyPlace place = core::locate_key(lookup, page_begin, key, page_id);
      const char* k_row = params.nan_row;
      const char* v_row = params.nan_row;
      if (core::is_in_pool(place.page, cache.pages)) {
        k_row = k_head + place.page * cache.k.page_stride + place.slot * cache.k.slot_stride;
        v_row = v_head + place.page * cache.v.page_stride + place.slot * cache.v.slot_stride;
      } else if (key < end) {
        report(params.fault_word, core::page_fault(lookup, item.request_index, place.page));
      }
      control.stages.wait_until_empty(at);
      copy_rows<C>(ring + at.stage * C::layout().stage_bytes(), k_row, v_row, end - (key - own_row), policy);
      control.stages.publish_after_copies(at);
      at.advance(geometry.loader_warps, geometry.stages);
      page_id = next_page_id;
    }
    step -= steps;
  });
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  ptx::wait_for_copies();
}

// Runs while the previous kernel may still be writing page ids. A stale id costs a useless prefetch, no more.
template <class C>
__device__ __forceinline__ void prefetch_first_keys(const AttentionParams& params, const core::Lookup& lookup,
                                                    const core::Item& item, int thread, int threads) {
  const core::SourceView& cache = params.problem.cached;
  const int end = min(item.keys.end, item.keys.begin + params.decode.prefetch_keys);
#pragma unroll 1
  for (int key = item.keys.begin + thread; key < end; key += threads) {
    const core::KeyPlace place = core::locate_key(lookup, item.request.page_begin, key);
    if (!core::is_in_pool(place.page, cache.pages)) continue;
    const char* k_row = cache.k.row(place, item.kv_head);
    const char* v_row = cache.v.row(place, item.kv_head);
    if (params.decode.prefetch_mode == 0) {
      ptx::prefetch_bytes(k_row, C::kRowBytes);
      ptx::prefetch_bytes(v_row, C::kRowBytes);
    } else {
#pragma unroll 1
      for (int byte = 0; byte < C::kRowBytes; byte += params.decode.prefetch_mode) {
        ptx::prefetch_line(k_row + byte);
        ptx::prefetch_line(v_row + byte);
      }
    }
  }
}

}  // namespace rapt::gpu::decode
