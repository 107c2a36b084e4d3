// The prefill kernel's loader warps: one each for K and V.
#pragma once

#include "cuda/common/kv_tile.cuh"
#include "cuda/kernels/prefill/shared.cuh"
#include "cuda/ptx/hopper.cuh"

namespace rapt::gpu::prefill {

// Loads K or V. A lone warp beside the consumers runs at some 8 clocks per instruction, and has about 2400 per step. So
// each common case has a short loop of its own, and leaves the steps it cannot take to the last.
template <class C>
class KeyLoader {
 public:
  __device__ KeyLoader(const AttentionParams& params, const TensorMaps& maps, Shared<C>& shared, Side side)
      : params_(params), maps_(maps), shared_(shared), side_(side) {}

  __device__ void run() {
    shared_.jobs.for_each([&](const Job& queued) {
      // Copies are served in order, and the first scores need no values.
      if (side_ == kValues && queued.steps() > 0) shared_.has_first_keys_on_way.wait(0);
      // Values that no query sees must be looked at, so each source's first step is then a stretch of its own.
      const auto stride = [&] { return has_unseen_values(ptx::unhoisted(queued).item) ? 1 : 2; };
#pragma unroll 1
      for (int stretch = stride() - 1; stretch < 4; stretch += stride())
        load_stretch(ptx::unhoisted(queued), static_cast<Source>(stretch / 2), stretch % 2 == 0);
    });
    ptx::griddepcontrol_wait();
    ptx::cp_async_wait_all();
  }

 private:
  static constexpr int kPerChannel = C::kPerChannel;
  static constexpr int kPanels = core::ceil_div(C::kDim / kPerChannel, kPanelChannels);
  static constexpr int kValuePanels = core::ceil_div(C::kVDim / kPerChannel, kPanelChannels);
  static constexpr int kLastChunks = C::kDim / kPerChannel % kPanelChannels / 8;  // of a panel that rows do not fill
  static constexpr int kBlocks = core::ceil_div(C::kKvBlockKeys, kWarpSize);      // of a key per lane

  // One copy of the code serves both sides even if V is narrower: short jobs are bound by instruction fetch.
  __device__ int channels() const { return (side_ == kKeys ? C::kDim : C::kVDim) / kPerChannel; }
  __device__ int panels() const { return side_ == kKeys ? kPanels : kValuePanels; }
  __device__ bool has_panel(int panel) const { return panel < kValuePanels || side_ == kKeys; }
  __device__ int tile_bytes() const { return panels() * C::kKeyPanelBytes; }
  __device__ const core::Lookup& lookup() const { return shared_.scheduler.assignment.lookup; }
  __device__ Pipeline<C::kStages>& pipeline() const { return shared_.pipelines[side_]; }
  __device__ char* tile() const {
    constexpr int kKeyBytes = sizeof shared_.k[0], kValueBytes = sizeof shared_.v[0];
    return (side_ == kKeys ? shared_.k[0] : shared_.v[0]) + at_.stage() * (side_ == kKeys ? kKeyBytes : kValueBytes);
  }
  __device__ ptx::MBarrier& barrier() const {
    return C::dequantises(side_) ? shared_.has_landed[side_][at_.stage()] : pipeline().full_barrier(at_);
  }
  __device__ int dim() const {
    return (side_ == kKeys ? params_.problem.dims.head_dim : params_.problem.dims.v_dim) / kPerChannel;
  }
  __device__ const core::RowsView& rows_of(const core::SourceView& view) const {
    return side_ == kKeys ? view.k : view.v;
  }

  static __device__ int64_t row_of_key_0(const core::Request& request, Source source) {
    return source == kCached ? request.page_begin : request.fresh_begin - request.cached_count;
  }

  static __device__ int own_lane() { return ptx::thread_index() % kWarpSize; }

  __device__ ptx::CachePolicy policy_for(const core::WorkItem& item) const {
    return ptx::CachePolicy::of(uniform(is_only_reader(params_.tiling, item)) != 0);
  }

  __device__ bool has_unseen_values(const core::WorkItem& item) const {
    return side_ == kValues && item.has_unseen_keys;
  }

