// The latent kernel's score warpgroup: from Q and K to probabilities in shared memory, and the factors for the output.
#pragma once

#include "cuda/common/accumulators.cuh"
#include "cuda/common/chunks.cuh"
#include "cuda/common/softmax.cuh"
#include "cuda/kernels/latent/queries.cuh"
#include "cuda/kernels/latent/shared.cuh"

namespace rapt::gpu::latent {

template <class C, bool kIsSimple>
class Scorer {
 public:
  __device__ __forceinline__ Scorer(const AttentionParams& params, const TensorMaps& maps, Shared<C>& shared)
      : params_(params), maps_(maps), shared_(shared) {}

  __device__ __forceinline__ void run() {
    shared_.jobs.for_each([&](const Job& job) {
      shared_.tracer.begin(params_, !kIsSimple && Place::own().thread == 0, job.item);
      Softmax softmax(params_, shared_.scheduler.assignment.lookup, job);
      if (uniform(job.steps()) > 0) {
        Queries q;
        if constexpr (C::kSwapsScores) {
          softmax.take_query_units(prepare_queries(job));
        } else {
          receive_queries(job, q);
        }
        softmax.start();
        const int steps = uniform(job.steps()), mapped_steps = uniform(count_mapped_steps(maps_, job));
        const int rows = C::kSwapsScores ? uniform(job.outline.rows) : kRows;
        look_ahead();
#pragma unroll 1
        for (int index = 0; index < steps; ++index) {
          Scores s;
          const auto prepare = [&] {
            softmax.prepare(index);
            if (C::kHasLists && kIsSimple) listed_ = read_listed();
          };
          if constexpr (C::kSwapsScores) {
            multiply_swapped(s, rows, index > 0, prepare);
          } else if constexpr (C::kHasFp8Queries) {
            multiply_fp8(s, q, index > 0, !C::kHasLists && index < mapped_steps, prepare);
          } else {
            // Whoever unpacks records fences them.
            multiply(s, q, index > 0, C::kHasLists ? C::kIsPacked : index < mapped_steps, prepare);
          }
          weigh(job, softmax, s, index);
        }
        hand_over_held(true);
        shared_.queries.release_if(ptx::elect_sync(), query_stage(job));
      }
      finish(job, softmax);
      if (!C::kHasLists && params_.tiling.has_chunks() && !job.outline.is_whole) fold_chunk(job, softmax);
      shared_.tracer.end(params_, !kIsSimple && Place::own().thread == 0);
    });
  }

 private:
  using Softmax = tile::Softmax<C, kIsSimple>;
  using Scores = float[kKvBlockKeys / 2];
  using Probabilities = uint32_t[kKvBlockKeys / 4];
  static constexpr int kHalfSlots = C::kHalfSlots, kTailSlots = C::kTailSlots;
  static constexpr int kHalfProducts = C::kPanels * kPanelProducts;
  using Queries = uint32_t[4 * kHalfProducts];
  // Halves of the output that wait for the next step's scores, so that the tensor cores have work during its softmax.
  // With V apart the loaders set the pace, and need the slots.
  static constexpr int kHeldHalves = C::kHasOwnValues ? 0 : (C::kHasFp8Cache ? 2 : 1);

  static __device__ constexpr uint32_t offset(int product) { return product_offset(product, kPanelBytes); }

  __device__ int next_tail() const { return tail_ + 1 == kTailSlots ? 0 : tail_ + 1; }
  __device__ int previous_tail() const { return tail_ == 0 ? kTailSlots - 1 : tail_ - 1; }

  __device__ uint2 read_listed() const { return *reinterpret_cast<const uint2*>(shared_.listed[tail_]); }

  __device__ void hand_over(Half half, int tail, bool has_step = true) const {
    shared_.has_probabilities[half][tail].arrive_if(ptx::elect_sync() & has_step);
  }

