// The striped kernel's split units. Each piece's block merges some of the vectors from all pieces.
//
// A block marks its slot as pending as soon as it knows of a piece, and counts itself in while the keys are read. So by
// the end it knows that the others are running, and only has to poll for their results.
#pragma once

#include "cuda/kernels/latent/vectors.cuh"
#include "cuda/kernels/striped/layout.h"
#include "cuda/parts/arrival.cuh"
#include "cuda/parts/team.cuh"
#include "cuda/parts/tracer.cuh"

namespace rapt::gpu::striped {

__device__ __forceinline__ uint4* partial_vectors(const AttentionParams& params, const core::Item& item, int piece) {
  return reinterpret_cast<uint4*>(params.partials.slots) +
         static_cast<uint32_t>(item.partial_slot(piece)) * (kPartialFloats / 4);
}

__device__ __forceinline__ float2* partial_states(const AttentionParams& params, const core::Item& item, int row) {
  return reinterpret_cast<float2*>(partial_vectors(params, item, 0) + kRows * kRowVectors) + row * kMaxPieces;
}

// A slice is a vector for each thread, or with many pieces for each few lanes, which then share them.
template <DType kType>
__device__ __forceinline__ void merge_slices(const AttentionParams& params, const core::Item& item, bool takes_all,
                                             uint32_t thread) {
  constexpr int kAtOnce = 4;
  const int pieces = item.pieces;
  const int log2_sharers = min(31 - __clz(max(pieces / kAtOnce, 1)), 5);
  const uint32_t warp_vectors = kWarpSize >> log2_sharers, slice_vectors = kMathWarps * warp_vectors;
  const uint32_t lane = thread % kWarpSize;
  const uint32_t piece_stride = item.slot_stride * (kPartialFloats / 4);
  const float unit = accumulator_unit(params.problem.cached, item);
#pragma unroll 1
  for (uint32_t vector = (takes_all ? 0 : item.piece) * slice_vectors + thread / kWarpSize * warp_vectors +
                         (lane & (warp_vectors - 1));
       vector < item.rows() * kRowVectors; vector += (takes_all ? 1 : pieces) * slice_vectors) {
    const uint4* vectors = partial_vectors(params, item, 0) + vector;
    const float2* states = partial_states(params, item, vector / kRowVectors);
    const latent::Destination to = latent::Destination::of(params, item, vector / kRowVectors);
    auto state = core::SoftmaxState::empty();
    float sums[8] = {};
    const auto raise_to = [&](float reference) {
      const float factor = state.raise_to(reference);
#pragma unroll
      for (float& sum : sums) sum *= factor;
    };
#pragma unroll 1
    for (int first = lane >> (5 - log2_sharers); first < pieces;) {
      uint4 x[kAtOnce];
      float2 others[kAtOnce];
      uint32_t largest_bits = 0;
      float reference = -core::kInfinity;
#pragma unroll
      for (int k = 0; k < kAtOnce; ++k) {
        // Loading the last one again, at no weight, is quicker than a branch.
        const uint32_t piece = min(first + (k << log2_sharers), pieces - 1);
        x[k] = ptx::poll(vectors + piece * piece_stride), others[k] = ptx::poll(states + piece);
      }
#pragma unroll
      for (int k = 0; k < kAtOnce; ++k) {
        for (const uint32_t bits :
             {x[k].x, x[k].y, x[k].z, x[k].w, __float_as_uint(others[k].x), __float_as_uint(others[k].y)})
          largest_bits = max(largest_bits, bits);
        reference = fmaxf(reference, others[k].x);
      }
      if (largest_bits == kPendingBits && !ptx::timed_out()) continue;
      raise_to(reference);
#pragma unroll
      for (int k = 0; k < kAtOnce; ++k, first += 1 << log2_sharers) {
        const core::SoftmaxState other{others[k].x, first < pieces ? others[k].y : 0};
        latent::add_weighted<kType>(sums, x[k], state.absorb(other) * other.sum);
      }
    }
    if (log2_sharers > 0) {
      float reference = state.reference;
#pragma unroll 1
      for (int bit = warp_vectors; bit < kWarpSize; bit *= 2)
        reference = fmaxf(reference, __shfl_xor_sync(kAllLanes, reference, bit));
      raise_to(reference);
#pragma unroll 1
      for (int bit = warp_vectors; bit < kWarpSize; bit *= 2) {
        state.sum += __shfl_xor_sync(kAllLanes, state.sum, bit);
#pragma unroll
        for (float& sum : sums) sum += __shfl_xor_sync(kAllLanes, sum, bit);
      }
    }
    if (lane < warp_vectors) to.store<kType>(params.problem, item, vector, state, sums, unit);
  }
}

// Which of its split units a block merges. Only a part's first item can continue a unit, and only its last begin one.
class Splits {
 public:
  __device__ void init() {
    for (End& end : ends_) end.is_marked.init(1), end.is_settled.init(1), end.item.pieces = 0;
    has_finished_.init(kMathWarps);
  }

