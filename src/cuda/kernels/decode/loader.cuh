// How a math warp of the decode program brings its KV blocks. Lane n finds key n, and each instruction copies 128-byte
// lines of some rows.
#pragma once

#include "cuda/common/key_lists.cuh"
#include "cuda/common/threads.cuh"
#include "cuda/kernels/decode/config.h"
#include "cuda/ptx/copy.cuh"

namespace rapt::gpu::decode {

template <class C>
__device__ __forceinline__ int key_of_lane(int first_key) {
  return first_key + lane_index() % C::kKvBlockKeys;
}

// What takes the place of a key outside the pool, over the zeros that the usual copies have left.
template <class C>
__device__ __forceinline__ void copy_nan_key(const AttentionParams& params, uint32_t stage) {
  ptx::cp_async_16(stage + C::layout().keys().chunk_offset(lane_index(), 0), params.nan_row, true);
}

// The keys of an item's range.
template <class C>
class RangeOfKeys {
 public:
  __device__ RangeOfKeys(const AttentionParams& params, const core::Lookup& lookup)
      : params_(params), lookup_(lookup) {}

  __device__ __forceinline__ void turn_to(const core::WorkItem& item, int /*first_key*/) {
    keys_ = PagedKv(lookup_, item);
  }

  // Prepares the next copy. The page id takes a trip to memory.
  __device__ __forceinline__ void look_up(const core::WorkItem& /*item*/, int first_key, int /*round_keys*/) {
    page_id_ = keys_.fetch(params_, key_of_lane<C>(first_key));
  }

  __device__ __forceinline__ PagedKv::Rows locate(const core::WorkItem& item, int key) const {
    PagedKv::Rows own = keys_.locate(params_, key, page_id_);
    if (!C::kIsPlain && own.k != PagedKv::kNoRow && !item.sees(lookup_, key)) own.k = PagedKv::kNoRow;
    return own;
  }

  static __device__ bool has_key(const core::WorkItem& item, int key) { return key < item.keys.end; }
  static __device__ ptx::CachePolicy policy(const core::WorkItem& /*item*/) { return ptx::CachePolicy::evict_first(); }

  // A fresh key, a hidden one or one outside the pool, over the zeros that the usual copies have left.
  __device__ __forceinline__ void copy_unusual_key(const core::WorkItem& item, int key, uint32_t stage) const {
    constexpr Layout kLayout = C::layout();
    if constexpr (C::kIsPlain) {
      report(params_.fault_slot, core::page_fault(lookup_, item.request.index, lookup_.page_ids.value_of(page_id_)));
      return copy_nan_key<C>(params_, stage);
    }
    const auto rows = KeyRows::find(params_, lookup_, item, key, fetch_page_id(lookup_, item, key));
    const auto copy = [&](uint32_t to, Rows form, const char* from, int dim) {
#pragma unroll 1
      for (int chunk = 0; chunk < dim * C::kChannelBytes / 16; ++chunk)
        ptx::cp_async_16(to + form.chunk_offset(lane_index(), chunk), from + 16 * chunk, true);
    };
    copy(stage, kLayout.keys(), rows.k(), params_.problem.dims.head_dim);
    copy(stage + kLayout.values_offset(), kLayout.values(), rows.v(), params_.problem.dims.v_dim);
  }

 private:
  const AttentionParams& params_;
  const core::Lookup& lookup_;
  PagedKv keys_;
  PagedKv::PageId page_id_;
};

// The same for the places of its list, whose entries come a round before their page ids.
template <class C>
class ListOfKeys {
 public:
  __device__ ListOfKeys(const AttentionParams& params, const core::Lookup& lookup) : params_(params), lookup_(lookup) {}

  __device__ __forceinline__ void turn_to(const core::WorkItem& item, int first_key) {
    entry_ = lists(item).fetch(key_of_lane<C>(first_key));
    lengths_ = lists(item).lengths();
  }

  __device__ __forceinline__ void look_up(const core::WorkItem& item, int first_key, int round_keys) {
    pick_ = lists(item).pick(key_of_lane<C>(first_key), entry_, lengths_);
    entry_ = lists(item).fetch(key_of_lane<C>(first_key) + round_keys);
  }

