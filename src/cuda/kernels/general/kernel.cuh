// General: every form of the problem, on mma.sync. Dims are run-time values up to the instantiation's.
//
// Warps      4 with 16 packed rows each, which all load and compute. Above 256 channels, 2 by 4: see config.h.
// Registers  168 up to head dim 128 (three blocks per SM), then 255 and 128 (two).
// Memory     one tile each of Q, K and V: V loads under the scores, and the next K under the output.
//            Planning, and at the end of an item the accumulators, reuse the tiles.
// Barriers   two of the whole block per step, or one for narrow rows.
#pragma once

#include "cuda/common/chunks.cuh"
#include "cuda/common/padding.cuh"
#include "cuda/common/paged_kv.cuh"
#include "cuda/kernels/general/epilogue.cuh"
#include "cuda/kernels/general/loader.cuh"
#include "cuda/kernels/general/mainloop.cuh"
#include "cuda/kernels/general/narrow_rows.cuh"

namespace rapt::gpu::general {

template <class C>
class Program {
 public:
  __device__ Program(const AttentionParams& params, Shared<C>& shared)
      : params_(params),
        problem_(params.problem),
        shared_(shared),
        item_(shared.scheduler.walk.item),
        math_(params.problem, shared) {}

  __device__ void attend_to_item() {
    if constexpr (C::kDim == 2 * kNarrowChannels) {
      has_narrow_rows() ? attend_to_narrow_rows() : attend();
    } else {
      attend();
    }
  }

  __device__ void complete() {
    __syncthreads();  // the tiles have been read
    math_.store();
    __syncthreads();
    const int channels = partial_channels(problem_.dims);
    for_each_vector<C>(params_, item_, 0, 1, [&](int row, int channel) {
      const float4 x = *reinterpret_cast<const float4*>(&shared_.accumulators[row][channel]);
      FloatVector own{shared_.states[row], {x.x, x.y, x.z, x.w}};
      own.scale(math_.output_unit());
      if (item_.is_whole()) return store_result<C>(params_, item_, row, channel, own);
      store_vector(own_slot(params_, item_) + row * partial_row_floats(channels), channels, channel, own);
    });
    if (threadIdx.x == 0) shared_.combine.note(params_, item_);
    if (C::kHasLists || item_.is_whole() || !params_.tiling.has_chunks()) return;
    __syncthreads();
    ChunkFolder<C::kDim, (C::kDim > 128 ? 2 : 8)>(params_, item_, channels, 1)
        .run(Threads<kWholeBlock>{static_cast<int>(threadIdx.x), C::kThreads}, shared_.counters, shared_.tracer,
             threadIdx.x == 0);
  }

 private:
  using Scores = typename Math<C>::Scores;
  using Probabilities = typename Math<C>::Probabilities;

  __device__ void attend() {
    load_tile<C::kType, C::kThreads>(
        shared_.tiles.q, C::kRows, C::kRowBytes, format_of_keys(problem_.dims.dtype), [&](int row) {
          const RowIndex index = RowIndex::of(item_, row);
          return RowSource{row < item_.rows() ? index.in(problem_.q, item_) : nullptr, index.in(problem_.q_tail, item_),
                           item_.request.position(index.token)};
        });

    // The first pass only starts the loads of the first step.
    Step step{item_.keys.begin, item_.keys.begin, false};
    for (int buffer = 0;; buffer ^= 1) {
      const bool has_keys = step.end > step.begin;
      const Step next = step_from(step.end);
      const int own_key = next.begin + threadIdx.x;
      const auto page_id = fetch_page_id(next, own_key);
      Scores s = {};
      Probabilities p = {};
      if (has_keys) {
        finish_loads();
        load_values(step, shared_.key_rows[buffer]);
        if (math_.has_rows()) {
          math_.multiply_keys(s);
          C::kColumnWarps > 1 ? math_.share_scores(s)
                              : math_.compute_probabilities(p, s, step, shared_.key_rows[buffer]);
        }
      }
      if constexpr (C::kHasLists) {
        if (threadIdx.x < kWarpSize) {
          const FoundKey rows = Lists(params_, lookup(), item_).find(next.begin + threadIdx.x % C::kKeys);
          if (threadIdx.x < C::kKeys) shared_.key_rows[buffer ^ 1][threadIdx.x] = rows;
        }
      } else if (threadIdx.x < C::kKeys) {
        const FoundKey rows = shared_.key_rows[buffer ^ 1][threadIdx.x] = find_rows(next, own_key, page_id);
        // Such rows are not copied asynchronously.
        if (!params_.inputs_are_aligned && rows.v != nullptr) ptx::prefetch_l2(rows.k), ptx::prefetch_l2(rows.v);
      }
      finish_loads();
      if (next.end > next.begin) load_keys(next, shared_.key_rows[buffer ^ 1]);
      if (has_keys && math_.has_rows()) {
        if constexpr (C::kColumnWarps > 1) {
          math_.gather_scores(s);
          math_.compute_probabilities(p, s, step, shared_.key_rows[buffer]);
        }
        math_.multiply_values(p);
      }
      if (next.end == next.begin) break;
      if (!has_keys || next.is_fresh != step.is_fresh) math_.enter_source(source_of(next));
      step = next;
    }
  }

