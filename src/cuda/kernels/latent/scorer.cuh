// The latent kernel's score warpgroup: from Q and K to probabilities in shared memory, and the factors for the output.
#pragma once

#include "cuda/kernels/latent/partial.cuh"
#include "cuda/parts/arrival.cuh"
#include "cuda/parts/tile/accumulators.cuh"
#include "cuda/parts/tile/softmax.cuh"

namespace rapt::gpu::latent {

template <DType kQueryType, bool kHasOwnValues, bool kIsSimple>
class Scorer {
 public:
  static constexpr DType kType = kQueryType;
  static constexpr int kStepKeys = latent::kStepKeys;

  __device__ __forceinline__ Scorer(const AttentionParams& params, const TensorMaps& maps, Shared& shared)
      : params_(params), maps_(maps), shared_(shared) {}

  __device__ __forceinline__ void run() {
    shared_.jobs.for_each([&](const Job& job) {
      shared_.tracer.begin(params_, Place::own().thread == 0, job.item);
      Softmax softmax(params_, shared_.assignment.lookup, job);
      if (uniform(job.steps()) > 0) {
        Queries q;
        request_queries(q, job);
        receive_queries(q);
        const int steps = uniform(job.steps()), mapped_steps = uniform(count_mapped_steps(maps_, job));
        look_ahead();

#pragma unroll 1
        for (int index = 0; index < steps; ++index) step(job, softmax, q, index, index < mapped_steps);
        if (!kHasOwnValues) hand_over(kRight, previous_tail());
      }
      finish(job, softmax);
      if (params_.tiling.most_chunks > 0) finish_chunk(job);
      shared_.tracer.end(params_, Place::own().thread == 0);
    });
  }

 private:
  using Softmax = tile::Softmax<Scorer, kIsSimple>;
  using Scores = float[kStepKeys / 2];
  using Probabilities = uint32_t[kStepKeys / 4];
  using Queries = uint32_t[kHalfChannels / 4];
  static constexpr int kHalfVectors = kHalfChannels / 8;
  static constexpr int kPanelProducts = kPanelChannels / 16;
  static constexpr int kHalfProducts = kHalfPanels * kPanelProducts;

  static __device__ constexpr uint32_t product_offset(int j) {
    return j / kPanelProducts * kPanelBytes + j % kPanelProducts * 32;
  }

  __device__ int previous_tail() const { return tail_ == 0 ? kTailSlots - 1 : tail_ - 1; }

  __device__ void hand_over(Half half, int tail, bool has_step = true) const {
    shared_.has_probabilities[half][tail].arrive_if(ptx::is_elected_lane() & has_step);
  }

  // A row's four lanes take turns on its vectors. Rows and channels that the job lacks become zeros.
  __device__ __forceinline__ void request_queries(Queries& q, const Job& job) const {
    const core::Problem& problem = ptx::unhoisted(params_).problem;
    const Place place = Place::own();
    const int c = place.thread % 4;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int row = place.first_row + 8 * r;
      const bool has_row = row < job.item.rows();
      const RowIndex index = job.row(params_.tiling, has_row ? row : 0);
      const auto* main = reinterpret_cast<const uint4*>(index.in(problem.q, job.item)) + c;
      const auto* tail = reinterpret_cast<const uint4*>(index.in(problem.q_tail, job.item)) + c;
      const int main_vectors = has_row ? (problem.main_dim >> 3) - c : 0;
      const int tail_vectors = has_row ? ((problem.dims.head_dim - problem.main_dim) >> 3) - c : 0;
      const uint32_t to = ptx::shared_address(shared_.tiles.q_right) + row * kPanelRowBytes + 16 * (c ^ row % 8);
#pragma unroll
      for (int vector = 0; vector < kHalfVectors; vector += 4) {
        const uint4 x = vector < main_vectors ? __ldcg(main + vector) : uint4{};
        uint32_t* own = q + 2 * vector + r;
        own[0] = x.x, own[2] = x.y, own[4] = x.z, own[6] = x.w;
      }
#pragma unroll
      for (int vector = 0; vector < kHalfVectors + kTailChannels / 8; vector += 4) {
        const bool is_tail = vector >= kHalfVectors;
        ptx::copy_16((to ^ vector % 8 * 16) + vector / 8 * kPanelBytes,
                     is_tail ? tail + (vector - kHalfVectors) : main + (kHalfVectors + vector),
                     is_tail ? vector - kHalfVectors < tail_vectors : kHalfVectors + vector < main_vectors);
      }
    }
  }

