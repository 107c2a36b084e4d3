// A math warp's 8 packed rows of Q, on their way through shared memory. Loaded straight into fragments, they would take
// four times as many passes through L1, which in a short call is longer than the page ids take.
#pragma once

#include "cuda/common/rows.cuh"
#include "cuda/kernels/decode/config.h"
#include "cuda/ptx/copy.cuh"
#include "cuda/ptx/matrix.cuh"

namespace rapt::gpu::decode {

template <class C>
__device__ __forceinline__ bool has_fp8_queries(const AttentionParams& params) {
  return C::kCache == DType::kE4M3 && params.problem.dims.dtype == DType::kE4M3;
}

// Four lanes take a row. Rows past the item's last repeat it. Returns the factor of that row's dot products.
template <class C>
__device__ __forceinline__ float copy_queries(const AttentionParams& params, const core::WorkItem& item, int first_row,
                                              uint32_t rows) {
  const core::Problem& problem = params.problem;
  const int row = lane_index() / 4, own_byte = lane_index() % 4 * 16;
  const RowIndex index = RowIndex::of(params.tiling, item, min(first_row + row, item.rows() - 1));
  const char* from = index.in(problem.q, item) + own_byte;
  const uint32_t to = rows + row * C::layout().query_pitch() + own_byte;
  const int bytes = (C::kIsPlain ? C::kDim : problem.dims.head_dim) << !has_fp8_queries<C>(params);
#pragma unroll
  for (int byte = 0; byte < 2 * C::kDim; byte += 64)
    ptx::cp_async_ca<16>(to + byte, from + byte, (C::kIsPlain && !C::kIsFp8) || own_byte + byte < bytes);
  ptx::cp_async_commit_group();
  const float k_scale = problem.cached.k_scale.at(item.request.index, item.kv_head);
  if (!has_fp8_queries<C>(params)) return k_scale;
  return k_scale * core::scale_of_query(problem, item.request.index, item.kv_head, index.head);
}

// As operand B, once the copies have landed. ldmatrix hands a lane channels 4c to 4c + 3 of an FP8 key. A dot product
// ignores order, so Q simply follows.
template <class C>
__device__ __forceinline__ void read_queries(uint2 (&q)[C::kDim / 16], const AttentionParams& params, uint32_t rows) {
  constexpr int kPitch = C::layout().query_pitch();
  const int lane = lane_index();
  if constexpr (!C::kIsFp8) {
#pragma unroll
    for (int block = 0; block < C::kDim / 16; block += 2) {
      const uint4 both = ptx::ldmatrix(rows + lane % 8 * kPitch + lane / 8 * 16 + 32 * block);
      q[block] = {both.x, both.y}, q[block + 1] = {both.z, both.w};
    }
  } else if (has_fp8_queries<C>(params)) {
#pragma unroll
    for (int block = 0; block < C::kDim / 16; ++block)
      q[block] = ptx::dequantise<DType::kE4M3>(ptx::ld_shared_4(rows + lane / 4 * kPitch + lane % 4 * 4 + 16 * block));
  } else {
#pragma unroll
    for (int block = 0; block < C::kDim / 16; ++block)
      q[block] = ptx::ld_shared_8(rows + lane / 4 * kPitch + lane % 4 * 8 + 32 * block);
  }
}

}  // namespace rapt::gpu::decode