  // Only with simple scores, whose rules are the same for both sources.
  __device__ bool has_narrow_rows() const {
    const core::Dims& dims = problem_.dims;
    return !params_.inputs_are_aligned && params_.simple_scale > 0 && lookup().mask == nullptr &&
           dims.kv_dtype == C::kType && !problem_.score.has_rope && problem_.main_dim == dims.head_dim &&
           max(dims.head_dim, dims.v_dim) <= kNarrowChannels && min(dims.head_dim, dims.v_dim) >= 2;
  }

  // Steps take turns on the two halves of the tiles' rows. A warp's lower lanes bring K, and its upper lanes V.
  __device__ void attend_to_narrow_rows() {
    const bool brings_values = lane_index() >= NarrowRows::kRows;
    const int own_row = math_.first_row() + lane_index() % NarrowRows::kRows;
    const char* zeros = KeyRows::zeros(params_);
    Step step{item_.keys.begin, item_.keys.begin, false}, next = step_from(step.end);
    auto page_id = fetch_page_id(next, next.begin + own_row);
    NarrowRows queries(problem_.dims.head_dim);
    queries.request(own_row < item_.rows() ? RowIndex::of(params_.tiling, item_, own_row).in(problem_.q, item_)
                                           : zeros);
    math_.enter_source(source_of(next));
    if (!brings_values) queries.store(shared_.tiles.q + math_.first_row() * C::kRowBytes, C::kRowBytes);

    char* own_part = (brings_values ? shared_.tiles.v : shared_.tiles.k) + math_.first_row() * C::kRowBytes;
    // The first pass only loads the first step.
#pragma unroll 1
    for (int byte = 0;; byte ^= 2 * kNarrowChannels) {
      const Step after_next = step_from(next.end);
      NarrowRows rows(brings_values ? problem_.dims.v_dim : problem_.dims.head_dim);
      if (next.end > next.begin) {
        const FoundKey found = find_rows(next, next.begin + own_row, page_id);
        const char* from = brings_values ? found.v : found.k;
        page_id = fetch_page_id(after_next, after_next.begin + own_row);  // first, or ptxas waits for the rows here
        rows.request(from != nullptr ? from : zeros);
      }
      if (step.end > step.begin && math_.has_rows()) {
        Scores s = {};
        Probabilities p;
        math_.template multiply_keys<kNarrowChannels>(s, byte);
        math_.template compute_probabilities<kNarrowChannels>(p, s, step);
        math_.template multiply_values<kNarrowChannels>(p, byte);
      }
      if (next.end == next.begin) break;
      rows.store(own_part + (byte ^ 2 * kNarrowChannels), C::kRowBytes);
      __syncthreads();
      step = next, next = after_next;
    }
  }

  __device__ const core::Lookup& lookup() const { return shared_.scheduler.assignment.lookup; }
  __device__ const core::SourceView& source_of(Step step) const {
    return step.is_fresh ? problem_.fresh : problem_.cached;
  }
  __device__ DType type_of(Step step) const { return step.is_fresh ? problem_.dims.dtype : problem_.dims.kv_dtype; }

  static __device__ void finish_loads() {
    ptx::cp_async_wait_all();
    __syncthreads();
  }

  __device__ Step step_from(int key) const {
    const int cached_end = C::kHasLists ? INT32_MAX : item_.request.cached_count;
    const bool is_fresh = key >= cached_end;
    return {key, min(key + C::kKeys, is_fresh ? item_.keys.end : min(item_.keys.end, cached_end)), is_fresh};
  }

  __device__ core::IndexArray::Fetched fetch_page_id(Step step, int key) const {
    if (C::kHasLists || key >= step.end || step.is_fresh) return {};
    return core::fetch_page_id(lookup(), item_.request.page_begin, key);
  }

  __device__ FoundKey find_rows(Step step, int key, core::IndexArray::Fetched page_id) const {
    if (key >= step.end) return {};
    const auto rows = KeyRows::find(params_, lookup(), item_, key, page_id);
    return {rows.k(), rows.k_tail(), rows.v()};
  }

