// Decode: few packed rows per KV head, so the time is that of reading the keys, or for a short call that of a few trips
// to memory. The way from the plan to the result is therefore short, and the same code for every warp.
//
// Warps    up to 8 math warps, which load their own KV blocks, and a scheduler for the items after the second.
//          A launch that stores new rows or prefetches early has three more: see chores.cuh.
// Teams    an item's blocks of 8 rows go to the warps of a team, which read each other's stages. Teams take turns on
//          the keys. So one token of a small group has every warp on other keys, and a draft reads its keys only once.
// Memory   see config.h. At head dim 128: 33 KB for the warps' results, 17 for their queries, and 128 KB of stages.
//
// Barrier       arrivals           from                                 awaited by
// job full      1                  the scheduler                        the math warps
// job empty     one per math warp  those warps                          the scheduler
// team (named)  the team's warps   each, once its own stage has landed  the same, before they reuse their other stage
// math (named)  the math warps     before and after they store results  the same
// stores (named)     the storing warps, once the new rows are in the cache  the math warps, before their first copies
// last keys (named)  the first math warp, after its last keys               the scheduler, before it prefetches
#pragma once

#include "cuda/kernels/decode/chores.cuh"
#include "cuda/kernels/decode/combine.cuh"
#include "cuda/kernels/decode/loader.cuh"
#include "cuda/kernels/decode/mainloop.cuh"
#include "cuda/kernels/decode/scheduler.cuh"
#include "cuda/ptx/hopper.cuh"

namespace rapt::gpu::decode {

template <class C>
class MathWarp {
 public:
  __device__ MathWarp(const AttentionParams& params, char* memory, int warp)
      : params_(params),
        control_(*reinterpret_cast<Control*>(memory)),
        lookup_(control_.scheduler.assignment.lookup),
        results_(reinterpret_cast<float*>(memory + kControlBytes)),
        stages_(ptx::shared_address(memory + C::layout().stages_offset(params.math_warps))),
        warp_(warp),
        threads_{static_cast<int>(ptx::thread_index()), params.math_warps * kWarpSize} {}

  __device__ __forceinline__ void run(uint32_t key_note, bool has_chores) {
    const core::WorkItem* item = &control_.scheduler.walk.item;
    WarpKeys<C> keys(params_, lookup_);
    WarpAttention<C> attention;
    Lead lead{item};
    prefetch_noted_key(params_, key_note);
    ptx::griddepcontrol_wait();
    lead.begin = uniform(item->keys.begin);
    keys.turn_to(*item, own_key(lead.begin));
    if (!C::kHasLists) keys.look_up(*item, own_key(lead.begin), round_keys());
    ptx::keep_order();  // the way to the queries is found while the page ids come
    attention.request_queries(params_, *item, first_row(*item), own_queries());
    if (has_chores) wait_for_new_rows(params_);
    if (C::kHasLists) keys.look_up(*item, own_key(lead.begin), round_keys());  // it waits for the first entries
#pragma unroll 1
    for (int number = 0;; ++number) {
      control_.tracer.begin(params_, keeps_trace(), *item);
      attend(*item, number > 0, lead, keys, attention);
      item = next_item(*item, number);
      if (item == nullptr) ptx::griddepcontrol_launch_dependents();
      if (item == nullptr && has_chores) allow_prefetch(params_, warp_);
      if (!C::kHasOneItem) threads_.sync();  // the results of the item before have been read, and so have the stages
      attention.store(results_ + warp_ * kWarpRows * kRowFloats);
      if (item != nullptr) attention.request_queries(params_, *item, first_row(*item), own_queries());
      complete(number);
      if (item == nullptr) return;
    }
  }

 private:
  static constexpr int kStageBytes = C::layout().stage_bytes();
  static constexpr int kRowFloats = partial_row_floats(C::kVDim), kSlotFloats = C::layout().slot_floats();

  // The round whose keys are requested next. It passes from item to item ahead of the arithmetic, so that memory stays
  // busy between them. An item has one round at least.
  struct Lead {
    const core::WorkItem* item;  // null after the last
    int begin;
    int number = 0;  // of the item
    int parity = 0;  // of the stage that it fills
  };

  static __device__ __forceinline__ int log2_team_size(const core::WorkItem& item) {
    const int rows = item.rows();
    return (rows > kWarpRows) + (rows > 2 * kWarpRows);
  }

  // A round is a KV block for each warp.
  __device__ __forceinline__ int round_keys() const { return params_.math_warps * C::kKvBlockKeys; }
  __device__ __forceinline__ uint32_t stage(int warp, int parity) const {
    return stages_ + (warp * kStagesPerWarp + parity) * kStageBytes;
  }

  __device__ __forceinline__ uint32_t own_queries() const {
    return stages_ - (warp_ + 1) * kWarpRows * C::layout().query_pitch();
  }

