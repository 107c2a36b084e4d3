// The latent kernel's loader warps. Each brings 16 keys of every step. Its first 16 lanes find one each, and the
// others find those of a later step, for prefetching.
#pragma once

#include "cuda/common/kv_tile.cuh"
#include "cuda/kernels/latent/listed_keys.cuh"
#include "cuda/kernels/latent/scheduler.cuh"

namespace rapt::gpu::latent {

template <class C>
class Loader {
 public:
  __device__ Loader(const AttentionParams& params, const TensorMaps& maps, Shared<C>& shared, int index)
      : params_(params), maps_(maps), shared_(shared), first_row_(index * kPageRun) {}

  __device__ void run() {
    ptx::griddepcontrol_wait();
    shared_.jobs.for_each([&](const Job& job) {
      if (uniform(job.steps()) > 0) load(job);
      if (first_row_ == 0 && own_lane() == 0) queue_job_after(job, ptx::unhoisted(params_), shared_);
    });
    ptx::cp_async_wait_all();
  }

 private:
  static constexpr int kPrefetchLead = 2;  // steps
  static constexpr int kHalfSlots = C::kHalfSlots, kPanels = C::kPanels;
  static constexpr int kHalfWidth = kPanels * kPanelChannels;        // as copies count channels
  static constexpr int kLeftPanels = C::kSwapsScores ? 0 : kPanels;  // of Q, which go to registers
  // A job's steps that find room while the job before still needs its Q.
  static constexpr int kStepsBeforeQueries = C::kHasOwnValues ? 1 : (kHalfSlots - 2 - !C::kSwapsScores) / 2;
  // FP8 with V apart has no registers for it.
  static constexpr bool kMayStream = !C::kHasLists && !(C::kHasOwnValues && C::kHasFp8Cache);

  struct Row {
    const char* main;
    const char* tail;
  };

  static __device__ int own_lane() { return ptx::thread_index() % kWarpSize; }
  static __device__ bool is_first(const Job& job) { return job.outline.q_count == 0; }
  __device__ const core::Lookup& lookup() const { return shared_.scheduler.assignment.lookup; }
  __device__ int tail_channels() const {
    return (params_.problem.dims.head_dim - params_.problem.main_dim) / C::kPerChannel;
  }

  __device__ __forceinline__ void load(const Job& job) {
    auto ahead = look_ahead(job);
    if (!C::kSwapsScores) load_left_queries(job);
    if (C::kSwapsScores && !is_first(job)) prefetch_queries(job);
    // Until the scorer has finished the job before, there is no place for the rest.
    if (is_first(job)) load_rest_of_queries(job);
    int step = 0;
    if constexpr (kMayStream) {
#pragma unroll 1
      for (; maps_.streams_cached_rows && stream_step(job, step, ahead); ++step) end_step(job, step);
    }
#pragma unroll 1
    for (; step < job.steps(); ++step) load_step(job, step, ahead), end_step(job, step);
  }

  __device__ __forceinline__ void end_step(const Job& job, int step) {
    tail_.advance(1, C::kTailSlots);
    if (step + 1 == min(kStepsBeforeQueries, job.steps()) && !is_first(job)) load_rest_of_queries(job);
  }

