// The decode program's loader warps: from page ids to K and V rows in the ring.
#pragma once

#include "cuda/kernels/decode/shared.cuh"
#include "cuda/parts/faults.cuh"
#include "cuda/parts/row_rule.cuh"
#include "cuda/ptx/copy.cuh"

namespace rapt::gpu::decode {

// The addresses of 32 runs of kRun keys, a run in each lane. The keys of a run lie in one page.
template <class C, int kRun>
struct Runs {
  static constexpr int kPerStep = C::kStepKeys / kRun;
  static constexpr int kSteps = kWarpSize / kPerStep;

  const core::SourceView& cache;
  const char* k;
  const char* v;

  __device__ const char* first_row(int side, int step, int row) const {
    const auto own = reinterpret_cast<uint64_t>(side == 0 ? k : v);
    return reinterpret_cast<const char*>(__shfl_sync(kAllLanes, own, step * kPerStep + row / kRun));
  }

  __device__ int64_t row_stride(int side) const { return side == 0 ? cache.k.slot_stride : cache.v.slot_stride; }

  // Each instruction copies whole 128-byte lines of several rows.
  __device__ void copy(int step, uint32_t stage, int valid_rows, ptx::CachePolicy policy) const {
    constexpr Layout kLayout = C::layout();
    constexpr int kRowChunks = C::kRowBytes / 16;
    constexpr int kLanesPerRow = core::lesser(kRowChunks, 8);
    constexpr int kRowsAtOnce = kWarpSize / kLanesPerRow;
    const int own_row = lane_index() / kLanesPerRow;
    const int own_chunk = lane_index() % kLanesPerRow;
    const uint32_t to = ptx::hide_uniform_terms(stage + kLayout.chunk_offset(own_row, own_chunk), lane_index());
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const char* from = nullptr;
#pragma unroll
      for (int rows = 0; rows < C::kStepKeys; rows += kRowsAtOnce) {
        from = rows % kRun == 0
                   ? first_row(side, step, rows + own_row) + (own_row % kRun * row_stride(side) + 16 * own_chunk)
                   : from + kRowsAtOnce * row_stride(side);
#pragma unroll
        for (int chunks = 0; chunks < kRowChunks; chunks += kLanesPerRow) {
          // Rows past the end become zeros: a stale V row times a zero probability may be NaN.
          ptx::copy_16(kLayout.moved(to, rows, chunks) + side * kLayout.values_offset(), from + 16 * chunks,
                       rows + own_row < valid_rows, policy);
        }
      }
    }
  }

  __device__ void prefetch(int step) const {
    const int row = lane_index() % C::kStepKeys;
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const char* from = first_row(side, step, row) + row % kRun * row_stride(side) + lane_index() / C::kStepKeys * 128;
#pragma unroll
      for (int byte = 0; byte < C::kRowBytes; byte += kWarpSize / C::kStepKeys * 128) ptx::prefetch_line(from + byte);
    }
  }
};

// A loader's stages are every loader_warps-th of the ring, whichever jobs they fall in.
template <class C>
class Loader {
 public:
  __device__ Loader(const AttentionParams& params, Shared<C> shared, int index)
      : params_(params),
        control_(shared.control()),
        ring_(ptx::shared_address(shared.ring())),
        at_{index, 0},
        step_(index),
        is_early_(params.assignments != nullptr) {}

  __device__ void run() {
    control_.jobs.for_each([&](const Job& job) {
      // One warp runs some 4 clocks per instruction, so addressing by the page is what lets two keep up with L2.
      constexpr int kPageRun = 16;
      if ((control_.lookup.page_size.value | job.item.keys.begin) % kPageRun == 0) load<kPageRun>(job);
      load<1>(job);
      step_ -= job.steps();
    });
    ptx::wait_for_previous_kernel();
    ptx::let_next_kernel_start();
    ptx::wait_for_copies();
  }

 private:
  // Memory serves SMs unevenly once its queues are long: with 64 KB in flight each, some ended 30% before others.
  static constexpr int kStagesInFlight = core::clamped(24 * 1024 / C::layout().stage_bytes(), 2, 4);
  static constexpr int kShortJobSteps = 320 * 1024 / C::layout().stage_bytes();  // too few to drift apart
  static constexpr int kPrefetchedSteps = 6;
  static constexpr int kGuessedSteps = 2;  // as long as reading the ids again takes