  __device__ void hand_over_held(bool has_step) const {
#pragma unroll
    for (int half = 2 - kHeldHalves; half <= kRight; ++half)
      hand_over(static_cast<Half>(half), previous_tail(), has_step);
  }

  // Returns the units of the thread's rows.
  __device__ __forceinline__ float2 prepare_queries(const Job& job) const {
    const Place place = Place::own();
    const int rows = uniform(job.outline.rows);
    float* units = shared_.policy.query_units;
    shared_.queries.wait_until_full(query_stage(job));
    convert_queries<C::kQPanels + 1>(shared_.tiles.q_rest[0], rows, params_.problem.dims.dtype == DType::kBFloat16,
                                     units, place.thread);
    ptx::fence_proxy_async();
    ptx::bar_sync(kLatentScores, kGroupThreads);
    const auto unit = [&](int row) { return row < rows ? units[row] : 0; };
    return {unit(place.first_row), unit(place.first_row + 8)};
  }

  __device__ __forceinline__ void receive_queries(const Job& job, Queries& q) {
    const PipelineState slot = take<kHalfSlots>(next_half_);
    const uint32_t thread = Place::own().thread;
    // Past the box, the slot holds old keys: see clear_queries.
    const uint32_t row = min(thread / kWarpSize * 16 + thread % 16, params_.tiling.tile_rows() - 1);
    const uint32_t own = fragment_address(shared_.tiles.halves[slot.stage], row, thread);
    shared_.halves.wait_until_full(slot);
    load_fragments(q, own, kPanelBytes);
    __syncwarp();
    shared_.halves.release_if(ptx::elect_sync(), slot);
    shared_.queries.wait_until_full(query_stage(job));
  }

  // Of the step that has been multiplied last.
  __device__ int present_slot(Half half) const {
    const int slot = next_half_.stage + half - (C::kHasOwnValues ? 4 : 2);
    return slot < 0 ? slot + kHalfSlots : slot;
  }

  // Slots past a request's last key may hold NaN, which a probability of zero would not hide.
  __device__ void clear_values(const Job& job, int index) const {
    const Segment& segment = job.segment_of(index);
    const int keys = segment.end - segment.key_of_step_0 - index * kKvBlockKeys;
    if (keys >= kKvBlockKeys) return;
    ptx::bar_sync(kLatentScores, kGroupThreads);
#pragma unroll 1
    for (int chunk = keys * 8 + Place::own().thread; chunk < kKvBlockKeys * 8; chunk += kGroupThreads) {
#pragma unroll
      for (int panel = 0; panel < 2 * C::kPanels; ++panel) {
        char* half = shared_.tiles.halves[present_slot(panel < C::kPanels ? kLeft : kRight)];
        reinterpret_cast<uint4*>(half + panel % C::kPanels * kPanelBytes)[chunk] = {};
      }
    }
  }

  __device__ void look_ahead() {
    PipelineState right = next_half_;
    right.advance(1, kHalfSlots);
    is_next_full_[kLeft] = shared_.halves.is_full(next_half_), is_next_full_[kRight] = shared_.halves.is_full(right);
  }

  struct Operands {
    ptx::Operand first;
    ptx::Operand k_left;
    ptx::Operand k_right;
    ptx::Operand k_tail;
  };

  __device__ __forceinline__ Operands next_operands() const {
    // The term that differs by lane is 0 in the one that counts. ptxas drops a shuffle that it can see through, and
    // then moves every descriptor into uniform registers by itself.
    const uint32_t lane = lane_index();
    const ptx::Operand first = operand(&shared_.tiles, 16 * lane);
    const int slots = uniform(next_half_.stage + (tail_ << 8) + lane);
    const int left = slots & 0xFF, right = left + 1 == kHalfSlots ? 0 : left + 1;
    const auto at = [&](uint32_t offset, uint32_t slot, uint32_t bytes) {
      return ptx::Operand{first.low + offset / 16 + slot * (bytes / 16)};
    };
    constexpr uint32_t kHalfBytes = C::kPanels * kPanelBytes;
    return {first, at(0, left, kHalfBytes), at(0, right, kHalfBytes),
            at(offsetof(Tiles<C>, tails), slots >> 8, kPanelBytes)};
  }