  // A way back from the last loop to the others would make ptxas test each of their shuffles for divergence.
  __device__ void load_stretch(const Job& job, Source source, bool is_first_step) {
    const int steps_before = source == kCached ? 0 : job.cached_steps;
    const int steps_done = !is_first_step && has_unseen_values(job.item);
    key_ = job.segments[source].key_of_step_0 + (steps_before + steps_done) * C::kKvBlockKeys;
    end_ = min(job.segments[source].end, is_first_step ? key_ + C::kKvBlockKeys : INT32_MAX);
    const bool is_paged = source == kCached && lookup().page_ids;
    const bool may_hide = is_first_step || (side_ == kValues && job.first_masked_step <= steps_before);
    if (maps_.has_keys[source] && !is_paged && !may_hide) load_tiles(job, source);
    if (ptx::unhoisted_value(key_) >= end_) return;  // as an else, the rest would come first in the code
    ptx::griddepcontrol_wait();
    if (is_paged && !may_hide && maps_.has_keys[kCached]) load_page_runs(job);
    if (is_paged && !may_hide && maps_.streams_cached_rows && dim() == channels()) stream_rows(job);
#pragma unroll 1
    while (key_ < end_) load_any_step(job.item, source, may_hide);
  }

  __device__ void next_step() {
    ++at_;
    key_ += C::kKvBlockKeys;
    if (side_ == kValues) return;
    shared_.loaded_steps = at_.steps_taken();
    shared_.has_first_keys_on_way.arrive_if((at_.count == 1) & ptx::elect_sync());
  }

  template <class CornerOf>
  __device__ void copy_boxes(Source source, int row, CornerOf corner_of_panel, ptx::CachePolicy policy) const {
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      if (!has_panel(panel)) break;
      ptx::tma_load(ptx::shared_address(tile()) + panel * C::kKeyPanelBytes + row * kPanelRowBytes,
                    &maps_.keys[source][side_], corner_of_panel(panel), barrier(), policy);
    }
  }

  // Ragged keys, a tile per copy, with zeros past the end.
  __device__ void load_tiles(const Job& job, Source source) {
    const core::WorkItem& item = job.item;
    const core::Request& request = item.request;
    const int first_row = static_cast<int>(row_of_key_0(request, source));
    const int head = item.kv_head;
    const auto policy = policy_for(item);
#pragma unroll 1
    for (; key_ < end_; next_step()) {
      const int keys = min(end_ - key_, C::kKvBlockKeys);
      const auto corner = [&](int panel) {
        return ragged_corner(panel, {0, kClippingRows - keys, head, first_row + key_ + keys});
      };
      if (at_.count == 0) {
        if (own_lane() < panels()) ptx::tma_prefetch(&maps_.keys[source][side_], corner(own_lane()));
        ptx::griddepcontrol_wait();
      }
      pipeline().wait_until_empty(at_);
      if (ptx::elect_sync()) {
        ptx::mbarrier_expect_tx(barrier(), tile_bytes());
        copy_boxes(source, 0, corner, policy);
      }
      __syncwarp();
      barrier().arrive();
    }
  }

  // Pages that hold whole runs of keys, a run per copy.
  __device__ void load_page_runs(const Job& job) {
    const core::WorkItem& item = job.item;
    constexpr int kRuns = C::kKvBlockKeys / kPageRun;
    const core::Request& request = item.request;
    const int stop = min(end_, min(request.end_key(), request.cached_count) - C::kKvBlockKeys + 1);
    if (key_ % kPageRun != 0 || key_ >= stop) return;
    const int head = item.kv_head;
    const int own_run = min(own_lane(), kRuns - 1) * kPageRun;
    const auto policy = policy_for(item);
    auto id = core::fetch_page_id(lookup(), request.page_begin, key_ + own_run);
#pragma unroll 1
    for (; key_ < stop; next_step()) {
      const core::KeyPlace place = core::locate_key(lookup(), 0, key_ + own_run, id);
      if (__any_sync(kAllLanes, !core::is_in_pool(place.page, params_.problem.cached.pages))) return;
      if (key_ + C::kKvBlockKeys < stop)
        id = core::fetch_page_id(lookup(), request.page_begin, key_ + C::kKvBlockKeys + own_run);
      // All at once: a shuffle between two copies would take longer than they do.
      int slots[kRuns], pages[kRuns];
#pragma unroll
      for (int run = 0; run < kRuns; ++run) {
        slots[run] = __shfl_sync(kAllLanes, place.slot, run);
        pages[run] = __shfl_sync(kAllLanes, static_cast<int>(place.page), run);
      }
      pipeline().wait_until_empty(at_);
      if (ptx::elect_sync()) {
        ptx::mbarrier_expect_tx(barrier(), tile_bytes());
#pragma unroll
        for (int run = 0; run < kRuns; ++run) {
          const auto corner = [&](int panel) { return int4{panel * kPanelChannels, slots[run], head, pages[run]}; };
          copy_boxes(kCached, run * kPageRun, corner, policy);
        }
      }
      __syncwarp();
      barrier().arrive();
    }
  }

  __device__ uint32_t own_place(int first_row, int lane) const {
    return own_chunk(ptx::shared_address(tile()) + first_row * kPanelRowBytes, lane);
  }