  __device__ RowFormat format_of_keys(DType dtype) const {
    return {dtype, problem_.main_dim, problem_.dims.head_dim, params_.inputs_are_aligned,
            problem_.score.has_rope ? &problem_.score : nullptr};
  }

  __device__ bool has_records() const { return C::kHasLists && problem_.sparse.record; }

  __device__ void unpack(char* tile, int dim, const FoundKey* rows) const {
    load_records<C::kType, C::kThreads>(tile, C::kKeys, C::kRowBytes, problem_.sparse.record, dim, [&](int row) {
      return RowSource{rows[row].k, rows[row].k_tail, 0};
    });
  }

  __device__ void load_keys(Step step, const FoundKey* rows) const {
    if (has_records()) return unpack(shared_.tiles.k, problem_.dims.head_dim, rows);
    load_tile<C::kType, C::kThreads>(shared_.tiles.k, C::kKeys, C::kRowBytes, format_of_keys(type_of(step)),
                                     [&](int row) {
                                       return RowSource{rows[row].k, rows[row].k_tail, step.begin + row};
                                     });
  }

  __device__ void load_values(Step step, const FoundKey* rows) const {
    const int dim = problem_.dims.v_dim;
    if (has_records()) return unpack(shared_.tiles.v, dim, rows);
    load_tile<C::kType, C::kThreads>(shared_.tiles.v, C::kKeys, C::kRowBytes,
                                     {type_of(step), dim, dim, params_.inputs_are_aligned, nullptr}, [&](int row) {
                                       return RowSource{rows[row].v, nullptr, 0};
                                     });
  }

  const AttentionParams& params_;
  const core::Problem& problem_;
  Shared<C>& shared_;
  const core::WorkItem& item_;
  Math<C> math_;
};

template <DType kType, int kDim, int kVDim, DType kCache, Sparsity kSparsity>
__global__ void __launch_bounds__(Layout{kDim}.threads(), Layout{kDim}.blocks_per_sm())
    kernel(const __grid_constant__ AttentionParams params) {
  extern __shared__ __align__(128) char memory[];
  prefetch_code();
  using C = Config<kType, kDim, kSparsity>;
  static_assert(!C::kHasLists || C::kKeys <= kWarpSize);
  static_assert(kVDim == kDim && sizeof(Shared<C>) <= Layout{kDim}.total_bytes());
  auto& shared = *reinterpret_cast<Shared<C>*>(memory);
  SchedulerState& scheduler = shared.scheduler;
  start_block<Starters<0>, Layout{kDim}.blocks_per_sm()>(params, blockIdx.x, shared.planning, scheduler, [&] {
    if (threadIdx.x > 0) return;
    shared.counters.init();
    shared.combine.init();
    shared.tracer.init();
  });
  ptx::griddepcontrol_wait();
  // The ticket is not looked at until it has had time to come.
  uint32_t ticket = 0;
  if (threadIdx.x == 0) {
    ticket = Counters::take_ticket(params);
    scheduler.report_first_fault(params);
    if (!scheduler.has_first_item) shared.counters.open(params, ticket);
  }
  for (bool has_item = scheduler.has_first_item, is_first = true; has_item; is_first = false) {
    const core::WorkItem& item = scheduler.walk.item;
    const bool is_final = item.is_final;
    if (is_final) ptx::griddepcontrol_launch_dependents();
    shared.tracer.begin(params, threadIdx.x == 0, item);
    Program<C> program(params, shared);
    program.attend_to_item();
    if (is_first && threadIdx.x == 0) shared.counters.open(params, ptx::unhoisted_value(ticket));
    program.complete();
    __syncthreads();
    shared.tracer.end(params, threadIdx.x == 0);
    const auto advance = [&] {
      const bool has_next = scheduler.advance(params, blockIdx.x);
      if (C::kHasLists && has_next) trim_to_lists(params, scheduler.assignment.lookup, scheduler.walk.item);
      return has_next;
    };
    has_item = !is_final && __syncthreads_or(threadIdx.x == 0 && advance());
  }
  shared.combine.run(params, shared.counters, shared.tracer,
                     Threads<kWholeBlock>{static_cast<int>(threadIdx.x), C::kThreads},
                     [&](const core::WorkItem& item, int share) {
                       return [&params, &item, share](bool) { combine_share<C>(params, item, share, item.splits); };
                     });
  if (threadIdx.x < kWarpSize) fill_padding(params, scheduler.assignment);
}

}  // namespace rapt::gpu::general
