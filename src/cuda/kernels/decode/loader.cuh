// How a math warp of the decode program brings its KV blocks. Lane n finds key n, and each instruction copies 128-byte
// lines of some rows.
#pragma once

#include "cuda/common/paged_kv.cuh"
#include "cuda/common/threads.cuh"
#include "cuda/kernels/decode/config.h"
#include "cuda/ptx/copy.cuh"

namespace rapt::gpu::decode {

template <class C>
class WarpLoader {
 public:
  __device__ WarpLoader(const AttentionParams& params, const core::Lookup& lookup) : params_(params), lookup_(lookup) {}

  __device__ __forceinline__ void turn_to(const core::WorkItem& item) { keys_ = PagedKv(lookup_, item); }

  // Prepares the next copy. The page id takes a trip to memory.
  __device__ __forceinline__ void look_up(int first_key) { page_id_ = keys_.fetch(params_, own_key(first_key)); }

  __device__ __forceinline__ void copy(const core::WorkItem& item, int first_key, uint32_t stage) const {
    constexpr Layout kLayout = C::layout();
    const core::SourceView& cache = params_.problem.cached;
    const int key = own_key(first_key), own_row = lane_index() / kLanesPerRow, own_chunk = lane_index() % kLanesPerRow;
    const uint32_t to = ptx::hide_uniform_terms(stage + kLayout.chunk_offset(own_row, own_chunk), lane_index());
    // Or the compiler would add the terms again for each row.
    const char* k_head = ptx::unhoisted_value(cache.k.row(0, item.kv_head) + 16 * own_chunk);
    const char* v_head = ptx::unhoisted_value(cache.v.row(0, item.kv_head) + 16 * own_chunk);
    PagedKv::Rows own = keys_.locate(params_, key, page_id_);
    if (!C::kIsPlain && own.k != PagedKv::kNoRow && !item.sees(lookup_, key)) own.k = PagedKv::kNoRow;
    const bool is_unusual = (own.k == PagedKv::kNoRow) & (key < item.keys.end);
    const auto policy = ptx::CachePolicy::evict_first();
#pragma unroll
    for (int rows = 0; rows < C::kKvBlockKeys; rows += kWarpSize / kLanesPerRow) {
      const uint32_t k_row = __shfl_sync(kAllLanes, own.k, rows + own_row);
      const char* k = k_head + params_.cached_rows.k.offset(k_row);
      const char* v = v_head + params_.cached_rows.v.offset(__shfl_sync(kAllLanes, own.v, rows + own_row));
#pragma unroll
      for (int chunks = 0; chunks < C::kRowBytes / 16; chunks += kLanesPerRow) {
        // Other rows become zeros: a stale V row times a zero probability may be NaN.
        const uint32_t own_to = kLayout.moved(to, rows, chunks);
        ptx::cp_async_16(own_to, k + 16 * chunks, k_row != PagedKv::kNoRow, policy);
        ptx::cp_async_16(own_to + kLayout.values_offset(), v + 16 * chunks, k_row != PagedKv::kNoRow, policy);
      }
    }
    if (!__any_sync(kAllLanes, is_unusual)) return;
    ptx::cp_async_wait_all();
    __syncwarp();
    if (is_unusual && lane_index() < C::kKvBlockKeys) copy_unusual_key(item, key, stage);
  }

 private:
  static constexpr int kLanesPerRow = core::lesser(C::kRowBytes / 16, 8);

  static __device__ int own_key(int first_key) { return first_key + lane_index() % C::kKvBlockKeys; }

  // A fresh key, a hidden one or one outside the pool, over the zeros that the usual copies have left.
  __device__ __forceinline__ void copy_unusual_key(const core::WorkItem& item, int key, uint32_t stage) const {
    constexpr Layout kLayout = C::layout();
    if constexpr (C::kIsPlain) {
      report(params_.fault_slot, core::page_fault(lookup_, item.request.index, lookup_.page_ids.value_of(page_id_)));
      return ptx::cp_async_16(stage + kLayout.chunk_offset(lane_index(), 0), params_.nan_row, true);
    }
    const auto rows = KeyRows::find(params_, lookup_, item, key, fetch_page_id(lookup_, item, key));
    const char *k = rows.k(), *v = rows.v();
#pragma unroll 1
    for (int chunk = 0; chunk < C::kRowBytes / 16; ++chunk) {
      const uint32_t to = stage + kLayout.chunk_offset(lane_index(), chunk);
      ptx::cp_async_16(to, k + 16 * chunk, true);
      ptx::cp_async_16(to + kLayout.values_offset(), v + 16 * chunk, true);
    }
  }

  const AttentionParams& params_;
  const core::Lookup& lookup_;
  PagedKv keys_;
  PagedKv::PageId page_id_;
};

}  // namespace rapt::gpu::decode