  // By the scheduler warp.
  __device__ __forceinline__ void add(const AttentionParams& params, const core::Item& item) {
    const int lane = ptx::thread_index() % kWarpSize, rows = item.rows();
    const float pending = __uint_as_float(kPendingBits);
    if (lane < rows) ptx::store_polled(partial_states(params, item, lane) + item.piece, {pending, pending});
    uint4* to = partial_vectors(params, item, item.piece) + lane;
#pragma unroll 2
    for (const uint4* end = to + rows * kRowVectors; to != end; to += kRowVectors) {
#pragma unroll
      for (int vector = 0; vector < kRowVectors; vector += kWarpSize)
        ptx::store_polled(to + vector, {kPendingBits, kPendingBits, kPendingBits, kPendingBits});
    }
    __syncwarp();
    End& end = end_of(item);
    if (lane == 0) end.item = item, end.is_marked.arrive();
  }

  __device__ void wait_until_marked(const core::Item& item) { end_of(item).is_marked.wait(0); }

  // By the scheduler warp, after its last job.
  __device__ __forceinline__ void settle(const Partials& partials) {
    __syncwarp();
    if (lane_index() >= kEnds) return;
    End& end = ends_[lane_index()];
    if (end.item.pieces == 0) return end.is_settled.arrive();
    const long long start = clock64();
    Meeting meeting(partials.arrivals + end.item.first_worker, end.item.pieces);
    end.takes_all = meeting.inherits();
    long long deadline = 0;
    end.is_complete = meeting.wait_and_leave([&] {
      if (deadline == 0 && has_finished_.test(0)) deadline = Meeting::deadline_of_block_since(start);
      return (deadline == 0 || clock64() < deadline) && !ptx::timed_out();
    });
    end.is_settled.arrive();
    meeting.end();
  }

  // By the math warps, after their last job.
  template <DType kType>
  __device__ __forceinline__ void merge(const AttentionParams& params, Tracer& tracer, uint32_t thread) {
    has_finished_.arrive_if(lane_index() == 0);
#pragma unroll 1
    for (End& end : ends_) {
      end.is_settled.wait(0);
      if (end.item.pieces == 0) continue;
      tracer.begin(params, thread == 0, core::Event::kReduction);
      if (end.is_complete) merge_slices<kType>(params, end.item, end.takes_all, thread);
      tracer.end(params, thread == 0);
    }
  }

 private:
  struct End {
    core::Item item;
    ptx::Barrier is_marked;
    ptx::Barrier is_settled;
    bool is_complete;  // if not, the last block to arrive merges this one's share
    bool takes_all;
  };
  static constexpr int kEnds = 2;

  __device__ End& end_of(const core::Item& item) { return ends_[item.piece == 0 ? 1 : 0]; }

  End ends_[kEnds];
  ptx::Barrier has_finished_;
};

}  // namespace rapt::gpu::striped