  __device__ __forceinline__ PagedKv::Rows locate(const core::WorkItem& /*item*/, int /*key*/) const {
    if (!pick_.is_in(params_.problem.cached)) return {PagedKv::kNoRow, PagedKv::kNoRow};
    const auto& [k, v] = params_.cached_rows;
    return {k.number(pick_.page.low, pick_.slot), v.number(pick_.page.low, pick_.slot)};
  }

  __device__ bool has_key(const core::WorkItem& /*item*/, int /*key*/) const { return pick_.is_seen(); }

  // A prompt's tokens pick many of the same keys.
  static __device__ ptx::CachePolicy policy(const core::WorkItem& item) {
    return ptx::CachePolicy::of(uniform(item.request.q_count) == 1);
  }

  __device__ __forceinline__ void copy_unusual_key(const core::WorkItem& item, int key, uint32_t stage) const {
    report(params_.fault_slot, lists(item).fault_of(key, pick_));
    copy_nan_key<C>(params_, stage);
  }

 private:
  __device__ Lists<false> lists(const core::WorkItem& item) const { return {params_, lookup_, item}; }

  const AttentionParams& params_;
  const core::Lookup& lookup_;
  core::ListLengths lengths_;
  core::ListEntry entry_;
  core::Pick pick_;
};

template <class C>
using WarpKeys = std::conditional_t<C::kHasLists, ListOfKeys<C>, RangeOfKeys<C>>;

// Those that were last looked up.
template <class C>
__device__ __forceinline__ void copy_keys(const AttentionParams& params, const WarpKeys<C>& keys,
                                          const core::WorkItem& item, int first_key, uint32_t stage) {
  constexpr Layout kLayout = C::layout();
  constexpr Rows kKeys = kLayout.keys(), kValues = kLayout.values();
  constexpr int kLanesPerRow = kKeys.fill_lines() ? 8 : 4;
  const core::Dims& dims = params.problem.dims;
  const core::SourceView& cache = params.problem.cached;
  const int key = key_of_lane<C>(first_key), own_row = lane_index() / kLanesPerRow,
            own_chunk = lane_index() % kLanesPerRow;
  const auto own_place = [&](Rows form) {
    return ptx::hide_uniform_terms(stage + form.chunk_offset(own_row, own_chunk), lane_index());
  };
  const uint32_t k_to = own_place(kKeys), v_to = C::kDim == C::kVDim ? k_to : own_place(kValues);
  // Or the compiler would add the terms again for each row.
  const char* k_head = ptx::unhoisted_value(cache.k.row(0, item.kv_head) + 16 * own_chunk);
  const char* v_head = ptx::unhoisted_value(cache.v.row(0, item.kv_head) + 16 * own_chunk);
  const PagedKv::Rows own = keys.locate(item, key);
  const bool is_unusual = (own.k == PagedKv::kNoRow) & keys.has_key(item, key);
  const auto policy = keys.policy(item);
#pragma unroll
  for (int rows = 0; rows < C::kKvBlockKeys; rows += kWarpSize / kLanesPerRow) {
    const uint32_t k_row = __shfl_sync(kAllLanes, own.k, rows + own_row);
    const char* k = k_head + params.cached_rows.k.offset(k_row);
    const char* v = v_head + params.cached_rows.v.offset(__shfl_sync(kAllLanes, own.v, rows + own_row));
#pragma unroll
    for (int chunks = 0; chunks < kKeys.bytes / 16; chunks += kLanesPerRow) {
      // Other rows become zeros: a stale V row times a zero probability may be NaN.
      const auto has = [&](int dim) {
        return (k_row != PagedKv::kNoRow) & C::has_channel((chunks + own_chunk) * (16 / C::kChannelBytes), dim);
      };
      ptx::cp_async_16(kKeys.moved(k_to, rows, chunks), k + 16 * chunks, has(dims.head_dim), policy);
      if (chunks >= kValues.bytes / 16) continue;
      ptx::cp_async_16(kValues.moved(v_to, rows, chunks) + kLayout.values_offset(), v + 16 * chunks, has(dims.v_dim),
                       policy);
    }
  }
  if (!__any_sync(kAllLanes, is_unusual)) return;
  ptx::cp_async_wait_all();
  __syncwarp();
  if (is_unusual && lane_index() < C::kKvBlockKeys) keys.copy_unusual_key(item, key, stage);
}

}  // namespace rapt::gpu::decode
