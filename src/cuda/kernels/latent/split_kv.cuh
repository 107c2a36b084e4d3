// The partial results of the MLA kernels, whose layout is in config.h, and their way to the output.
//
// They are most of a short call's traffic, so they have 16 bits. Rounding them to bfloat16 would add as much error as
// the output's own rounding, so they are float16 under a power of two.
#pragma once

#include "cuda/common/epilogue.cuh"
#include "cuda/common/meeting.cuh"
#include "cuda/kernels/latent/config.h"
#include "cuda/ptx/copy.cuh"

namespace rapt::gpu::latent {

// The lanes that share a row: a row of the accumulators has 4, and a column 8. They take turns on its channels, with so
// many pairs each.
template <int kLanes, int kPairs = 1>
struct RowLanes {
  static constexpr int kCount = kLanes;
  static constexpr int kStride = kLanes == 4 ? 1 : 4;

  static __device__ uint32_t own() { return ptx::thread_index() / kStride % kLanes; }
  static __device__ float max(float value) { return max_of_lanes<kStride, kStride * kLanes / 2>(value); }
  // Where a vector's kth pair of channels is in the row.
  static __device__ int pair_of(uint32_t vector, int k) {
    return vector / kLanes * 4 * kLanes + vector % kLanes * kPairs + (k / kPairs * kLanes * kPairs + k % kPairs);
  }
};

// own(nth, k) gives channel k of a lane's nth vector in a stretch of a row. This is by how many powers of two the
// stretch's largest channel exceeds 2^14. By the whole warp.
template <int kStretchVectors, class Lanes = RowLanes<4>, class Own>
__device__ __forceinline__ int excess_of_stretch(Own own) {
  float largest = 0;
#pragma unroll
  for (int i = 0; i < 8 * kStretchVectors / Lanes::kCount; ++i) {
    // An infinity says nothing about the others. This makes it NaN, which the maximum passes over.
    largest = fmaxf(largest, fmaf(own(i / 8, i % 8), 0, fabsf(own(i / 8, i % 8))));
  }
  const int exponent = static_cast<int>(__float_as_uint(Lanes::max(largest)) >> 23) - 127;
  return max(exponent - 14, -100);  // a smaller unit, times a split's weight, would be flushed to zero
}

struct HalfVector {
  core::SoftmaxState state = core::SoftmaxState::empty();
  float unit = 0;
  uint32_t pairs[4] = {};

  static __device__ __forceinline__ HalfVector of(uint4 record, uint4 x) {
    return {{__uint_as_float(record.x), __uint_as_float(record.y)}, __uint_as_float(record.z), {x.x, x.y, x.z, x.w}};
  }

  __device__ __forceinline__ float operator[](int channel) const {
    const float2 pair = ptx::unpack<DType::kFloat16>(pairs[channel / 2]);
    return channel % 2 == 0 ? pair.x : pair.y;
  }
};

// Vector number `vector` of a row of the output.
template <DType kType, class Lanes, class Sum>
__device__ __forceinline__ void store_vector(const core::Problem& problem, char* row, uint32_t vector, const Sum& sum,
                                             float factor) {
#pragma unroll
  for (int k = 0; k < 4; ++k) {
    const uint32_t pair = ptx::pack<kType>(sum[2 * k] * factor, sum[2 * k + 1] * factor);
    if (const int place = Lanes::pair_of(vector, k); 2 * place < problem.dims.v_dim)
      __stwb(reinterpret_cast<uint32_t*>(row) + place, pair);
  }
}

// A unit's partial results. Their vectors are numbered through all rows.
template <int kSlotRows, int kStretchVectors, class Lanes>
class SplitUnit {
 public:
  __device__ __forceinline__ SplitUnit(const AttentionParams& params, const core::WorkItem& item)
      : params_(params),
        item_(item),
        first_slot_(reinterpret_cast<uint4*>(params.partials.slots) + item.first_slot * kSlotPitch) {}

  // `unit` leads from own(nth, k) to values under `state`.
  template <class Own>
  __device__ __forceinline__ void store_stretch(int row, int stretch, core::SoftmaxState state, float unit, int excess,
                                                Own own) const {
    const uint32_t c = Lanes::own(), first = row * kRowVectors + stretch * kStretchVectors;
    const float4 record{state.reference, state.sum, unit * __int_as_float((127 + excess) << 23), 0};
    if (c == 0) __stcg(reinterpret_cast<float4*>(record_at(item_.split, first)), record);
    const float factor = __int_as_float((127 - excess) << 23);
#pragma unroll
    for (int nth = 0; nth < kStretchVectors / Lanes::kCount; ++nth) {
      const auto pair = [&](int k) {
        return ptx::pack<DType::kFloat16>(own(nth, k) * factor, own(nth, k + 1) * factor);
      };
      __stcg(vector_at(item_.split, first + c) + Lanes::kCount * nth, {pair(0), pair(2), pair(4), pair(6)});
    }
  }