  __device__ __forceinline__ void wait_for_keys(Half half, bool is_mapped) {
    const PipelineState slot = take<kHalfSlots>(next_half_);
    if (__builtin_expect(!(is_next_full_[half] & is_mapped), false)) {
      shared_.halves.wait_until_full(slot);
      if (!is_mapped) ptx::fence_proxy_async();
    }
    ptx::wgmma_fence();
  }

  // The scorer sets the pace, and shared memory is so busy that each trip there costs a hundred clocks or more. So all
  // that can be is done while products are in flight.
  template <class Meanwhile>
  __device__ __forceinline__ void multiply(Scores& s, Queries& q, bool has_previous, bool is_mapped,
                                           Meanwhile meanwhile) {
    const auto [first, k_left, k_right, k_tail] = next_operands();
    const ptx::Operand q_right = first + offsetof(Tiles<C>, q_rest), q_tail = q_right + C::kQPanels * kPanelBytes;
    wait_for_keys(kLeft, is_mapped);
    ptx::wgmma_scores<C::kType, false>(s, q_tail, k_tail);
#pragma unroll
    for (int j = 1; j < kPanelProducts; ++j) ptx::wgmma_scores<C::kType>(s, q_tail + offset(j), k_tail + offset(j));
#pragma unroll
    for (int j = 0; j < kHalfProducts; ++j) ptx::wgmma_scores<C::kType>(s, q + 4 * j, k_left + offset(j));
    ptx::wgmma_commit();
    wait_for_keys(kRight, is_mapped);
#pragma unroll
    for (int j = 0; j < kHalfProducts; ++j) {
      if (j == kHalfProducts / 2) hand_over_held(has_previous);
      ptx::wgmma_scores<C::kType>(s, q_right + offset(j), k_right + offset(j));
    }
    ptx::wgmma_commit();
    if (C::kHasOwnValues) next_half_.advance(2, kHalfSlots);
    look_ahead();
    ptx::wgmma_wait<1>();
    ptx::bar_sync(kLatentScores, kGroupThreads);  // every warp has read the tail, whose place P takes
    meanwhile();
    ptx::wgmma_wait<0>();
    ptx::pin(s);
    ptx::pin(q);
  }

  // An FP8 sum drops what is 2^13 times smaller than it. So the channels go in several short sums, which are added in
  // float32, and the tail, with the largest channels, is last.
  template <class Meanwhile>
  __device__ __forceinline__ void multiply_fp8(Scores& s, Queries& q, bool has_previous, bool is_mapped,
                                               Meanwhile meanwhile) {
    constexpr int kProducts = 2 * kHalfProducts + kPanelProducts / 2, kSums = 4;  // ptxas finds no registers for more
    constexpr int kLastSumBegin = (kSums - 1) * kProducts / kSums;
    const auto [first, k_left, k_right, k_tail] = next_operands();
    const ptx::Operand q_rest = first + offsetof(Tiles<C>, q_rest);
    Scores later;
    const auto add_later = [&] {
      ptx::wgmma_wait<0>();
      ptx::pin(s), ptx::pin(later);
#pragma unroll
      for (int i = 0; i < kKvBlockKeys / 2; ++i) s[i] += later[i];
      ptx::pin(s);
      ptx::keep_order();  // or ptxas would need a third set of registers
    };
    wait_for_keys(kLeft, is_mapped);
#pragma unroll
    for (int j = 0; j < kProducts; ++j) {
      const int sum = (j * kSums + kSums - 1) / kProducts, rest = j - kHalfProducts;
      const bool begins_sum = j == sum * kProducts / kSums;
      if (j == kHalfProducts) ptx::wgmma_commit(), wait_for_keys(kRight, is_mapped);
      if (j == kLastSumBegin) hand_over_held(has_previous);  // any sooner, the outputs would hold up the waits below
      if (begins_sum && sum > 1) ptx::wgmma_commit(), add_later(), ptx::wgmma_fence();
      const auto issue = [&](auto q_part, ptx::Operand k) {
        Scores& to = sum == 0 ? s : later;
        begins_sum ? ptx::wgmma_e4m3_scores<false>(to, q_part, k) : ptx::wgmma_e4m3_scores<true>(to, q_part, k);
      };
      if (rest < 0) {
        issue(q + 4 * j, k_left + offset(j));
      } else {
        issue(q_rest + offset(rest),
              rest < kHalfProducts ? k_right + offset(rest) : k_tail + offset(rest - kHalfProducts));
      }
    }
    ptx::wgmma_commit();
    look_ahead();
    add_later();
    ptx::pin(q);
    meanwhile();
    ptx::bar_sync(kLatentScores, kGroupThreads);  // every warp has read the tail, whose place P takes
  }