  // A step of whole rows from small pages, all of which may be read. Returns false for any other. A lone warp takes
  // some seven clocks for an instruction, so with the code that serves every case, it would set the pace.
  __device__ __forceinline__ bool stream_step(const Job& job, int step, core::IndexArray::Fetched& id) {
    const core::SourceView& cache = params_.problem.cached;
    const Segment& segment = job.segments[kCached];
    const int first = segment.key_of_step_0 + step * kKvBlockKeys + first_row_, key = first + own_lane() % kPageRun;
    __builtin_assume(lookup().page_ids.data != nullptr);
    const core::KeyPlace place = core::locate_key(lookup(), 0, key, id);
    const bool is_usual =
        (key < segment.end) & (step < job.first_masked_step) & core::is_in_pool(place.page, cache.pages);
    if (!__all_sync(kAllLanes, is_usual | (own_lane() >= kPageRun))) return false;
    id = fetch_page_id(job, step + 1);
    const auto chunks_of = [&](const core::RowsView& rows) { return RunChunks(rows.row(place, job.item.kv_head), 0); };
#pragma unroll 1
    for (int side = kKeys; side <= (C::kHasOwnValues ? kValues : kKeys); ++side) {
      const RunChunks mains = chunks_of(side == kKeys ? cache.k : cache.v);
#pragma unroll
      for (int half = kLeft; half <= kRight; ++half) {
        const PipelineState at = take_slot();
        mains.copy<kPanels>(own_part(shared_.tiles.halves[at.stage]), half * kPanels * kPanelRowBytes, ~0U);
        if (side == kKeys && half == kLeft) {
          chunks_of(cache.k_tail)
              .template copy<1>(own_part(shared_.tiles.tails[tail_.stage]), 0,
                                own_lane() % 8 * 8 < tail_channels() ? ~0U : 0);
        }
        shared_.halves.publish_after_copies(at);
      }
    }
    return true;
  }

  // What the first step needs from memory to find its keys.
  __device__ __forceinline__ auto look_ahead(const Job& job) const {
    if constexpr (C::kHasLists) {
      if (!is_first(job)) lists(job).prefetch_line(ptx::thread_index());
      return ListedKeys<C>();
    } else {
      return fetch_page_id(job, 0);
    }
  }

  __device__ __forceinline__ void load_step(const Job& job, int step, core::IndexArray::Fetched& id) {
    if constexpr (C::kHasOwnValues) load_side<kKeys>(job, step, locate(job, step, id));
    const core::KeyPlace place = locate(job, step, id);
    id = fetch_page_id(job, step + 1);
    load_side<C::kHasOwnValues ? kValues : kKeys>(job, step, place);
  }

  template <Side kSide>
  __device__ __forceinline__ void load_side(const Job& job, int step, core::KeyPlace place) {
    // The scorer clears what a box brings past the last key only where V is in K.
    const bool is_mapped =
        step < count_mapped_steps(maps_, job) && (kSide == kKeys || keys_left(job, step) >= kPageRun);
    const bool has_boxes =
        is_mapped && __all_sync(kAllLanes, core::is_in_pool(place.page, params_.problem.cached.pages));
    if (has_boxes) load_boxes(job, step, place, kSide);
    // As an else, this would come first in the code.
    if (!ptx::unhoisted_value(has_boxes)) load_rows(job, step, place, kSide, is_mapped && kSide == kKeys);
  }

  __device__ __forceinline__ void load_step(const Job& job, int step, ListedKeys<C>& keys) {
    keys.move_to(lists(job), job.item.keys.begin + first_row_, step);
    load_half<kLeft>(keys), load_half<kRight>(keys);
  }

  template <Half kHalf>
  __device__ __forceinline__ void load_half(const ListedKeys<C>& keys) {
    const PipelineState at = take_slot();
    keys.template copy_half<kHalf>(params_.problem, own_part(shared_.tiles.halves[at.stage]),
                                   own_part(shared_.tiles.tails[tail_.stage]));
    if (kHalf == kLeft && own_lane() == 0) shared_.listed[tail_.stage][first_row_ / kPageRun] = keys.listed();
    static_assert(!C::kIsPacked || C::kTailSlots % 2 == 1);
    ptx::MBarrier* landed = &shared_.halves.full_barrier(at);
    if constexpr (C::kIsPacked) landed = &shared_.policy.have_landed[kHalf][(tail_.stage + tail_.parity) % 2];
    landed->arrive_after_copies();
    landed->arrive_if(own_lane() == 0);
  }

  __device__ Lists<> lists(const Job& job) const { return {params_, lookup(), job.item}; }

