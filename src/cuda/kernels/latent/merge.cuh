// The merge of a split unit. Its partial results are too large for one SM to read, so each piece's block merges one
// slice of the rows from all of them.
//
// Blocks therefore wait for each other, but not for long: one that is not resident may never come. If any has given up,
// the last to arrive merges every slice. A slice has the same bits whoever merges it.
#pragma once

#include "cuda/kernels/latent/partial.cuh"

namespace rapt::gpu::latent {

// How a slice is spread over the threads: with few vectors in it, several lanes share the pieces of each.
struct SliceShape {
  int vectors;
  int log2_sharers;

  static constexpr __host__ __device__ SliceShape of(int all_vectors, int pieces) {
    // Whole sectors of 32 bytes.
    SliceShape shape{static_cast<int>(2 * core::ceil_div<uint32_t>(all_vectors, 2 * pieces)), 0};
    while (shape.log2_sharers < 4 && shape.vectors << shape.log2_sharers <= kMathThreads / 2) ++shape.log2_sharers;
    return shape;
  }

  static constexpr bool always_fits() {
    for (int rows = 1; rows <= kRows; ++rows) {
      for (int pieces = 2; pieces <= kMaxPieces; ++pieces) {
        const SliceShape shape = of(rows * kRowVectors, pieces);
        const int rounds = core::ceil_div(shape.vectors, kMathThreads >> shape.log2_sharers);
        if (rounds * core::ceil_div(pieces, 1 << shape.log2_sharers) > MergeSpace::kCopies) return false;
      }
    }
    return true;
  }
};
static_assert(SliceShape::always_fits());

template <DType kType>
class Merger {
 public:
  __device__ Merger(const AttentionParams& params, Shared& shared)
      : params_(params), shared_(shared), threads_{Place::own().thread, kMathThreads} {}

  // After the block's last job.
  __device__ __forceinline__ void run() const {
    const int count = shared_.split_count;
    if (count == 0) return;
    threads_.sync();
    // A warp each, so that both arrivals are out before either wait.
    const bool counts = threads_.index % kWarpSize == 0 && threads_.index / kWarpSize < count;
    uint32_t* own_counter = counts ? counter_of(shared_.split_items[threads_.index / kWarpSize]) : nullptr;
    uint32_t seen = counts ? ptx::add_in_order(own_counter, kArrival) + kArrival : 0;
#pragma unroll 1
    for (int index = 0; index < count; ++index) {
      const core::Item& item = shared_.split_items[index];
      const auto is_own = [&] { return Place::own().thread == index * kWarpSize; };
      const uint32_t pieces = item.pieces;
      uint32_t before_leaving = 0;
      const Share share = share_of(item);
      // Nobody leaves before the last arrival, except by giving up.
      const bool inherits =
          ptx::sync_threads_or(kLatentMerge, kMathThreads, is_own() && arrivals(seen) == pieces && seen >= kDeparture);
      const int first = inherits ? 0 : item.piece, end = inherits ? item.pieces : item.piece + 1;
      if (is_own()) {
        // Blocks that started together end further apart the longer they ran.
        const long long now = clock64(), deadline = now + kPatienceClocks + (now - shared_.start_clock) / 4;
        while (arrivals(seen) < pieces && clock64() < deadline) {
          seen = ptx::load_in_order(own_counter);
        }
        if (arrivals(seen) == pieces) {
          before_leaving = atomicAdd(own_counter, kDeparture);
        } else {
          seen = before_leaving = ptx::add_in_order(own_counter, kDeparture);
        }
      }
      const bool is_complete = ptx::sync_threads_or(kLatentMerge, kMathThreads, is_own() && arrivals(seen) == pieces);
      shared_.tracer.begin(params_, threads_.index == 0, core::Event::kReduction);
#pragma unroll 1
      for (int slice = is_complete ? first : end; slice < end; ++slice) merge_slice(item, share, slice);
      shared_.tracer.end(params_, threads_.index == 0);
      if (is_own() && before_leaving / kDeparture == pieces - 1) *own_counter = 0;
    }
  }

