// Rows of any type, alignment and length into a 16-bit tile in shared memory, padded with zeros to 16 channels.
#pragma once

#include "core/score.h"
#include "cuda/kernels/general/config.h"
#include "cuda/ptx/barrier.cuh"
#include "cuda/ptx/copy.cuh"
#include "cuda/ptx/matrix.cuh"

namespace rapt::gpu::general {

// A row in global memory, in one or two tensors. A null `main` stands for a row of zeros.
struct RowSource {
  const char* main;
  const char* tail;
  int position;  // for RoPE
};

struct RowFormat {
  DType dtype;
  int main_dim;
  int dim;
  bool is_aligned;
  const core::ScoreView* rope;  // null for none
};

__device__ __forceinline__ float read_channel(const RowSource& row, const RowFormat& format, int channel) {
  const bool is_main = channel < format.main_dim;
  return core::load_number(is_main ? row.main : row.tail, format.dtype, is_main ? channel : channel - format.main_dim);
}

template <DType kType>
__device__ __forceinline__ void convert_by_element(uint16_t* to, const RowSource& row, const RowFormat& format,
                                                   int first_channel) {
#pragma unroll 1
  for (int channel = first_channel; channel < first_channel + 8; ++channel) {
    float x = channel < format.dim ? read_channel(row, format, channel) : 0;
    if (format.rope != nullptr && channel < format.dim) {
      const int half = format.dim / 2;
      const int pair = channel < half ? channel : channel - half;
      const float partner = channel < half ? -read_channel(row, format, pair + half) : read_channel(row, format, pair);
      float sine, cosine;
      sincospif(2 * core::rope_turns(core::rope_frequency(*format.rope, pair, format.dim), row.position), &sine,
                &cosine);
      x = x * cosine + partner * sine;
    }
    *to++ = static_cast<uint16_t>(ptx::pack<kType>(x, 0));
  }
}

// Eight 16-bit channels at any even address, with zeros after the first `available`.
__device__ __forceinline__ uint4 gather_chunk(const char* from, int available) {
  const auto element = [&](int k) -> uint32_t {
    return k < available ? __ldca(reinterpret_cast<const uint16_t*>(from) + k) : 0;
  };
  const auto pair = [&](int k) { return element(k) | element(k + 1) << 16; };
  return {pair(0), pair(2), pair(4), pair(6)};
}

template <DType kType>
__device__ __forceinline__ void load_chunk(char* to, const RowSource& row, const RowFormat& format, int channel) {
  const bool is_main = channel < format.main_dim;
  const int available = (is_main ? format.main_dim : format.dim) - channel;
  const bool is_16_bit = format.dtype == kType;
  const char* from =
      is_main ? row.main + (channel << is_16_bit) : row.tail + ((channel - format.main_dim) << is_16_bit);
  const bool is_one_piece = format.rope == nullptr && (available >= 8 || channel + available == format.dim);
  uint4& chunk = *reinterpret_cast<uint4*>(to);

  if (row.main == nullptr || available <= 0) {
    chunk = {};
  } else if (is_one_piece && format.is_aligned && available >= 8) {
    if (is_16_bit) return ptx::cp_async_16(ptx::shared_address(to), from, true);
    const uint2 codes = *reinterpret_cast<const uint2*>(from);
    chunk = format.dtype == DType::kE4M3 ? ptx::dequantise_to<kType, DType::kE4M3>(codes)
                                         : ptx::dequantise_to<kType, DType::kE5M2>(codes);
  } else if (is_one_piece && is_16_bit) {
    chunk = gather_chunk(from, available);
  } else {
    convert_by_element<kType>(reinterpret_cast<uint16_t*>(to), row, format, channel);
  }
}

// By the whole block. The tile is complete after `cp_async_wait_all` and a barrier.
template <DType kType, int kThreads, class SourceOfRow>
__device__ __forceinline__ void load_tile(char* tile, int rows, int row_bytes, const RowFormat& format,
                                          SourceOfRow source_of_row) {
  const int padded_dim = core::round_up(format.dim, 16);
  // Rows that cannot be copied asynchronously cost a trip to memory per pass, so short ones get fewer lanes each.
  const int lane_bits = padded_dim <= 16 ? 1 : (padded_dim <= 32 ? 2 : (kThreads > 128 ? 4 : 3));
  const int lanes_per_row = 1 << lane_bits;
  const int first_channel = (threadIdx.x & (lanes_per_row - 1)) * 8;
  const bool is_plain_copy =
      format.dtype == kType && format.is_aligned && format.rope == nullptr && format.main_dim == padded_dim;
  const int rows_per_pass = kThreads >> lane_bits;
  if (format.dtype == kType && !format.is_aligned && format.rope == nullptr && format.main_dim == format.dim) {
    // Two passes share a trip to memory.
#pragma unroll 1
    for (int row = threadIdx.x >> lane_bits; row < rows; row += 2 * rows_per_pass) {
      const int other_row = row + rows_per_pass < rows ? row + rows_per_pass : row;
      const char *first = source_of_row(row).main, *second = source_of_row(other_row).main;
#pragma unroll 1
      for (int channel = first_channel; channel < padded_dim; channel += 8 * lanes_per_row) {
        const auto gather = [&](const char* from) {
          return gather_chunk(from + 2 * channel, from != nullptr ? format.dim - channel : 0);
        };
        const uint4 chunks[] = {gather(first), gather(second)};
        *reinterpret_cast<uint4*>(tile + row * row_bytes + 2 * channel) = chunks[0];
        *reinterpret_cast<uint4*>(tile + other_row * row_bytes + 2 * channel) = chunks[1];
      }
    }
    return;
  }
#pragma unroll 1
  for (int row = threadIdx.x >> lane_bits; row < rows; row += rows_per_pass) {
    const RowSource source = source_of_row(row);
    char* to = tile + row * row_bytes;
    if (is_plain_copy && source.main != nullptr) {
#pragma unroll 3
      for (int channel = first_channel; channel < padded_dim; channel += 8 * lanes_per_row) {
        ptx::cp_async_16(ptx::shared_address(to + 2 * channel), source.main + 2 * channel, true);
      }
    } else {
#pragma unroll 1
      for (int channel = first_channel; channel < padded_dim; channel += 8 * lanes_per_row) {
        load_chunk<kType>(to + 2 * channel, source, format, channel);
      }
    }
  }
}

// The same for the first `dim` channels of records, whose tails are their scales.
template <DType kType, int kThreads, class SourceOfRow>
__device__ __forceinline__ void load_records(char* tile, int rows, int row_bytes, const core::Record& record, int dim,
                                             SourceOfRow source_of_row) {
#pragma unroll 1
  for (int row = threadIdx.x / kWarpSize; row < rows; row += kThreads / kWarpSize) {
    const RowSource source = source_of_row(row);
    const auto value = [&](int channel) {
      return source.main != nullptr ? record.value(source.main, source.tail, channel) : 0;
    };
#pragma unroll 2
    for (int pair = ptx::lane_index(); 2 * pair < dim; pair += kWarpSize)
      reinterpret_cast<uint32_t*>(tile + row * row_bytes)[pair] =
          ptx::pack<kType>(value(2 * pair), value(2 * pair + 1));
  }
}

}  // namespace rapt::gpu::general
