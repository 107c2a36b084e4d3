// The same products as in products.cuh, over 64 records. Unpacking costs three times a transpose, so the keys stay in
// registers, and serve as the values too.
#pragma once

#include "cuda/common/records.cuh"
#include "cuda/kernels/striped/products.cuh"

namespace rapt::gpu::striped {

class RecordProducts {
 public:
  static constexpr int kSixteens = kv_block_keys(Sparsity::kPacked) / 16;

  // Pair by pair: ptxas would leave wider loads where they land, and gather each fragment for each product.
  __device__ __forceinline__ void load_queries(const AttentionParams& params, const core::WorkItem& item,
                                               uint32_t thread) {
    const core::Problem& problem = params.problem;
    const uint32_t warp = thread / kWarpSize, c = thread % 4;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int row = min(static_cast<int>(thread % kWarpSize / 4 + 8 * r), item.rows() - 1);
      const RowIndex index = RowIndex::of(params.tiling, item, row);
      const auto* main = reinterpret_cast<const uint32_t*>(index.in(problem.q, item)) + warp * kStripeChannels / 2;
      const auto* tail = reinterpret_cast<const uint32_t*>(index.in(problem.q_tail, item));
#pragma unroll
      for (int k = 0; k < kBlocks; ++k) {
        (r == 0 ? q_[k].x : q_[k].y) = __ldca(main + 2 * c + 8 * k);
        (r == 0 ? q_[k].z : q_[k].w) = __ldca(main + 2 * c + 8 * k + 1);
      }
      (r == 0 ? q_tail_.x : q_tail_.y) =
          problem.dims.head_dim > problem.main_dim ? __ldca(tail + warp * kTailStripeChannels / 2 + c) : 0;
    }
  }

  // Calls share(first key, scores) for every 16 keys.
  template <class Share>
  __device__ __forceinline__ void score(const core::Record& record, uint32_t stage, uint32_t thread, Share share) {
    constexpr uint32_t kEightBytes = 8 * sizeof(StagedRecord);
    const uint32_t lane = thread % kWarpSize, warp = uniform(thread / kWarpSize), channel = warp * kStripeChannels;
    const uint32_t own_key = stage + lane / 4 * sizeof(StagedRecord);
    const uint32_t own_tail = stage + lane * sizeof(StagedRecord) + offsetof(StagedRecord, wide) + 16 * warp;
    if (__builtin_expect(channel >= record.codes, false)) {
      const uint32_t own = own_key + offsetof(StagedRecord, wide) + lane % 4 * 8;
      return multiply(own_tail, share, [&](int eight, Keys& keys) {
#pragma unroll
        for (int k = 0; k < kBlocks; ++k) keys[k] = ptx::ld_shared_8(own + eight * kEightBytes + 32 * k);
      });
    }
    const uint32_t own_codes = stage + lane % 8 * sizeof(StagedRecord) + channel + lane / 8 * 16;
    const uint32_t own_scales = own_key + offsetof(StagedRecord, scales) + scale_word_offset(record, channel);
    uint4 codes = ptx::ldmatrix(own_codes);
    uint32_t scales = ptx::ld_shared_4(own_scales);
    multiply(own_tail, share, [&](int eight, Keys& keys) {
      const uint4 own = codes;
      const float low = scale_in_word(record, scales, channel), high = scale_in_word(record, scales, channel + 32);
      if (eight + 1 < 2 * kSixteens) {
        codes = ptx::ldmatrix(own_codes + (eight + 1) * kEightBytes);
        scales = ptx::ld_shared_4(own_scales + (eight + 1) * kEightBytes);
      }
      keys[0] = unpack_codes(own.x, low), keys[1] = unpack_codes(own.y, low);
      keys[2] = unpack_codes(own.z, high), keys[3] = unpack_codes(own.w, high);
    });
  }

  __device__ __forceinline__ void add_values(Output& o, const uint4 (&p)[kSixteens], uint32_t /*own_row*/) const {
#pragma unroll
    for (int n = 0; n < kSixteens * 2 * kBlocks; ++n)
      ptx::mma_sync<kType>(o[n % (2 * kBlocks)], p[n / (2 * kBlocks)], values_[n / (2 * kBlocks)][n % (2 * kBlocks)]);
  }

  static __device__ __forceinline__ float output(const Output& o, int r, int nth, int k) {
    return o[4 * nth + k / 2][2 * r + k % 2];
  }

 private:
  static constexpr DType kType = DType::kBFloat16;
  using Keys = uint2[kBlocks];  // the warp's stripe of 8

  // A record without a tail has zeros there, or main channels, for which Q's tail is zero.
  template <class Share, class Read>
  __device__ __forceinline__ void multiply(uint32_t own_tail, Share share, Read read) {
    uint4 tails;
#pragma unroll
    for (int n = 0; n < kSixteens; ++n) {
      if (n % 2 == 0) tails = ptx::ldmatrix(own_tail + 16 * n * sizeof(StagedRecord));
      Keys first, last;
      read(2 * n, first), read(2 * n + 1, last);
      float s[2][4] = {};
      ptx::mma_sync<kType>(s[0], q_tail_, n % 2 == 0 ? tails.x : tails.z);
      ptx::mma_sync<kType>(s[1], q_tail_, n % 2 == 0 ? tails.y : tails.w);
#pragma unroll
      for (int k = 0; k < kBlocks; ++k) {
        ptx::mma_sync<kType>(s[0], q_[k], first[k]), ptx::mma_sync<kType>(s[1], q_[k], last[k]);
        values_[n][2 * k] = {ptx::movmatrix_trans(first[k].x), ptx::movmatrix_trans(last[k].x)};
        values_[n][2 * k + 1] = {ptx::movmatrix_trans(first[k].y), ptx::movmatrix_trans(last[k].y)};
      }
      share(16 * n, s);
    }
  }

  uint4 q_[kBlocks];
  uint2 q_tail_;
  uint2 values_[kSixteens][2 * kBlocks];
};

}  // namespace rapt::gpu::striped