  template <class Meanwhile>
  __device__ __forceinline__ void multiply_swapped(Scores& s, int rows, bool has_previous, Meanwhile meanwhile) {
    constexpr int kTailProducts = kTailChannels / 16, kProducts = kMainChannels / 16 + kTailProducts;
    const uint32_t thread = Place::own().thread;
    const ptx::Operand q = operand(shared_.tiles.q_rest, 16 * lane_index());  // see next_operands
    const PipelineState slots[] = {take<kHalfSlots>(next_half_), take<kHalfSlots>(next_half_)};
    if (C::kHasOwnValues) next_half_.advance(2, kHalfSlots);
    const uint32_t own[] = {fragment_address(shared_.tiles.halves[slots[kLeft].stage], thread),
                            fragment_address(shared_.tiles.halves[slots[kRight].stage], thread),
                            fragment_address(shared_.tiles.tails[tail_], thread)};
    if (__builtin_expect(!(is_next_full_[kLeft] & is_next_full_[kRight]), false))
      shared_.halves.wait_until_full(slots[kLeft]), shared_.halves.wait_until_full(slots[kRight]);
    with_product_form<C>(params_.problem, rows, [&](auto type, auto columns) {
      auto& sums = first_columns<columns>(s);
      multiply_codes<type, kKeys, kProducts, kPanelProducts, 3>(
          [&](int pair) { return fragment_after(own[pair / kHalfProducts], pair % kHalfProducts, kPanelBytes); },
          [&](int j, const uint32_t* k) {
            if (j == kProducts - 2 * kPanelProducts) hand_over_held(has_previous);
            if (j == 0) return ptx::wgmma_scores<C::kType, false>(sums, k, q);
            ptx::wgmma_scores<C::kType>(sums, k, q + offset(j));
          });
      ptx::bar_sync(kLatentScores, kGroupThreads);  // every warp has read the scores of the step before
      ptx::wgmma_wait<0>();
      ptx::pin(sums);
#pragma unroll
      for (int i = decltype(columns)::value / 2; i < kRows / 2; ++i) s[i] = 0;
      shared_.policy.exchange.write(s, thread);
    });
    meanwhile();
    ptx::bar_sync(kLatentScores, kGroupThreads);
    shared_.policy.exchange.read(s, thread);
    look_ahead();  // any sooner, the next keys have often not landed
  }

