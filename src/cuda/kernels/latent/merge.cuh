// The merge of a split unit. Its partial results are too large for one SM to read, so each split's block merges one
// slice of the rows from all of them.
// A slice has the same bits whoever merges it.
#pragma once

#include "cuda/kernels/latent/partial.cuh"
#include "cuda/common/split_kv.cuh"

namespace rapt::gpu::latent {

// How a slice is spread over the threads: with few vectors in it, several lanes share the splits of each.
struct SliceShape {
  int vectors;
  int log2_sharers;
  int log2_weighers;  // the lanes that work out one row's weights

  static constexpr __host__ __device__ SliceShape of(int all_vectors, int splits) {
    // Whole sectors of 32 bytes.
    SliceShape shape{static_cast<int>(2 * core::ceil_div<uint32_t>(all_vectors, 2 * splits)), 0, 1};
    while (shape.log2_weighers < 5 && 1 << shape.log2_weighers < splits) ++shape.log2_weighers;
    while (shape.log2_sharers < 4 && shape.vectors << shape.log2_sharers <= kMathThreads / 2) ++shape.log2_sharers;
    return shape;
  }

  static constexpr bool always_fits() {
    for (int rows = 1; rows <= kRows; ++rows) {
      for (int splits = 2; splits <= kMaxSplits; ++splits) {
        const SliceShape shape = of(rows * kRowVectors, splits);
        const int rounds = core::ceil_div(shape.vectors, kMathThreads >> shape.log2_sharers);
        if (rounds * core::ceil_div(splits, 1 << shape.log2_sharers) > MergeSpace::kCopies) return false;
        const int touched_rows = core::ceil_div(shape.vectors - 1, kRowVectors) + 1;
        if (touched_rows << shape.log2_weighers > kMathThreads || touched_rows * splits > 4 * kMaxSplits) return false;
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
    Meeting meeting;
    if (threads_.index % kWarpSize == 0 && threads_.index / kWarpSize < count) {
      const core::WorkItem& item = shared_.split_items[threads_.index / kWarpSize];
      meeting = Meeting(params_.partials.arrivals + item.first_worker, item.splits);
    }
#pragma unroll 1
    for (int index = 0; index < count; ++index) {
      const core::WorkItem& item = shared_.split_items[index];
      const auto is_own = [&] { return Place::own().thread == index * kWarpSize; };
      const Share share = share_of(item);
      const bool inherits = ptx::bar_red_or(kLatentMerge, kMathThreads, is_own() && meeting.inherits());
      const int first = inherits ? 0 : item.split, end = inherits ? item.splits : item.split + 1;
      const long long deadline = Meeting::deadline_of_block_since(shared_.start_clock);
      const bool is_complete = ptx::bar_red_or(
          kLatentMerge, kMathThreads, is_own() && meeting.wait_and_leave([&] { return clock64() < deadline; }));
      shared_.tracer.begin(params_, threads_.index == 0, core::Event::kReduction);
#pragma unroll 1
      for (int slice = is_complete ? first : end; slice < end; ++slice) {
        if (slice > first) threads_.sync();  // the weights have been read
        merge_slice(item, share, slice);
      }
      shared_.tracer.end(params_, threads_.index == 0);
      if (is_own()) meeting.end();
    }
  }

 private:
  // A thread's place in any slice of a unit.
  struct Share {
    SliceShape shape;
    int first_piece;
    int own_pieces;
    Partial first_partial;
  };

  __device__ __forceinline__ Share share_of(const core::WorkItem& item) const {
    const SliceShape shape = SliceShape::of(item.rows() * kRowVectors, item.splits);
    const int first_piece = lane_index() >> (5 - shape.log2_sharers);
    const int own_pieces = (item.splits - first_piece + (1 << shape.log2_sharers) - 1) >> shape.log2_sharers;
    return {shape, first_piece, own_pieces, Partial::of(params_, item, first_piece)};
  }

  // For each of some rows: what its splits count in the result, and where that goes. A row's LSE is left to the slice
  // that has its first vector. Every thread calls meanwhile() while the states are on their way.
  template <class Meanwhile>
  __device__ __forceinline__ void weigh_rows(const core::WorkItem& item, int log2_lanes, int first_vector, int end_vector,
                                             Meanwhile meanwhile) const {
    constexpr int kMostOwn = kMaxSplits / kWarpSize;
    const core::Problem& problem = params_.problem;
    const int first_row = first_vector / kRowVectors, last_row = (end_vector - 1) / kRowVectors;
    const int warp_row = first_row + (threads_.index / kWarpSize * kWarpSize >> log2_lanes);
    const int row = min(first_row + (threads_.index >> log2_lanes), last_row);
    const int first_piece = threads_.index & ((1 << log2_lanes) - 1);
    const auto over_lanes = [&](float x, auto combine) {
#pragma unroll 1
      for (int bit = 1; bit >> log2_lanes == 0; bit *= 2) x = combine(x, __shfl_xor_sync(kAllLanes, x, bit));
      return x;
    };

    float2 own[kMostOwn];
#pragma unroll
    for (int k = 0; k < kMostOwn; ++k) {
      const int split = first_piece + k * kWarpSize;
      own[k] = {-core::kInfinity, 0};
      if (split < item.splits && warp_row <= last_row)
        own[k] = __ldcg(reinterpret_cast<const float2*>(Partial::of(params_, item, split).states()) + row);
    }
    meanwhile();
    if (warp_row > last_row) return;
    const auto [index, destination] = Destination::of(params_, item, row);
    const float unit = partial_unit(problem, item);

    auto state = core::SoftmaxState::empty();
#pragma unroll
    for (const float2& split : own) state.reference = fmaxf(state.reference, split.x);
    state.reference = over_lanes(state.reference, fmaxf);
#pragma unroll
    for (float2& split : own) split.y *= state.absorb({split.x, split.y});
    state.sum = over_lanes(state.sum, [](float a, float b) { return a + b; });
    const core::RowResult result = core::finish_row(problem, item.request, index.token, index.head, state);

    if (first_row + (threads_.index >> log2_lanes) > last_row) return;
#pragma unroll
    for (int k = 0; k < kMostOwn; ++k) {
      const int split = first_piece + k * kWarpSize;
      if (split < item.splits)
        shared_.merge.weights[(row - first_row) * item.splits + split] = own[k].y * result.factor * unit;
    }
    if (first_piece > 0) return;
    shared_.merge.destinations[row - first_row] = destination;
    if (problem.out.lse != nullptr && row * kRowVectors >= first_vector)
      problem.out.lse_at(item.request.q_begin + index.token, index.head) = result.lse;
  }

  // Each thread copies all that it will add up into places of its own, so the slice takes one trip to L2.
  __device__ __forceinline__ void merge_slice(const core::WorkItem& item, const Share& share, int slice) const {
    const SliceShape shape = share.shape;
    const int first_piece = share.first_piece, own_pieces = share.own_pieces;
    const uint32_t thread = threads_.index;
    const int begin = slice * shape.vectors, end = min(begin + shape.vectors, item.rows() * kRowVectors);
    if (begin >= end) return;
    const int warp_vectors = kWarpSize >> shape.log2_sharers;
    const int own_offset = thread & (warp_vectors - 1);
    const int own_first = begin + thread / kWarpSize * warp_vectors + own_offset;
    const int stride = kMathThreads >> shape.log2_sharers;
    const uint32_t piece_stride = (kPartialFloats / 4) << shape.log2_sharers;
    MergeSpace& space = shared_.merge;

    weigh_rows(item, shape.log2_weighers, begin, end, [&] {
      uint32_t to = ptx::shared_address(&space.vectors[0][thread]);
#pragma unroll 1
      for (int vector = own_first; vector < end; vector += stride) {
        const uint4* from = share.first_partial.vectors + vector;
#pragma unroll 2
        for (int nth = 0; nth < own_pieces; ++nth, to += sizeof space.vectors[0], from += piece_stride)
          ptx::cp_async_16(to, from, true);
      }
    });
    ptx::cp_async_wait_all();
    threads_.sync();

    const int splits = item.splits;
    const uint4* copy = &space.vectors[0][thread];
#pragma unroll 1
    for (int vector = own_first; vector - own_offset < end; vector += stride) {
      const int row = static_cast<uint32_t>(vector) / kRowVectors - static_cast<uint32_t>(begin) / kRowVectors;
      const float* weight = space.weights + row * splits + first_piece;
      float sums[8] = {};
#pragma unroll 2
      for (int left = vector < end ? own_pieces : 0; left > 0;
           --left, copy += kMathThreads, weight += 1 << shape.log2_sharers)
        add_weighted<kType>(sums, *copy, *weight);
#pragma unroll 1
      for (int bit = warp_vectors; bit < kWarpSize; bit *= 2) {
#pragma unroll
        for (float& sum : sums) sum += __shfl_xor_sync(kAllLanes, sum, bit);
      }
      if (vector < end && first_piece == 0)
        store_vector<kType>(params_.problem, space.destinations[row], vector, sums, 1);
    }
  }

  const AttentionParams& params_;
  Shared& shared_;
  Threads<kLatentMerge> threads_;
};

}  // namespace rapt::gpu::latent