  // Of kCount panels, those that this warp brings.
  template <int kCount, class Visit>
  __device__ __forceinline__ void for_own_panels(Visit visit) const {
#pragma unroll
    for (int first = 0; first < kCount; first += kGroupWarps) {
      if (kCount % kGroupWarps == 0 || first_row_ < kCount * kPageRun) visit(first + first_row_ / kPageRun);
    }
  }

  __device__ __forceinline__ void load_query_panel(const char* to, const CUtensorMap& map, ptx::Corner corner,
                                                   ptx::MBarrier& full) const {
    ptx::mbarrier_expect_tx(full, params_.tiling.tile_rows() * kPanelRowBytes);
    ptx::tma_load(ptx::shared_address(to), &map, corner, full, query_policy());
  }

  __device__ __forceinline__ void prefetch_rest_of_queries(int4 box) const {
    for_own_panels<C::kQPanels>(
        [&](int panel) { ptx::tma_prefetch(&maps_.q, ragged_corner(kLeftPanels + panel, box)); });
  }

  __device__ __forceinline__ void prefetch_queries(const Job& job) const {
    if (ptx::elect_sync()) prefetch_rest_of_queries(box_of(job.item));
    __syncwarp();
  }

  __device__ __forceinline__ void load_left_queries(const Job& job) {
    const PipelineState at = take_slot();
    if (ptx::elect_sync()) {
      const int4 box = box_of(job.item);
      for_own_panels<kPanels>([&](int panel) {
        load_query_panel(shared_.tiles.halves[at.stage] + panel * kPanelBytes, maps_.q, ragged_corner(panel, box),
                         shared_.halves.full_barrier(at));
      });
      if (!is_first(job)) prefetch_rest_of_queries(box);
    }
    __syncwarp();
    shared_.halves.publish(at);
    if (C::kHasLists && !C::kIsPacked) shared_.halves.full_barrier(at).arrive_if(own_lane() == 0);  // as for keys
  }

  __device__ __forceinline__ void load_rest_of_queries(const Job& job) {
    shared_.queries.wait_until_empty(query_stage(job));
    if (ptx::elect_sync()) {
      ptx::MBarrier& full = shared_.queries.full_barrier(query_stage(job));
      const int4 box = box_of(job.item);
      for_own_panels<C::kQPanels>([&](int panel) {
        load_query_panel(shared_.tiles.q_rest[panel], maps_.q, ragged_corner(kLeftPanels + panel, box), full);
      });
      if (first_row_ == kKvBlockKeys - kPageRun)
        load_query_panel(shared_.tiles.q_rest[C::kQPanels], maps_.q_tail, ragged_corner(tail_panel(), box), full);
      shared_.queries.publish(query_stage(job));
    }
    __syncwarp();
  }

  static __device__ ptx::CachePolicy query_policy() { return ptx::CachePolicy::of(true); }
  // An absent tail is read from beyond its tensor, as zeros.
  __device__ int tail_panel() const { return tail_channels() > 0 ? 0 : kMainChannels / kPanelChannels; }

  __device__ uint32_t own_part(const char* panels) const {
    return ptx::shared_address(panels) + first_row_ * kPanelRowBytes;
  }

  __device__ int first_key(const Job& job, int step) const {
    return job.segment_of(step).key_of_step_0 + step * kKvBlockKeys + first_row_;
  }
  __device__ int keys_left(const Job& job, int step) const { return job.segment_of(step).end - first_key(job, step); }
  __device__ int own_key(const Job& job, int step) const {
    const uint32_t lane = own_lane();
    return min(
        first_key(job, step) + static_cast<int>(lane % kPageRun + lane / kPageRun * kPrefetchLead * kKvBlockKeys),
        job.segment_of(step).end - 1);
  }

  __device__ core::IndexArray::Fetched fetch_page_id(const Job& job, int step) const {
    if (step >= job.cached_steps) return {};
    return core::fetch_page_id(lookup(), job.item.request.page_begin, own_key(job, step));
  }

