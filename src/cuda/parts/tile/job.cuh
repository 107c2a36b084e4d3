// An item as the warps of a wgmma kernel get it from their scheduler.
#pragma once

#include "cuda/parts/row_rule.cuh"
#include "cuda/parts/tile/geometry.h"
#include "cuda/ptx/hopper.cuh"

namespace rapt::gpu::tile {

// What a job has of one source of keys. It is worked out once, so that the consumers' rare paths stay short.
struct Segment {
  int key_of_step_0;  // as if the source's steps reached back to the job's first
  int end;
  core::KeyRange plain_steps;  // in which every row sees every key, with a linear score
  float k_scale;
  float v_unit;
  float linear_scale;  // to base 2, before the temperature; 0 if the score is not linear, or its scale not positive
};

// An item's keys in steps, none of which has keys of both sources.
struct Job {
  core::Item item;
  Segment segments[2];  // by source
  int cached_steps;
  int steps;

  // All that loading needs.
  template <int kStepKeys>
  __device__ __forceinline__ void lay_out(const core::Item& next) {
    const core::KeyRange keys = next.keys;
    const int border = core::clamped(next.request.cached_count, keys.begin, keys.end);
    const int before_border = core::ceil_div<uint32_t>(border - keys.begin, kStepKeys);
    segments[kCached].key_of_step_0 = keys.begin, segments[kCached].end = border;
    segments[kFresh].key_of_step_0 = border - before_border * kStepKeys, segments[kFresh].end = keys.end;
    cached_steps = before_border;
    steps = before_border + core::ceil_div<uint32_t>(keys.end - border, kStepKeys);
    item = next;
  }

  template <int kStepKeys>
  __device__ __forceinline__ void add_rules(const core::Problem& problem, const core::Lookup& lookup, int source) {
    const core::SourceView& view = source == kCached ? problem.cached : problem.fresh;
    Segment& segment = segments[source];
    if (view.k_scale.per_head != nullptr || view.v_scale.per_head != nullptr) ptx::wait_for_previous_kernel();
    const float k_scale = view.k_scale.at(item.request.index, item.kv_head);
    const float scale = problem.score.scale * k_scale * core::kLog2E;
    const bool is_linear = core::RowScore::is_linear(problem.score) && scale > 0;
    const core::KeyRange plain = unmasked_keys(lookup, item);
    const auto whole_steps_before = [&, first = segment.key_of_step_0](int key) {
      return static_cast<int>(static_cast<uint32_t>(max(key - first, 0)) / kStepKeys);
    };
    segment.plain_steps = {whole_steps_before(plain.begin + kStepKeys - 1),
                           is_linear ? whole_steps_before(min(plain.end, segment.end)) : 0};
    segment.k_scale = k_scale;
    segment.v_unit = accumulator_unit(view, item);
    segment.linear_scale = is_linear ? scale : 0;
  }

  __device__ const Segment& segment_of(int step) const { return segments[step < cached_steps ? kCached : kFresh]; }

  __device__ RowIndex row(const core::Tiling& tiling, int index) const { return RowIndex::of(tiling, item, index); }
};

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