  __device__ __forceinline__ void receive_queries(Queries& q) const {
#pragma unroll
    for (int nth = 0; nth < kHalfVectors / 2; ++nth) {
      uint32_t* own = q + nth / 2 * 8 + nth % 2;
      uint32_t pairs[] = {own[0], own[2], own[4], own[6]};
      transpose_in_quad(pairs);
      own[0] = pairs[0], own[2] = pairs[1], own[4] = pairs[2], own[6] = pairs[3];
    }
    ptx::pin(q);
    ptx::wait_for_copies();
    ptx::fence_async_proxy();
    ptx::sync_threads(kLatentScores, kGroupThreads);
  }

  // Slots past a request's last key may hold NaN, which a probability of zero would not hide.
  __device__ void clear_values(const Job& job, int index, int left, int right) const {
    const Segment& segment = job.segment_of(index);
    const int keys = segment.end - segment.key_of_step_0 - index * kStepKeys;
    if (keys >= kStepKeys) return;
    ptx::sync_threads(kLatentScores, kGroupThreads);
#pragma unroll 1
    for (int chunk = keys * 8 + Place::own().thread; chunk < kStepKeys * 8; chunk += kGroupThreads) {
#pragma unroll
      for (int panel = 0; panel < 2 * kHalfPanels; ++panel) {
        char* half = shared_.tiles.halves[panel < kHalfPanels ? left : right];
        reinterpret_cast<uint4*>(half + panel % kHalfPanels * kPanelBytes)[chunk] = {};
      }
    }
  }

  __device__ void look_ahead() {
    RingPosition right = next_half_;
    right.advance(1, kHalfSlots);
    is_next_full_[kLeft] = shared_.halves.is_full(next_half_), is_next_full_[kRight] = shared_.halves.is_full(right);
  }

  // The scorer sets the pace, and shared memory is so busy that each trip there costs a hundred clocks or more. So all
  // that can be is done while products are in flight.
  __device__ __forceinline__ void step(const Job& job, Softmax& softmax, Queries& q, int index, bool is_mapped) {
    Tiles& tiles = shared_.tiles;
    // The term that differs by lane is 0 in the one that counts. ptxas drops a shuffle that it can see through, and
    // then moves every descriptor into uniform registers by itself.
    const uint32_t lane = lane_index();
    const ptx::Operand first = operand(&tiles, 16 * lane);
    const int slots = uniform(next_half_.stage + (tail_ << 8) + lane);
    const int left = slots & 0xFF, right = left + 1 == kHalfSlots ? 0 : left + 1;
    const auto at = [&](uint32_t offset, uint32_t slot, uint32_t bytes) {
      return ptx::Operand{first.low + offset / 16 + slot * (bytes / 16)};
    };
    const ptx::Operand k_left = at(0, left, sizeof tiles.halves[0]), k_right = at(0, right, sizeof tiles.halves[0]);
    const ptx::Operand k_tail = at(offsetof(Tiles, tails), slots >> 8, kPanelBytes);
    const ptx::Operand q_right = first + offsetof(Tiles, q_right), q_tail = first + offsetof(Tiles, q_tail);
    const auto wait_for_keys = [&](bool are_there) {
      const RingPosition slot = take<kHalfSlots>(next_half_);
      if (!are_there) shared_.halves.wait_until_full(slot);
      if (!is_mapped) ptx::fence_async_proxy();
      ptx::wgmma_fence();
    };
    Scores s;

    wait_for_keys(is_next_full_[kLeft]);
    ptx::wgmma_scores<kType, false>(s, q_tail, k_tail);
#pragma unroll
    for (int j = 1; j < kPanelProducts; ++j)
      ptx::wgmma_scores<kType>(s, q_tail + product_offset(j), k_tail + product_offset(j));
#pragma unroll
    for (int j = 0; j < kHalfProducts; ++j) ptx::wgmma_scores<kType>(s, q + 4 * j, k_left + product_offset(j));
    ptx::wgmma_commit();
    wait_for_keys(is_next_full_[kRight]);
#pragma unroll
    for (int j = 0; j < kHalfProducts; ++j) {
      // Held back until now, so that the tensor cores have work during this step's softmax.
      if (!kHasOwnValues && j == kHalfProducts / 2) hand_over(kRight, previous_tail(), index > 0);
      ptx::wgmma_scores<kType>(s, q_right + product_offset(j), k_right + product_offset(j));
    }
    ptx::wgmma_commit();
    if (kHasOwnValues) next_half_.advance(2, kHalfSlots);
    look_ahead();
    ptx::wgmma_wait<1>();
    ptx::sync_threads(kLatentScores, kGroupThreads);  // every warp has read the tail, whose place P takes
    softmax.prepare(index);
    const int thread = Place::own().thread;
    const uint32_t own_p = fragment_address(tiles.tails[tail_], thread);
    ptx::wgmma_wait<0>();
    ptx::pin(s);
    ptx::pin(q);

    if constexpr (kHasOwnValues) {
      if (ptx::is_elected_lane()) shared_.halves.release({left}), shared_.halves.release({right});
    } else if (__builtin_expect(!softmax.is_plain(index), false)) {
      clear_values(job, index, left, right);
    }
    Probabilities p;
    float2 factors = {1, 1};
    softmax.apply_rules(s, index);
    softmax.step(p, s, index == 0, [&](const float(&by)[2]) { factors.x *= by[0], factors.y *= by[1]; });
#pragma unroll
    for (int j = 0; j < kStepKeys / 16; ++j) ptx::store_matrices(own_p ^ j * 32, p + 4 * j);
    if (thread % 4 == 0) shared_.step_factors[tail_][thread / 4] = factors;
    __syncwarp();
    hand_over(kLeft, tail_);
    if (kHasOwnValues) hand_over(kRight, tail_);  // the loaders set the pace, and need the slot
    tail_ = tail_ + 1 == kTailSlots ? 0 : tail_ + 1;
  }