  __device__ core::KeyPlace locate(const Job& job, int step, core::IndexArray::Fetched id) const {
    return core::locate_key(lookup(), job.item.request, own_key(job, step), id);
  }

  // Copies a half, and the tail if it has a place, from the row that each lane points to. Channels that the rows lack
  // become zeros.
  template <int kChunkBytes>
  __device__ void copy_half(const char* panels, const char* tail, int half, Row own, int main_dim,
                            ptx::CachePolicy policy) const {
    const int lane = own_lane();
    const int chunk = lane % 8;
    const auto copy = [&](auto panel_count, const char* to, const char* own_row, int channels) {
      const uint32_t own_to = ptx::hide_uniform_terms(own_chunk(own_part(to), lane), lane);
#pragma unroll
      for (int row = 0; row < kPageRun; row += 4) {
        const char* from = chunk_source<kChunkBytes>(own_row, row, lane);
#pragma unroll
        for (int panel = 0; panel < decltype(panel_count)::value; ++panel) {
          copy_chunk<kChunkBytes, kPanelBytes>(own_to, row, panel, from, panel * kPanelChannels + 8 * chunk < channels,
                                               policy);
        }
      }
    };
    copy(std::integral_constant<int, kPanels>{}, panels, own.main + half * (kHalfWidth / 8 * kChunkBytes),
         main_dim / C::kPerChannel - half * kHalfWidth);
    if (tail != nullptr) copy(std::integral_constant<int, 1>{}, tail, own.tail, tail_channels());
  }

  // Memory serves the SMs unevenly once its queues are long, and a job's first step comes sooner if it comes alone.
  __device__ PipelineState take_slot() {
    const PipelineState at = take<kHalfSlots>(next_half_);
    shared_.halves.wait_until_empty(at);
    constexpr int kSlotsInFlight =
        (C::kSwapsScores && !C::kHasOwnValues) || C::kIsPacked ? 4 : (C::kHasFp8Cache ? 3 : 2);
    // The scorer never waits for V, so a step's K having landed must imply that the V in the next K's slots has.
    static_assert(!C::kHasOwnValues || kSlotsInFlight + 3 <= kHalfSlots);
    PipelineState earlier = at;
    earlier.advance(kHalfSlots - kSlotsInFlight, kHalfSlots);
    shared_.halves.wait_until_full({earlier.stage, earlier.parity ^ 1});
    return at;
  }

  // Whether keys should leave L2 first. That spares the partial results, but slows a long stream by up to 3%.
  // With V apart, a long prompt's other tiles need them.
  __device__ bool leaves_first(const Job& job) const {
    if (C::kHasOwnValues) return job.item.request.q_count <= kRows;
    return job.steps() < 48 || params_.tiling.team > 1;
  }

  __device__ int4 box_of_run(const Job& job, core::KeyPlace place) const {
    return {0, __shfl_sync(kAllLanes, place.slot, 0), job.item.kv_head,
            __shfl_sync(kAllLanes, static_cast<int>(place.page), 0)};
  }

  __device__ void load_boxes(const Job& job, int step, core::KeyPlace place, Side side) {
    const int4 box = box_of_run(job, place);
    const bool has_keys = keys_left(job, step) > 0;
    const auto policy = ptx::CachePolicy::of(leaves_first(job));
#pragma unroll
    for (int half = kLeft; half <= kRight; ++half) {
      const PipelineState at = take_slot();
      const bool has_tail = half == kLeft && side == kKeys;
      if (has_keys && ptx::elect_sync()) {
        ptx::MBarrier& full = shared_.halves.full_barrier(at);
        ptx::mbarrier_expect_tx(full, (kPanels + has_tail) * kPageRun * kPanelRowBytes);
#pragma unroll
        for (int panel = 0; panel < kPanels; ++panel) {
          ptx::tma_load(own_part(shared_.tiles.halves[at.stage]) + panel * kPanelBytes,
                        side == kKeys ? &maps_.main : &maps_.values,
                        int4{half * kHalfWidth + panel * kPanelChannels, box.y, box.z, box.w}, full, policy);
        }
        if (has_tail) {
          ptx::tma_load(own_part(shared_.tiles.tails[tail_.stage]), &maps_.tail,
                        int4{tail_panel() * kPanelChannels, box.y, box.z, box.w}, full, policy);
        }
      }
      __syncwarp();
      shared_.halves.publish(at);
    }
  }

