// An item as the warps of a wgmma kernel get it from their scheduler.
#pragma once

#include "cuda/common/mask.cuh"
#include "cuda/common/tile.h"
#include "cuda/ptx/hopper.cuh"

namespace rapt::gpu::tile {

// What a job has of one source of keys. It is worked out once, so that the consumers' rare paths stay short.
struct alignas(16) Segment {
  int key_of_step_0;  // as if the source's steps reached back to the job's first
  int end;
  core::KeyRange unmasked_steps;  // in which every row sees every key
};

// What a warp needs first of a job, in one load.
struct alignas(16) Outline {
  int steps;  // -1 after the last job
  int rows;
  uint32_t q_count;  // how many jobs before it had steps: its place in the pipeline of Q
  int is_whole;      // and not one split of a unit
};

// An item's keys in steps, none of which has keys of both sources. Nothing here follows from the score options, so a
// plan cache may hold it.
struct Job {
  Outline outline;
  Segment segments[2];  // by source
  int cached_steps;
  int first_masked_step;  // under a custom mask
  core::WorkItem item;

  // Once it has its item.
  template <int kKvBlockKeys>
  __device__ __forceinline__ void lay_out(const core::Lookup& lookup) {
    const core::KeyRange keys = item.keys;
    core::KeyRange unmasked = unmasked_keys<false>(lookup, item);
    int first_seen = core::keys_in_window<false>(item.request, 0).begin;
    if (item.request.has_blocks()) {  // all in one place, since each jump over code costs a short call its fetch
      first_seen = core::keys_in_window(item.request, 0).begin;
      item.request.keep_spans_of(item.first_token, item.tokens);
      unmasked = unmasked_keys(lookup, item);
    }
    item.has_unseen_keys = keys.begin < first_seen;
    const auto segment = [&](int first, int end) {
      const auto whole_steps_before = [&](int key) {
        return static_cast<int>(static_cast<uint32_t>(max(key - first, 0)) / kKvBlockKeys);
      };
      return Segment{
          first,
          end,
          {whole_steps_before(unmasked.begin + kKvBlockKeys - 1), whole_steps_before(min(unmasked.end, end))}};
    };
    const int border = core::clamped(item.request.cached_count, keys.begin, keys.end);
    const int before_border = core::ceil_div<uint32_t>(border - keys.begin, kKvBlockKeys);
    segments[kCached] = segment(keys.begin, border);
    segments[kFresh] = segment(border - before_border * kKvBlockKeys, keys.end);
    cached_steps = before_border;
    first_masked_step = lookup.mask == nullptr ? INT32_MAX : (lookup.mask_is_fresh_only ? before_border : 0);
    outline.steps = before_border + core::ceil_div<uint32_t>(keys.end - border, kKvBlockKeys);
    outline.rows = item.rows();
    outline.is_whole = item.is_whole();
  }

  // The same for the places of a list. The loader finds which of those are hidden.
  template <int kKvBlockKeys>
  __device__ __forceinline__ void lay_out_places() {
    outline.steps = cached_steps = core::ceil_div<uint32_t>(item.keys.size(), kKvBlockKeys);
    segments[kCached] = segments[kFresh] = {item.keys.begin, item.keys.end, {0, cached_steps}};
    first_masked_step = INT32_MAX;
    outline.rows = item.rows();
    outline.is_whole = item.is_whole();
  }

  __device__ int steps() const { return outline.steps; }
  // If so, all its splits count in one unit, and their partial results can leave that to the end.
  __device__ bool has_one_source() const { return item.request.cached_count == item.request.key_count; }
  __device__ void mark_as_end() { outline.steps = -1; }
  __device__ Source source_of(int step) const { return step < cached_steps ? kCached : kFresh; }
  __device__ const Segment& segment_of(int step) const { return segments[source_of(step)]; }

  __device__ RowIndex row(const core::Tiling& tiling, int index) const { return RowIndex::of(tiling, item, index); }
};

// Of Q or the output.
__device__ __forceinline__ int4 box_of(const core::WorkItem& item) {
  return {0, item.first_head, kClippingRows - item.tokens, item.request.q_begin + item.first_token + item.tokens};
}

__device__ __forceinline__ ptx::Corner ragged_corner(int panel, int4 box) {
  return {{panel * kPanelChannels, box.y, box.z, box.w}, kClippingRows};
}

// A thread after the producer warpgroup, and the first of its two rows of the tile. Read anew each time: the registers
// are needed elsewhere.
struct Place {
  int thread;
  int first_row;

  static __device__ Place own() {
    const uint32_t thread = ptx::thread_index() - kGroupThreads;
    __builtin_assume(thread < 1024);
    return {static_cast<int>(thread), static_cast<int>(thread / kWarpSize * 16 + thread % kWarpSize / 4)};
  }
};

}  // namespace rapt::gpu::tile