  __device__ __forceinline__ bool keeps_trace() const { return !C::kIsPlain && threads_.index == 0; }

  __device__ __forceinline__ int own_key(int round_begin) const { return round_begin + warp_ * C::kKvBlockKeys; }
  __device__ __forceinline__ int first_row(const core::WorkItem& item) const {
    return (warp_ & ((1 << log2_team_size(item)) - 1)) * kWarpRows;
  }

  __device__ __forceinline__ const core::WorkItem* next_item(const core::WorkItem& item, int number) const {
    if (C::kHasOneItem || uniform(item.is_final) != 0) return nullptr;
    // While memory is busy, the scheduler's cold code takes longer than a short item. It must trim a list, though.
    if (!C::kHasLists && number == 0 && uniform(control_.second.follows(params_, control_.scheduler)) != 0)
      return &control_.second.walk.item;
    const Job& next = control_.jobs.wait_for(number + 1);
    return uniform(next.is_end()) != 0 || ptx::timed_out() ? nullptr : &next.item;
  }

  // And then the page id of the round after.
  __device__ __forceinline__ void request_keys(Lead& lead, WarpKeys<C>& keys) const {
    const int end = uniform(lead.item->keys.end);
    const bool has_keys = own_key(lead.begin) < end;
    if (has_keys) copy_keys<C>(params_, keys, *lead.item, own_key(lead.begin), stage(warp_, lead.parity));
    if constexpr (C::kHasLists) {
      const uint32_t listed = __ballot_sync(kAllLanes, keys.has_key(*lead.item, 0));
      if (lane_index() == 0) control_.listed[warp_][lead.parity] = listed;
    }
    lead.begin += round_keys();
    if (!C::kHasOneItem && lead.begin >= end) {
      lead.item = next_item(*lead.item, lead.number++);
      if (lead.item == nullptr) return;
      lead.begin = uniform(lead.item->keys.begin);
      keys.turn_to(*lead.item, own_key(lead.begin));
    }
    keys.look_up(*lead.item, own_key(lead.begin), round_keys());
  }

  // Without `has_keys_on_way`, a round before the first only requests them. A call so begins in the loop's own copy of
  // that code, and need not jump over a second one.
  __device__ __forceinline__ void attend(const core::WorkItem& item, bool has_keys_on_way, Lead& lead,
                                         WarpKeys<C>& keys, WarpAttention<C>& attention) const {
    const int end = uniform(item.keys.end), team_size = 1 << uniform(log2_team_size(item));
    const int first_warp = warp_ & -team_size;
    attention.wait_for_scales();
#pragma unroll 1
    for (int begin = uniform(item.keys.begin), is_first = true;; is_first = false) {
      if (has_keys_on_way || !is_first) ptx::cp_async_wait_all();
      ptx::bar_sync(kDecodeTeam + first_warp, team_size * kWarpSize);
      if (C::kHasOneItem || lead.item != nullptr) request_keys(lead, keys);
      lead.parity ^= 1;
      if (is_first) {
        // No sooner, or the copies of keys would wait for the queries, and for this code.
        ptx::cp_async_commit_and_wait<1>();
        __syncwarp();
        attention.start(params_, lookup_, item, first_row(item), own_queries());
        if (!has_keys_on_way) continue;
      }
#pragma unroll 1
      for (int owner = first_warp; owner < first_warp + team_size && begin + owner * C::kKvBlockKeys < end; ++owner) {
        const uint32_t listed = C::kHasLists ? uniform(control_.listed[owner][lead.parity]) : ~0U;
        if (listed != 0)
          attention.attend(params_, lookup_, item, stage(owner, lead.parity), begin + owner * C::kKvBlockKeys, listed);
      }
      if ((begin += round_keys()) >= end) return;
    }
  }

  // Combines the warps' results. Those of a split unit go to scratch.
  __device__ __forceinline__ void complete(int number) const {
    const Job& job = control_.jobs.wait_for(number);
    const core::WorkItem& item = job.item;
    const uint32_t row_vectors = (C::kIsPlain ? C::kVDim : params_.problem.dims.v_dim) / 4;
    const uint32_t vectors = uniform(item.rows()) * row_vectors;
    const int splits = uniform(item.splits);
    float* own_slot = params_.partials.slots + item.partial_slot(item.split) * kSlotFloats;
    // A bit for each warp that has the first block of rows: every one, every second or every fourth.
    const uint32_t warps = (0x1155FF >> 8 * log2_team_size(item)) & ((1 << params_.math_warps) - 1);
    threads_.sync();
#pragma unroll 1
    for (uint32_t vector = threads_.index; vector < vectors; vector += threads_.count) {
      const uint32_t row = vector / row_vectors, channel = vector % row_vectors * 4;
      FloatVector sum;
      add_batch<C::layout().most_math_warps()>(
          sum, warps,
          FloatRows{results_ + row * kRowFloats, kWarpRows * kRowFloats, C::kVDim, static_cast<int>(channel)});
      if (splits == 1) {
        job.rows[row].store<C::kIsPlain>(params_, channel, sum);
      } else {
        store_vector(own_slot + row * kRowFloats, C::kVDim, channel, sum);
      }
    }
    if (splits > 1) Combine<C>(params_, control_, job, row_vectors, warp_).run(threads_, keeps_trace());
    control_.tracer.end(params_, keeps_trace());
    if (!C::kHasOneItem) control_.jobs.release(number, lane_index() == 0);
  }