  // Loads this warp's remaining steps of a job. With runs of several keys it stops short of fresh keys, and of a
  // page outside the pool.
  //
  // While the previous kernel runs, the page ids that it may yet write are a guess. The guess starts prefetches, and
  // after the wait the first copies, which stay unpublished until the ids have been read again and found the same.
  template <int kRun>
  __device__ void load(const Job& job) {
    using Batch = Runs<C, kRun>;
    const int steps = job.steps();
    if (step_ >= steps) return;
    const DecodeGeometry& geometry = params_.decode;
    const core::SourceView& cache = params_.problem.cached;
    const core::Item& item = job.item;
    const core::Lookup lookup = control_.lookup;
    const int64_t page_begin = item.request.page_begin;
    const core::KeyRange keys = item.keys;
    const int stride = geometry.loader_warps;
    const bool doubles_in_flight = control_.has_few_workers || steps <= kShortJobSteps;
    // Fresh keys are of the cache's type and scale here, so they differ only in where they are.
    const int first_fresh = item.request.cached_count < keys.end ? item.request.cached_count : INT32_MAX;
    const int trigger_step = item.is_final ? steps - geometry.trigger_lead_steps : steps;
    const auto policy = ptx::CachePolicy::of(is_only_reader(params_.tiling, item));

    // Lanes past the end repeat the last run.
    const int own_key =
        keys.begin + lane_index() / Batch::kPerStep * stride * C::kStepKeys + lane_index() % Batch::kPerStep * kRun;
    const auto key_at = [&](int step) { return min(own_key + step * C::kStepKeys, (keys.end - 1) & -kRun); };
    const auto fetch = [&](int step) {
      return key_at(step) < first_fresh ? core::fetch_page_id(lookup, page_begin, key_at(step))
                                        : core::IndexArray::Fetched{};
    };

    auto ids = fetch(step_);
#pragma unroll 1
    while (step_ < steps) {
      const core::KeyPlace place = core::locate_key(lookup, page_begin, key_at(step_), ids);
      const bool is_fresh = key_at(step_) + kRun > first_fresh;
      const bool is_bad = is_fresh ? kRun > 1 : !core::is_in_pool(place.page, cache.pages);
      const bool any_is_bad = __any_sync(kAllLanes, is_bad);
      Batch batch{cache, cache.k.row(place, item.kv_head), cache.v.row(place, item.kv_head)};
      if (kRun == 1 && is_fresh) {
        const core::SourceView& fresh = params_.problem.fresh;
        const int row = item.request.fresh_begin + key_at(step_) - first_fresh;
        batch.k = fresh.k.row(row, item.kv_head), batch.v = fresh.v.row(row, item.kv_head);
      }
      const int batch_end = min(steps, step_ + Batch::kSteps * stride);

      const auto copy = [&](int nth, int step, int stage) {
        if (step >= trigger_step) ptx::let_next_kernel_start();
        batch.copy(nth, ring_ + stage * C::layout().stage_bytes(), keys.size() - step * C::kStepKeys, policy);
      };
      const auto publish = [&] {
        control_.stages.publish_after_copies(at_);
        at_.advance(stride, geometry.stages);
        step_ += stride;
      };

      int nth = 0;
      if (is_early_) {
        is_early_ = false;
        const int guess_end = any_is_bad ? step_ : batch_end;
#pragma unroll 1
        for (int n = 0; n < kPrefetchedSteps && step_ + n * stride < guess_end; ++n) batch.prefetch(n);
        ptx::wait_for_previous_kernel();
        const auto true_ids = fetch(step_);
#pragma unroll 1
        for (; nth < kGuessedSteps && step_ + nth * stride < guess_end; ++nth) {
          copy(nth, step_ + nth * stride, at_.stage + nth * stride);
        }
        if (__any_sync(kAllLanes, ids.low != true_ids.low || ids.high != true_ids.high)) {
          ptx::wait_for_copies();
          ids = true_ids;
          continue;
        }
#pragma unroll 1
        for (int n = 0; n < nth; ++n) publish();
      }
      if (kRun > 1 && any_is_bad) return;
      if (kRun == 1 && is_bad) {
        report(params_.fault_slot, core::page_fault(lookup, item.request.index, place.page));
        batch.k = params_.nan_row, batch.v = params_.nan_row + kNanRowBytes;
      }

      const auto next_ids = batch_end < steps ? fetch(batch_end) : ids;
#pragma unroll 1
      for (; step_ < batch_end; ++nth) {
        control_.stages.wait_until_empty(at_);
        copy(nth, step_, at_.stage);
        publish();
        doubles_in_flight ? ptx::limit_copies_in_flight<2 * kStagesInFlight - 1>()
                          : ptx::limit_copies_in_flight<kStagesInFlight - 1>();
      }
      ids = next_ids;
    }
  }

  const AttentionParams& params_;
  Control& control_;
  uint32_t ring_;
  RingPosition at_;
  int step_;       // this warp's next, counted from the current job's first
  bool is_early_;  // it has neither waited for the previous kernel nor used a stage
};

}  // namespace rapt::gpu::decode