  __device__ __forceinline__ void finish(const Job& job, const Softmax& softmax) {
    const core::Problem& problem = ptx::unhoisted(params_).problem;
    const core::Item& item = job.item;
    const Place place = Place::own();
    const core::SoftmaxState states[] = {softmax.final_state(0), softmax.final_state(1)};
    const int row = place.first_row + place.thread % 2 * 8;
    const core::SoftmaxState state = place.thread % 2 == 0 ? states[0] : states[1];
    float factor = state.normaliser();
    uint4* to = nullptr;
    if (place.thread % 4 < 2 && row < item.rows()) {
      if (item.pieces > 1) {
        const Partial partial = Partial::of(params_, item, item.piece);
        partial.states()[row] = state;
        factor /= partial_unit(problem, item);
        to = partial.vectors + row * kRowVectors;
      } else {
        const RowIndex index = job.row(params_.tiling, row);
        const core::RowResult result = core::finish_row(problem, item.request, index.token, index.head, state);
        if (problem.out.lse != nullptr) problem.out.lse_at(item.request.q_begin + index.token, index.head) = result.lse;
        factor = result.factor;
        to = reinterpret_cast<uint4*>(index.in(problem.out.rows, item));
      }
    }
    const RingCounter<1> ending{shared_.jobs.number_of(job)};
    shared_.endings.wait_until_empty(ending);
    if (place.thread % 4 < 2)
      shared_.destinations[row] = to,
      shared_.final_factors[row] = job.steps() > 0 ? factor * softmax.output_unit() : factor;
    __syncwarp();
    if (ptx::is_elected_lane()) shared_.endings.publish(ending);
  }

  __device__ __forceinline__ void finish_chunk(const Job& job) {
    const AttentionParams& params = ptx::unhoisted(params_);
    const core::Item& item = job.item;
    const int thread = Place::own().thread;
    if (item.pieces == 1 || item.arrivals == 0) return;
    shared_.endings.wait_until_empty(RingCounter<1>{shared_.jobs.number_of(job) + 1});
    if (!completes_unit(item, params.partials.arrivals + item.first_worker, kLatentScores, kGroupThreads, thread == 0))
      return;
    shared_.tracer.begin(params, thread == 0, core::Event::kReduction);
    merge_chunks<kType>(params, item, thread);
    ptx::sync_threads(kLatentScores, kGroupThreads);  // the next unit may have the same slots
  }

  const AttentionParams& params_;
  const TensorMaps& maps_;
  Shared& shared_;
  RingPosition next_half_{};
  bool is_next_full_[2] = {};
  int tail_ = 0;
};

}  // namespace rapt::gpu::latent
