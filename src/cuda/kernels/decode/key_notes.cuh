// Memory idles while a block fetches its plan, its code and its page ids, one after the other. But the runs of a plan,
// one for each layer, read the same places of different caches. So a block notes where its first keys were, and in the
// next run prefetches from there at once. A stale note costs only time.
#pragma once

#include "cuda/common/paged_kv.cuh"
#include "cuda/common/threads.cuh"

namespace rapt::gpu::decode {

inline constexpr int kNoNote = -1;

__device__ __forceinline__ int* own_notes(const KeyNotes& notes) {
  return notes.rows + ptx::block_index() * KeyNotes::kPerBlock;
}

__device__ __forceinline__ uint32_t fetch_key_note(const KeyNotes& notes, uint32_t key) {
  return ptx::ld_if(key < notes.keys, own_notes(notes) + key, kNoNote);
}

// Safe before griddepcontrol_wait, while an append leaves memory idle.
__device__ __forceinline__ void prefetch_noted_key(const AttentionParams& params, uint32_t note) {
  const KeyNotes& notes = params.key_notes;
  if (note >= notes.end) return;
  const core::SourceView& cache = params.problem.cached;
  int byte = 0;
#pragma unroll 1
  do {
    const uint64_t offset = uint64_t{note} * KeyNotes::kUnitBytes + byte;
    ptx::prefetch_l2(cache.k.data + offset), ptx::prefetch_l2(cache.v.data + offset);
  } while ((byte += ptx::kLineBytes) < notes.row_bytes);
}

// By one warp of a block without work, which would otherwise go on prefetching what an earlier batch read.
__device__ __forceinline__ void drop_key_notes(const KeyNotes& notes) {
#pragma unroll 1
  for (int key = lane_index(); key < notes.keys; key += kWarpSize) own_notes(notes)[key] = kNoNote;
}

// By one warp, after griddepcontrol_wait. `item` is the block's first.
__device__ __forceinline__ void note_first_keys(const AttentionParams& params, const core::Lookup& lookup,
                                                const core::WorkItem& item) {
  constexpr int kAtOnce = 2;
  const KeyNotes& notes = params.key_notes;
  const int64_t head_offset = item.kv_head * params.problem.cached.k.head_stride;
  const PagedKv keys(lookup, item);
#pragma unroll 1
  for (int first = lane_index(); first < notes.keys; first += kAtOnce * kWarpSize) {
    const auto key = [&](int nth) { return item.keys.begin + first + nth * kWarpSize; };
    PagedKv::PageId ids[kAtOnce];
#pragma unroll
    for (int nth = 0; nth < kAtOnce; ++nth) ids[nth] = keys.fetch(params, key(nth));
#pragma unroll
    for (int nth = 0; nth < kAtOnce; ++nth) {
      const uint32_t row = keys.locate(params, key(nth), ids[nth]).k;
      const auto note = static_cast<int>((head_offset + params.cached_rows.k.offset(row)) / KeyNotes::kUnitBytes);
      own_notes(notes)[first + nth * kWarpSize] = row == PagedKv::kNoRow ? kNoNote : note;
    }
  }
}

}  // namespace rapt::gpu::decode