  const AttentionParams& params_;
  Control& control_;
  const core::Lookup& lookup_;
  float* results_;
  uint32_t stages_;
  int warp_;
  Threads<kDecodeMath> threads_;
};

template <class C, bool kMovesRegisters, bool kHasChores>
__device__ __forceinline__ void run_math(const AttentionParams& params, char* memory, int warp, uint32_t key_note) {
  if constexpr (kMovesRegisters) ptx::setmaxnreg_inc<C::kVDim == 64 ? 152 : (C::kVDim == 128 ? 168 : 232)>();
  if (uniform(reinterpret_cast<Control*>(memory)->scheduler.has_first_item))
    MathWarp<C>(params, memory, warp).run(key_note, kHasChores);
  report_any_time_out(params.fault_slot);
}

// By the whole block. Unless the program `kIsAlone` in its kernel, it has no `chores`, and the block is the prefill
// program's: it may have more warps, and the math warps, which then are whole warpgroups, take from the other two what
// registers they lack.
template <DType kCache, int kDim, int kVDim, bool kIsAlone = false, Sparsity kSparsity = Sparsity::kDense>
__device__ __forceinline__ void run(const AttentionParams& params, int worker, char* memory,
                                    const ChoreParams* chores = nullptr) {
  constexpr bool kMovesRegisters = !kIsAlone && (kVDim != 128 || core::is_fp8(kCache));
  constexpr int kUsualThreads = Layout{kDim, kVDim}.most_usual_threads();
  using Group = std::conditional_t<kIsAlone, LeadingStarters<kUsualThreads>, Starters<0>>;
  Control& control = *reinterpret_cast<Control*>(memory);
  const int warp = uniform(ptx::thread_index() / kWarpSize);
  const SchedulerState& scheduler = control.scheduler;
  const uint32_t key_note = fetch_key_note(params.key_notes, ptx::thread_index());
  const auto while_plan_comes = [&] {
    if (kIsAlone) prefetch_code();
    if (warp == params.math_warps) init(params, control, worker);
    if (!kIsAlone || warp * kWarpSize < kUsualThreads) return;
    store_new_rows<kCache>(params, chores->new_rows, ptx::thread_index() - kUsualThreads);
    if (ptx::thread_index() == kUsualThreads) prefetch_early(params, chores->prefetch);
    ptx::exit();
  };
  start_block<Group, kMostBlocksPerSm, kIsAlone>(
      params, worker, *reinterpret_cast<PlanningSpace*>(memory + kControlBytes), control.scheduler, while_plan_comes);
  const auto in_form = [&]<Form kForm>() {
    run_math<Config<kCache, kDim, kVDim, kForm, kSparsity>, kMovesRegisters, kIsAlone>(params, memory, warp, key_note);
  };
  const bool is_plain = params.is_plain & (scheduler.assignment.lookup.mask == nullptr),
             does_math = warp < params.math_warps;
  if (kIsAlone && uniform(does_math & is_plain & scheduler.walk.item.is_final) != 0)
    return in_form.template operator()<Form::kOneItem>();
  if (uniform(does_math & is_plain) != 0) return in_form.template operator()<Form::kPlain>();
  if (does_math) return in_form.template operator()<Form::kAny>();
  if constexpr (kMovesRegisters) ptx::setmaxnreg_dec<kVDim == 64 ? 104 : (kVDim == 128 ? 88 : 136)>();
  if (warp != params.math_warps) return;
  run_scheduler<kSparsity != Sparsity::kDense>(params, memory, worker);
  if (kIsAlone && params.prefetches) prefetch_what_follows(chores->prefetch, scheduler.has_first_item);
}

template <DType kType, int kDim, int kVDim, DType kCache, Sparsity kSparsity>
__global__ void __launch_bounds__((Layout{kDim, kVDim}.most_usual_threads()) + kStoringThreads, 1)
    kernel(const __grid_constant__ AttentionParams params, const __grid_constant__ ChoreParams chores) {
  static_assert(kVDim <= kDim && (kType == kCache || core::is_fp8(kCache)));
  extern __shared__ __align__(128) char memory[];
  run<kCache, kDim, kVDim, true, kSparsity>(params, blockIdx.x, memory, &chores);
}

}  // namespace rapt::gpu::decode
