// The folding of core/chunks.h, for a kernel that leaves each chunk's rows in scratch, as in partial_row_floats.
#pragma once

#include "cuda/common/epilogue.cuh"
#include "cuda/common/trace.cuh"

namespace rapt::gpu {

// Where a work item's rows go, unless they are finished at once.
__device__ __forceinline__ float* own_slot(const AttentionParams& params, const core::WorkItem& item) {
  return item.follows_chunks ? params.partials.at(params.tiling.spare_slot(ptx::block_index()))
                             : params.partials.slot(item, item.split);
}

// A warp takes a row at a time, and has the loads of kBatch chunks in flight together.
template <int kMostChannels, int kBatch>
class ChunkFolder {
 public:
  // `unit` leads from the stored channels to values under their state.
  __device__ ChunkFolder(const AttentionParams& params, const core::WorkItem& item, int channels, float unit)
      : params_(params), item_(item), channels_(channels), unit_(unit) {}

  // Once all `threads` can see the rows in `own_slot`.
  template <NamedBarrier kBarrier>
  __device__ __forceinline__ void run(Threads<kBarrier> threads, const Counters& counters, Tracer& tracer,
                                      bool keeps_trace) const {
    float* first_slot = params_.partials.slot(item_, 0);
#pragma unroll 1
    for (bool follows = item_.follows_chunks;; follows = false) {
      if (!follows) {
        if (!is_last_to_arrive(item_, counters, item_.first_worker, kBarrier, threads.count, threads.index == 0))
          return;
        tracer.begin(params_, keeps_trace, core::Event::kReduction);
      }
      const int pitch = follows ? own_slot(params_, item_) - first_slot : params_.partials.slot_floats;
      const bool is_end = !follows || item_.splits == 1;
#pragma unroll 1
      for (int row = uniform(threads.index / kWarpSize); row < item_.rows(); row += threads.count / kWarpSize) {
        float* first_row = first_slot + row * partial_row_floats(channels_);
        Row sum;
        fold(sum, first_row, pitch, follows ? 2 : item_.splits);
        __syncwarp();  // every lane has read the state
        is_end ? finish(sum, row) : store(sum, first_row);
      }
      if (is_end) return;
    }
  }

 private:
  static constexpr int kVectors = core::ceil_div(kMostChannels, 4 * kWarpSize);
  using Row = FloatVector[kVectors];

  template <class Visit>
  __device__ __forceinline__ void for_own_vectors(Visit visit) const {
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      if (const int channel = 4 * (v * kWarpSize + lane_index()); channel < params_.problem.dims.v_dim)
        visit(v, channel);
    }
  }

  __device__ __forceinline__ void fold(Row& sum, const float* first_row, int pitch, int count) const {
#pragma unroll 1
    for (int first = 0; first < count; first += kBatch) {
      Row batch[kBatch];
#pragma unroll
      for (int k = 0; k < kBatch; ++k) {
        if (first + k >= count) break;
        const float* from = first_row + (first + k) * pitch;
        const auto state = *reinterpret_cast<const core::SoftmaxState*>(from + channels_);
        for (FloatVector& vector : batch[k]) vector.state = state;
        for_own_vectors([&](int v, int channel) {
          const float4 x = *reinterpret_cast<const float4*>(from + channel);
          memcpy(batch[k][v].values, &x, sizeof x);
        });
      }
#pragma unroll
      for (int nth = 0; nth < kBatch * kVectors; ++nth) sum[nth % kVectors].fold(batch[nth / kVectors][nth % kVectors]);
    }
  }

  __device__ __forceinline__ void store(const Row& sum, float* to) const {
    for_own_vectors([&](int v, int channel) { store_vector(to, channels_, channel, sum[v]); });
  }

  __device__ __forceinline__ void finish(const Row& sum, int row) const {
    const RowIndex index = RowIndex::of(params_.tiling, item_, row);
    const float factor = unit_ * finish_row(params_.problem, item_, index, sum[0].state, lane_index() == 0);
    char* to = index.in(params_.problem.out.rows, item_);
    for_own_vectors([&](int v, int channel) { store_channels<false>(params_, to, channel, sum[v], factor); });
  }

  const AttentionParams& params_;
  const core::WorkItem& item_;
  int channels_;
  float unit_;
};

}  // namespace rapt::gpu