 private:
  static constexpr uint32_t kArrival = 1;
  static constexpr uint32_t kDeparture = 1 << 16;
  static constexpr int kPatienceClocks = 50'000;

  static __device__ uint32_t arrivals(uint32_t counter) { return counter % kDeparture; }
  __device__ uint32_t* counter_of(const core::Item& item) const {
    return params_.partials.arrivals + item.first_worker;
  }

  // A thread's place in any slice of a unit.
  struct Share {
    SliceShape shape;
    int first_piece;
    int own_pieces;
    Partial first_partial;
    float unit;
  };

  __device__ __forceinline__ Share share_of(const core::Item& item) const {
    const SliceShape shape = SliceShape::of(item.rows() * kRowVectors, item.pieces);
    const int first_piece = lane_index() >> (5 - shape.log2_sharers);
    const int own_pieces = (item.pieces - first_piece + (1 << shape.log2_sharers) - 1) >> shape.log2_sharers;
    return {shape, first_piece, own_pieces, Partial::of(params_, item, first_piece),
            partial_unit(params_.problem, item)};
  }

  // Each thread copies all that it will add up into places of its own, so the slice takes one trip to L2.
  __device__ __forceinline__ void merge_slice(const core::Item& item, const Share& share, int slice) const {
    const auto& [shape, first_piece, own_pieces, first_partial, unit] = share;
    const uint32_t thread = threads_.index;
    const int end = min((slice + 1) * shape.vectors, item.rows() * kRowVectors);
    const int warp_vectors = kWarpSize >> shape.log2_sharers;
    const int warp_first = slice * shape.vectors + thread / kWarpSize * warp_vectors;
    const int own_offset = thread & (warp_vectors - 1);
    const int stride = kMathThreads >> shape.log2_sharers;
    const uint32_t piece_stride = item.slot_stride * (kPartialFloats / 4) << shape.log2_sharers;
    MergeSpace& space = shared_.merge;

    int copies = 0;
#pragma unroll 1
    for (int vector = warp_first + own_offset; vector < end; vector += stride) {
      Partial from = first_partial;
#pragma unroll 2
      for (int nth = 0; nth < own_pieces; ++nth, ++copies, from.vectors += piece_stride) {
        ptx::copy<16>(ptx::shared_address(&space.vectors[copies][thread]), from.vectors + vector, true);
        ptx::copy<8>(ptx::shared_address(&space.states[copies][thread]),
                     from.states() + static_cast<uint32_t>(vector) / kRowVectors, true);
      }
    }
    ptx::wait_for_copies();

    const auto over_sharers = [&](auto combine) {
#pragma unroll 1
      for (int bit = warp_vectors; bit < kWarpSize; bit *= 2)
        combine([&](float x) { return __shfl_xor_sync(kAllLanes, x, bit); });
    };
    int first_copy = 0;
#pragma unroll 1
    for (int vector = warp_first + own_offset; vector - own_offset < end; vector += stride) {
      const int end_copy = first_copy + (vector < end ? own_pieces : 0);
      auto state = core::SoftmaxState::empty();
#pragma unroll 4
      for (int copy = first_copy; copy < end_copy; ++copy)
        state.reference = fmaxf(state.reference, space.states[copy][thread].reference);
      over_sharers([&](auto other) { state.reference = fmaxf(state.reference, other(state.reference)); });
      float sums[8] = {};
#pragma unroll 4
      for (int copy = first_copy; copy < end_copy; ++copy) {
        const core::SoftmaxState piece = space.states[copy][thread];
        add_weighted<kType>(sums, space.vectors[copy][thread], state.absorb(piece) * piece.sum);
      }
      over_sharers([&](auto other) {
        state.sum += other(state.sum);
#pragma unroll
        for (float& sum : sums) sum += other(sum);
      });
      first_copy = end_copy;
      if (vector < end && first_piece == 0) store_merged<kType>(params_, item, vector, state, sums, unit);
    }
  }

  const AttentionParams& params_;
  Shared& shared_;
  Threads<kLatentMerge> threads_;
};

}  // namespace rapt::gpu::latent
