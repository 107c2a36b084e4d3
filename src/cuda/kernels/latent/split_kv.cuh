// The partial results of the MLA kernels, whose layout is in config.h, and their way to the output.
//
// They are most of a short call's traffic, so they have 16 bits. Rounding them to bfloat16 would add as much error as
// the output's own rounding, so they are float16 under a power of two.
#pragma once

#include "cuda/common/epilogue.cuh"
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

// Room for one share of every split.
template <int kSlotRows, int kStretchVectors>
struct CombineSpace {
  static constexpr int kVectors = kSlotRows * kRowVectors + 2 * kMaxSplits;
  uint4 vectors[kVectors];
  uint4 records[kVectors / kStretchVectors + 2 * kMaxSplits];
};

// A unit's partial results. Their vectors are numbered through all rows.
template <int kSlotRows, int kStretchVectors, class Lanes>
class SplitUnit {
 public:
  using Space = CombineSpace<kSlotRows, kStretchVectors>;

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

  // All of the share is copied to shared memory first, so it takes one trip to L2. If it has few vectors, several lanes
  // divide the splits of each among them.
  template <class C, NamedBarrier kBarrier>
  __device__ __forceinline__ void combine_share(Share share, Threads<kBarrier> threads, Space& space) const {
    const uint32_t splits = item_.splits, all = item_.rows() * kRowVectors;
    const uint32_t size = 2 * core::ceil_div(all, 2 * splits);  // whole sectors of 32 bytes
    const uint32_t begin = share.index * size, end = min(begin + size, all), record_pitch = size / kStretchVectors + 2;
    const int log2_sharers = min(31 - __clz(max(threads.count / size, 1U)), 5);
    const uint32_t warp_vectors = kWarpSize >> log2_sharers, own_offset = lane_index() & (warp_vectors - 1);
    const uint32_t warp_begin = begin + threads.index / kWarpSize * warp_vectors,
                   stride = threads.count >> log2_sharers;
    const uint32_t first_split = lane_index() >> (5 - log2_sharers);
    const auto for_own_splits = [&](uint32_t vector, auto visit) {
      uint4* copy = space.vectors + (vector - begin);
      uint4* record = space.records + (vector / kStretchVectors - begin / kStretchVectors);
#pragma unroll 2
      for (uint32_t split = vector < end ? first_split : splits; split < splits; split += 1 << log2_sharers)
        visit(split, record[split * record_pitch], copy[split * size]);
    };

#pragma unroll 1
    for (uint32_t vector = warp_begin + own_offset; vector < end; vector += stride) {
      const bool brings_record = vector == begin || vector % kStretchVectors == 0;
      for_own_splits(vector, [&](uint32_t split, uint4& record, uint4& copy) {
        ptx::cp_async_16(ptx::shared_address(&copy), vector_at(split, vector), true);
        if (brings_record) ptx::cp_async_16(ptx::shared_address(&record), record_at(split, vector), true);
      });
    }
    ptx::cp_async_wait_all();
    threads.sync();
    if (share.has_no_other_reader) {
      discard_partials(vector_at(0, begin), static_cast<int>(end - begin), kSlotPitch, splits,
                       threads.count - 1 - threads.index, threads.count);
    }

#pragma unroll 1
    for (uint32_t vector = warp_begin + own_offset; vector - own_offset < end; vector += stride) {
      PartialSum<8> sum;
      float& reference = sum.state.reference;
      for_own_splits(vector, [&](uint32_t, const uint4& record, const uint4&) {
        reference = fmaxf(reference, __uint_as_float(record.x));
      });
      reference = max_of_lanes(reference, warp_vectors);
      for_own_splits(vector,
                     [&](uint32_t, const uint4& record, const uint4& copy) { sum.add(HalfVector::of(record, copy)); });
      sum.add_lanes(warp_vectors);
      if (vector < end && first_split == 0) finish<C>(vector, sum);
    }
    threads.sync();  // the next share has the same space
  }

 private:
  static constexpr int kSlotPitch = SlotShape{kSlotRows, kStretchVectors}.floats() / 4;
  static_assert(kSlotPitch * sizeof(uint4) % ptx::kLineBytes == 0);

  __device__ __forceinline__ uint4* vector_at(uint32_t split, uint32_t vector) const {
    return first_slot_ + (split * kSlotPitch + vector);
  }
  __device__ __forceinline__ uint4* record_at(uint32_t split, uint32_t vector) const {
    return vector_at(split, kSlotRows * kRowVectors + vector / kStretchVectors);
  }

  template <class C>
  __device__ __forceinline__ void finish(uint32_t vector, const PartialSum<8>& sum) const {
    const core::Problem& problem = params_.problem;
    const RowIndex row = RowIndex::of(params_.tiling, item_, vector / kRowVectors);
    const float factor = finish_row<C::kHasLists>(problem, item_, row, sum.state, vector % kRowVectors == 0);
    with_output_type<C::kOutType>(problem, [&](auto type) {
      store_vector<type, Lanes>(problem, row.in(problem.out.rows, item_), vector % kRowVectors, sum, factor);
    });
  }

  const AttentionParams& params_;
  const core::WorkItem& item_;
  uint4* first_slot_;
};

}  // namespace rapt::gpu::latent