  __device__ __forceinline__ void weigh(const Job& job, Softmax& softmax, Scores& s, int index) {
    if constexpr (C::kHasOwnValues) {
      if (ptx::elect_sync())
        shared_.halves.release({present_slot(kLeft)}), shared_.halves.release({present_slot(kRight)});
    } else if (!C::kHasLists && __builtin_expect(!softmax.is_plain(index), false)) {
      clear_values(job, index);
    }
    Probabilities p;
    float2 factors = {1, 1};
    softmax.apply_rules(s, index);
    if constexpr (C::kHasLists) {
      const uint2 listed = kIsSimple ? listed_ : read_listed();  // the other form has no registers to hold it
      if (__any_sync(kAllLanes, (listed.x & listed.y) != ~0U)) softmax.keep_only(s, listed);
    }
    softmax.step(p, s, index == 0, [&](const float(&by)[2]) { factors.x *= by[0], factors.y *= by[1]; });
    store(p, factors);
    publish();
  }

  __device__ __forceinline__ void store(const Probabilities& p, float2 factors) const {
    const uint32_t thread = threadIdx.x % kGroupThreads;
    const uint32_t own_p = fragment_address(shared_.tiles.tails[tail_], thread);
#pragma unroll
    for (int j = 0; j < kKvBlockKeys / 16; ++j) ptx::stmatrix(own_p ^ j * 32, p + 4 * j);
    if (thread % 4 == 0) shared_.step_factors[tail_][thread / 4] = factors;
  }

  __device__ __forceinline__ void publish() {
    __syncwarp();
#pragma unroll
    for (int half = kLeft; half < 2 - kHeldHalves; ++half) hand_over(static_cast<Half>(half), tail_);
    tail_ = next_tail();
  }

  __device__ __forceinline__ void finish(const Job& job, Softmax& softmax) {
    const core::Problem& problem = ptx::unhoisted(params_).problem;
    const core::WorkItem& item = job.item;
    const Place place = Place::own();
    const float settled[] = {C::kHasLists ? softmax.settle(0) : 1, C::kHasLists ? softmax.settle(1) : 1};
    const core::SoftmaxState states[] = {softmax.final_state(0), softmax.final_state(1)};
    const int row = place.first_row + place.thread % 2 * 8;
    const core::SoftmaxState state = place.thread % 2 == 0 ? states[0] : states[1];
    float factor = job.steps() > 0 ? softmax.output_unit() * (place.thread % 2 == 0 ? settled[0] : settled[1]) : 1;
    Ending::Row end{nullptr};
    if (!job.outline.is_whole) {
      end.state = state;
      if (params_.tiling.has_chunks() && job.has_one_source()) factor = 1;
    } else if (place.thread % 4 < 2 && row < item.rows()) {
      const RowIndex index = job.row(params_.tiling, row);
      factor *= finish_row<C::kHasLists>(problem, item, index, state, true);
      end.out = reinterpret_cast<uint4*>(index.in(problem.out.rows, item));
    }
    const PipelineCounter<1> ending{shared_.jobs.number_of(job)};
    shared_.endings.wait_until_empty(ending);
    if (place.thread % 4 < 2) {
      shared_.ending.rows[row] = end;
      shared_.ending.factors[row] = factor;
    }
    __syncwarp();
    if (ptx::elect_sync()) shared_.endings.publish(ending);
  }

  // The outputs store no later chunk until every warp has come to its end.
  __device__ __forceinline__ void fold_chunk(const Job& job, const Softmax& softmax) {
    const Threads<kLatentScores> scorers{Place::own().thread, kGroupThreads};
    shared_.endings.wait_until_empty(PipelineCounter<1>{shared_.jobs.number_of(job) + 1});
    ChunkFolder<kMainChannels, 4>(ptx::unhoisted(params_), job.item, kMainChannels,
                                  job.has_one_source() ? softmax.output_unit() : 1)
        .run(scorers, shared_.counters, shared_.tracer, !kIsSimple && scorers.index == 0);
  }

  const AttentionParams& params_;
  const TensorMaps& maps_;
  Shared<C>& shared_;
  PipelineState next_half_{};
  bool is_next_full_[2] = {};
  int tail_ = 0;
  uint2 listed_ = {};
};

}  // namespace rapt::gpu::latent