  // Whole rows from pages of any size, by cp.async.
  __device__ void stream_rows(const Job& job) {
    const core::WorkItem& item = job.item;
    const core::SourceView& cache = params_.problem.cached;
    const auto key_of = [&](int key, int block) { return min(key + block * kWarpSize + own_lane(), end_ - 1); };
    core::IndexArray::Fetched ids[kBlocks];
    const auto fetch = [&](int key) {
      const core::Lookup pages = lookup();
      __builtin_assume(pages.page_ids.data != nullptr);
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        ids[block] = core::fetch_page_id(pages, item.request.page_begin, key_of(key, block));
      }
    };
    fetch(key_);
    const bool evicts_first = uniform(is_only_reader(params_.tiling, item)) != 0;
    const RowNumbering numbering = side_ == kKeys ? params_.cached_rows.k : params_.cached_rows.v;
    const char* first_chunk = ptx::unhoisted_value(rows_of(cache).row(0, item.kv_head) + own_lane() % 8 * 16);
#pragma unroll 1
    for (; key_ < end_; next_step()) {
      const int lane = own_lane();
      const core::Lookup pages = lookup();
      uint32_t numbers[kBlocks];
      bool is_bad = false;
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        const int64_t page = pages.page_ids.value_of(ids[block]);
        is_bad |= !core::is_in_pool(page, cache.pages);
        numbers[block] = numbering.number(page, pages.page_size.remainder(key_of(key_, block)));
      }
      if (__any_sync(kAllLanes, is_bad)) return;
      if (key_ + C::kKvBlockKeys < end_) fetch(key_ + C::kKvBlockKeys);
      uint32_t to = ptx::hide_uniform_terms(own_place(0, lane), lane);
      const int rows = end_ - key_;
      pipeline().wait_until_empty(at_);
#pragma unroll 1
      for (int first = 0; first < (side_ == kKeys ? min(rows, C::kKvBlockKeys) : C::kKvBlockKeys); first += kWarpSize) {
        uint32_t own[kWarpSize / 4];
#pragma unroll
        for (int row = 0; row < kWarpSize; row += 4) own[row / 4] = __shfl_sync(kAllLanes, numbers[0], row + lane / 8);
        // All at once, where the registers allow: one that a copy has yet to read cannot take the next address.
        constexpr bool kAreFoundFirst = C::kProducerRegisters > 64;
        const auto find = [&](int row) { return first_chunk + numbering.offset(own[row / 4]); };
        const char* found[kWarpSize / 4];
#pragma unroll
        for (int row = 0; row < kWarpSize * kAreFoundFirst; row += 4) found[row / 4] = ptx::unhoisted_value(find(row));
        const auto copy_panels = [&](int first_panel, int end_panel, auto... policy) {
#pragma unroll
          for (int row = 0; row < kWarpSize; row += 4) {
            if (row > 0 && row == C::kKvBlockKeys % kWarpSize && first + row == C::kKvBlockKeys) break;
            const char* from = kAreFoundFirst ? found[row / 4] : find(row);
#pragma unroll
            for (int panel = first_panel; panel < end_panel; ++panel) {
              const bool is_whole_panel = kLastChunks == 0 || (panel + 1) * kPanelChannels <= channels();
              const bool is_valid = row < rows - first - lane / 8 && (is_whole_panel || lane % 8 < kLastChunks);
              copy_chunk<16, C::kKeyPanelBytes>(to, row, panel, from, is_valid, policy...);
            }
          }
        };
        // K's further panels come last, since a test of the side before each copy would take as long as that does.
        const auto copy = [&](auto... policy) {
          copy_panels(0, kValuePanels, policy...);
          if (side_ == kKeys) copy_panels(kValuePanels, kPanels, policy...);
        };
        // A policy that is chosen at run time would be moved to uniform registers anew for each copy.
        evicts_first ? copy(ptx::CachePolicy::evict_first()) : copy();
        to += kWarpSize * kPanelRowBytes;
#pragma unroll
        for (int block = 1; block < kBlocks; ++block) numbers[block - 1] = numbers[block];
      }
      barrier().arrive_after_copies();
    }
  }

  // Asking the mask may take a lookup per token, so only values that are not finite do.
  __device__ void clear_hidden_values(const core::WorkItem& item, int rows) const {
    constexpr uint32_t kWideExponents = C::kType == DType::kFloat16 ? 0x7C007C00 : 0x7F807F80;
    constexpr uint32_t kExponents = C::kHasFp8Cache ? 0x7C7C7C7C : kWideExponents;  // e5m2's, which cover e4m3's NaN
    constexpr uint32_t kSigns = C::kHasFp8Cache ? 0x80808080 : 0x80008000;
    constexpr int kChunks = C::kVDim / kPerChannel / 8;
    const auto chunk = [&](int row, int nth) -> uint4& {
      return reinterpret_cast<uint4*>(tile() + nth / 8 * C::kKeyPanelBytes + row * kPanelRowBytes)[(nth ^ row) % 8];
    };
    __syncwarp();
#pragma unroll 1
    for (int first = 0; first < rows; first += kWarpSize) {
      uint32_t carries = 0;
#pragma unroll 2
      for (int nth = 0; nth < kChunks; ++nth) {
        const uint4 x = chunk(min(first + own_lane(), rows - 1), nth);
        for (const uint32_t pair : {x.x, x.y, x.z, x.w}) carries |= (pair & kExponents) + (kSigns - kExponents);
      }
      uint32_t suspects = __ballot_sync(kAllLanes, (carries & kSigns) != 0 && first + own_lane() < rows);
      __syncwarp();
#pragma unroll 1
      for (; suspects != 0; suspects &= suspects - 1) {
        const int row = first + __ffs(suspects) - 1;
        const bool is_seen = item.sees(lookup(), key_ + row, [](bool allows) { return __any_sync(kAllLanes, allows); });
        if (!is_seen && own_lane() < kChunks) chunk(row, own_lane()) = {};
        __syncwarp();
      }
    }
  }

  // An FP8 cache beside 16-bit fresh keys, hidden values, short rows, rows that cannot be numbered, pages outside the
  // pool, and the last paged keys of a request, whose values need zeros after them.
  __device__ void load_any_step(const core::WorkItem& item, Source source, bool may_hide) {
    const core::Problem& problem = params_.problem;
    const core::SourceView& view = source == kCached ? problem.cached : problem.fresh;
    const bool is_paged = source == kCached && lookup().page_ids;
    const bool is_fp8 = !C::kHasFp8Cache && source == kCached && core::is_fp8(problem.dims.kv_dtype);
    const int lane = own_lane();
    const int rows = min(end_ - key_, C::kKvBlockKeys);
    const auto key_of = [&](int row) { return key_ + min(row + lane, rows - 1); };
    const auto fetch = [&](int row) {
      return is_paged ? core::fetch_page_id(lookup(), item.request.page_begin, key_of(row))
                      : core::IndexArray::Fetched{};
    };
    auto id = fetch(0);
    pipeline().wait_until_empty(at_);
#pragma unroll 1
    for (int first = 0; first < rows; first += kWarpSize) {
      const core::KeyPlace place = is_paged ? core::locate_key(lookup(), 0, key_of(first), id)
                                            : core::KeyPlace{row_of_key_0(item.request, source) + key_of(first), 0};
      id = fetch(first + kWarpSize);
      const char* own_row = KeyRows::of_warp(params_, lookup(), item, view, place).k_or_v(side_ == kValues);
      const auto copy = [&, valid = dim()](auto chunk_bytes) {
#pragma unroll 2
        for (int row = 0; row < min(kWarpSize, rows - first); row += 4) {
          const char* from = chunk_source<chunk_bytes>(own_row, row, lane);
#pragma unroll
          for (int panel = 0; panel < kPanels; ++panel) {
            if (!has_panel(panel)) break;
            const bool is_valid = first + row + lane / 8 < rows && panel * kPanelChannels + lane % 8 * 8 < valid;
            copy_chunk<chunk_bytes, C::kKeyPanelBytes>(own_place(first, lane), row, panel, from, is_valid);
          }
        }
      };
      is_fp8 ? copy(std::integral_constant<int, 8>{}) : copy(std::integral_constant<int, 16>{});
    }
    if (side_ == kValues) {
#pragma unroll 4
      for (int chunk = core::round_up(rows, 4) * 8 + lane; chunk < C::kKvBlockKeys * 8; chunk += kWarpSize) {
#pragma unroll
        for (int panel = 0; panel < kValuePanels; ++panel)
          reinterpret_cast<uint4*>(tile() + panel * C::kKeyPanelBytes)[chunk] = {};
      }
    }
    ptx::cp_async_wait_all();
    __syncwarp();
    constexpr int kRunBytes = 16 * kPanelRowBytes;
    if (is_fp8) dequantise_rows<C::kType>(problem.dims.kv_dtype, tile(), tile_bytes() / kRunBytes, kRunBytes, lane);
    if (may_hide) clear_hidden_values(item, rows);
    ptx::fence_proxy_async();
    barrier().arrive();
    next_step();
  }

  const AttentionParams& params_;
  const TensorMaps& maps_;
  Shared<C>& shared_;
  Side side_;
  PipelineCounter<C::kStages> at_;
  int key_ = 0;  // the next step's first
  int end_ = 0;  // of this source's keys in the job
};

}  // namespace rapt::gpu::prefill