  // For SharedCombine. Lanes divide the splits of a vector only as far as the share leaves threads over.
  template <class C, NamedBarrier kBarrier>
  __device__ __forceinline__ auto prepare_share(uint32_t share, Threads<kBarrier> threads) const {
    const uint32_t splits = uniform(item_.splits), all = uniform(item_.rows()) * kRowVectors;
    const uint32_t size = 2 * core::ceil_div(all, 2 * splits);  // whole sectors of 32 bytes
    const uint32_t begin = uniform(share) * size, end = min(begin + size, all);
    const SplitLanes lanes{
        min(31 - __clz(max(threads.count / size, 1U)), SplitLanes::for_one_trip(splits, kSplitsAtOnce).log2_count)};
    const uint32_t first_split = lanes.first_split(splits);
    const int own_splits = ptx::unhoisted_value(lanes.own_splits(splits));
    const uint32_t first_turn = begin + uniform(threads.index / kWarpSize) * lanes.turn_vectors();
    const auto find = [=, *this](uint32_t turn) {
      return find_vector(min(turn + lanes.vector_in_turn(), all - 1), first_split);
    };
    return [=, *this, first = find(first_turn)](bool has_no_other_reader) {
      Vector own = first;
#pragma unroll 1
      for (uint32_t turn = first_turn; turn < end;) {
        auto sum = sum_of_splits<PartialSum<8>, kSplitsAtOnce>(own_splits, [&](int64_t nth) {
          return HalfVector::of(__ldca(own.record + nth * kSlotPitch), __ldca(own.channels + nth * kSlotPitch));
        });
        lanes.add_up(sum);
        if (lanes.nth() == 0 && turn + lane_index() < end) finish<C>(own, sum);
        __syncwarp();
        if ((turn += threads.count >> lanes.log2_count) < end) own = find(turn);
      }
      threads.sync();
      if (has_no_other_reader)
        discard_partials(vector_at(0, begin), static_cast<int>(end - begin), kSlotPitch, splits, threads.index,
                         threads.count);
      __syncwarp();
    };
  }

 private:
  static constexpr int kSlotPitch = SlotShape{kSlotRows, kStretchVectors}.floats() / 4;
  static constexpr int kSplitsAtOnce = 5;  // then 32 lanes take an H100's 132 in one trip
  static_assert(kSlotPitch * sizeof(uint4) % ptx::kLineBytes == 0);

  __device__ __forceinline__ uint4* vector_at(uint32_t split, uint32_t vector) const {
    return first_slot_ + (split * kSlotPitch + vector);
  }
  __device__ __forceinline__ uint4* record_at(uint32_t split, uint32_t vector) const {
    return vector_at(split, kSlotRows * kRowVectors + vector / kStretchVectors);
  }

  // One of the unit's, from a lane's first split on.
  struct Vector {
    uint32_t number;
    const uint4* channels;
    const uint4* record;
    char* out;   // its row
    float* lse;  // null unless it is the one to store that
    core::RowEnding ending;
  };

  // The compiler would otherwise put off this work until after the wait.
  __device__ __forceinline__ Vector find_vector(uint32_t number, uint32_t split) const {
    const core::OutputView& out = params_.problem.out;
    const RowIndex row = RowIndex::of(params_.tiling, item_, number / kRowVectors);
    const bool has_lse = out.lse != nullptr && number % kRowVectors == 0;
    return {number,
            ptx::unhoisted_value(vector_at(split, number)),
            ptx::unhoisted_value(record_at(split, number)),
            ptx::unhoisted_value(row.in(out.rows, item_)),
            ptx::unhoisted_value(has_lse ? &out.lse_at(item_.request.q_begin + row.token, row.head) : nullptr),
            core::RowEnding::of(params_.problem.score, item_.request, row.token, row.head)};
  }

  template <class C>
  __device__ __forceinline__ void finish(const Vector& vector, const PartialSum<8>& sum) const {
    const core::Problem& problem = params_.problem;
    const core::RowResult result = vector.ending.finish(problem.out, sum.state);
    with_output_type<C::kOutType>(problem, [&](auto type) {
      store_vector<type, Lanes>(problem, vector.out, vector.number % kRowVectors, sum, result.factor);
    });
    if constexpr (C::kHasLists) {
      const RowIndex row = RowIndex::of(params_.tiling, item_, vector.number / kRowVectors);
      if (vector.number % kRowVectors == 0)
        core::store_statistics(problem, item_.request, row.token, row.head, sum.state, result.lse);
    } else if (vector.lse != nullptr) {
      __stwb(vector.lse, result.lse);
    }
  }

  const AttentionParams& params_;
  const core::WorkItem& item_;
  uint4* first_slot_;
};

}  // namespace rapt::gpu::latent