  // Small pages, ragged keys, last values, custom masks, and pages outside the pool.
  __device__ void load_rows(const Job& job, int step, core::KeyPlace place, Side side, bool is_mapped) {
    const core::Problem& problem = params_.problem;
    const core::SourceView& view = step < job.cached_steps ? problem.cached : problem.fresh;
    const bool is_fp8 = !C::kHasFp8Cache && step < job.cached_steps && core::is_fp8(problem.dims.kv_dtype);
    const bool is_hidden = step >= job.first_masked_step && !job.item.sees(lookup(), own_key(job, step));
    KeyRows rows(params_, lookup(), job.item, view, place);
    rows.hide_if(is_hidden || (side == kValues && keys_left(job, step) <= own_lane() % kPageRun));
    const Row row{rows.k_or_v(side == kValues), side == kKeys ? rows.k_tail() : rows.v()};
    char* tail = side == kKeys ? shared_.tiles.tails[tail_.stage] : nullptr;
    const int main_dim = side == kKeys ? problem.main_dim : problem.dims.v_dim;
    is_fp8 ? load_fp8(row, main_dim, tail) : load_halves(job, row, main_dim, tail, is_mapped);
  }

  // The scorer takes a step that `is_mapped` for TMA's, and does not fence it.
  __device__ void load_halves(const Job& job, Row row, int main_dim, char* tail, bool is_mapped) {
#pragma unroll 1
    for (int half = kLeft; half <= kRight; ++half) {
      const PipelineState at = take_slot();
      copy_half<16>(shared_.tiles.halves[at.stage], half == kLeft ? tail : nullptr, half, row, main_dim,
                    ptx::CachePolicy::of(leaves_first(job)));
      if (is_mapped) {
        ptx::cp_async_wait_all();
        ptx::fence_proxy_async();
        shared_.halves.publish(at);
      } else {
        shared_.halves.publish_after_copies(at);
      }
    }
  }

  // The warp has to wait for its copies, so they had better come from L2.
  __device__ void prefetch(Row row, int main_dim) const {
    if (own_lane() >= kPageRun) ptx::prefetch_l2(row.tail), ptx::prefetch_bytes(row.main, main_dim);
  }

  // For the instantiations in Q's type, beside fresh keys.
  __device__ void load_fp8(Row row, int main_dim, char* tail) {
    PipelineState at = next_half_;
#pragma unroll 1
    for (int half = kLeft; half <= kRight; ++half) {
      copy_half<8>(shared_.tiles.halves[take_slot().stage], half == kLeft ? tail : nullptr, half, row, main_dim, {});
    }
    prefetch(row, main_dim);
    ptx::cp_async_wait_all();
    __syncwarp();
    const auto dequantise = [&](char* panels, int count) {
      dequantise_rows<C::kType>(params_.problem.dims.kv_dtype, panels + first_row_ * kPanelRowBytes, count, kPanelBytes,
                                own_lane());
    };
    if (tail != nullptr) dequantise(tail, 1);
#pragma unroll 1
    for (int half = kLeft; half <= kRight; ++half, at.advance(1, kHalfSlots)) {
      dequantise(shared_.tiles.halves[at.stage], kHalfPanels);
      shared_.halves.publish(at);
    }
  }

  const AttentionParams& params_;
  const TensorMaps& maps_;
  Shared<C>& shared_;
  int first_row_;
  PipelineState next_half_{};
  PipelineState tail_{};
};

}  // namespace rapt::gpu::latent
