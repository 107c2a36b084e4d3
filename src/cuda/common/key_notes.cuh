// Memory idles while a block fetches its plan and its page ids, one after the other. But a step's calls, one for each
// layer, read the same places of different caches. So a block notes where its first keys were, and in the next call
// prefetches from there at once. A stale note costs only time.
#pragma once

#include "cuda/common/paged_kv.cuh"
#include "cuda/common/threads.cuh"

namespace rapt::gpu {

inline constexpr int kNoNote = -1;

__device__ __forceinline__ int* own_notes(const KeyNotes& notes) {
  return notes.rows + ptx::block_index() * KeyNotes::kPerBlock;
}

__device__ __forceinline__ uint32_t fetch_key_note(const KeyNotes& notes, uint32_t key) {
  return ptx::ld_if(key < notes.keys, own_notes(notes) + key, kNoNote);
}

// Whatever is asked of memory next waits behind all blocks' prefetches.
__device__ __forceinline__ void prefetch_noted_key(const AttentionParams& params, uint32_t note) {
  const KeyNotes& notes = params.key_notes;
  if (note >= notes.end) return;
  const core::SourceView& cache = params.problem.cached;
  int byte = 0;
#pragma unroll 1
  do {
    const uint64_t offset = uint64_t{note} * KeyNotes::kUnitBytes + byte;
    ptx::prefetch_l2(cache.k.data + offset);
    if (notes.covers_values) ptx::prefetch_l2(cache.v.data + offset);
  } while ((byte += ptx::kLineBytes) < notes.row_bytes);
}

// By one warp. `item` is the block's first. A block without one must drop its old notes, or it would prefetch for ever.
__device__ __forceinline__ void note_first_keys(const AttentionParams& params, const core::Lookup& lookup,
                                                const core::WorkItem& item, bool has_item) {
  constexpr int kAtOnce = 2;
  const KeyNotes& notes = params.key_notes;
  const int64_t head_offset = has_item ? item.kv_head * params.problem.cached.k.head_stride : 0;
  const int begin = has_item ? item.keys.begin : 0;
  const PagedKv keys = has_item ? PagedKv(lookup, item) : PagedKv{};
#pragma unroll 1
  for (int first = lane_index(); first < notes.keys; first += kAtOnce * kWarpSize) {
    PagedKv::PageId ids[kAtOnce];
#pragma unroll
    for (int nth = 0; nth < kAtOnce; ++nth) ids[nth] = keys.fetch(params, begin + first + nth * kWarpSize);
#pragma unroll
    for (int nth = 0; nth < kAtOnce; ++nth) {
      const int index = first + nth * kWarpSize;
      const uint32_t row = keys.locate(params, begin + index, ids[nth]).k;
      const auto note = static_cast<int>((head_offset + params.cached_rows.k.offset(row)) / KeyNotes::kUnitBytes);
      if (index < notes.keys) own_notes(notes)[index] = row == PagedKv::kNoRow ? kNoNote : note;
    }
  }
}

}  // namespace rapt::gpu
