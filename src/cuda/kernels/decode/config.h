// The decode program's tiles and forms. Its shared memory is a control block, the warps' results, and their stages.
#pragma once

#include "cuda/common/params.h"

namespace rapt::gpu::decode {

inline constexpr int kWarpRows = 8;  // packed query rows per math warp: the N of mma.sync
inline constexpr int kTileRows = 32;
inline constexpr int kMaxMathWarps = 8;
inline constexpr int kStagesPerWarp = 2;  // one is read while the other arrives
inline constexpr int kControlBytes = 6144;

// A stage holds the K rows of one KV block, then its V rows. Each row's 16-byte chunks are swizzled.
struct Layout {
  int dim;
  int row_bytes;

  // Above dim 128 a warp needs more registers than eight could have. A GPU with little shared memory runs fewer.
  RAPT_HOST_DEVICE constexpr int most_math_warps() const { return dim <= 128 ? kMaxMathWarps : kMaxMathWarps / 2; }
  // So that a block has 64 KB in flight, as far as a key per lane allows.
  RAPT_HOST_DEVICE constexpr int kv_block_keys() const {
    return core::lesser(kWarpSize, (32 << 10) / most_math_warps() / row_bytes);
  }
  RAPT_HOST_DEVICE constexpr int values_offset() const { return kv_block_keys() * row_bytes; }
  RAPT_HOST_DEVICE constexpr int stage_bytes() const { return 2 * values_offset(); }

  RAPT_HOST_DEVICE constexpr int slot_floats() const { return kTileRows * partial_row_floats(dim); }
  RAPT_HOST_DEVICE constexpr int results_bytes(int math_warps) const {
    return math_warps * kWarpRows * partial_row_floats(dim) * 4;
  }
  RAPT_HOST_DEVICE constexpr int stages_offset(int math_warps) const {
    return kControlBytes + results_bytes(math_warps);
  }
  constexpr int total_bytes(int math_warps) const {
    return stages_offset(math_warps) + math_warps * kStagesPerWarp * stage_bytes();
  }

  // Any eight consecutive rows put a given chunk in eight different groups of banks.
  RAPT_HOST_DEVICE constexpr uint32_t chunk_offset(int row, int chunk) const {
    return row * row_bytes + 16 * (chunk ^ (row_bytes >= 128 ? row % 8 : row / 2 % 4));
  }

  // From the address of (row, chunk) to that of (row + rows, chunk + chunks), with one XOR at most. The two rows, and
  // the two chunks, must have no bit in common, and the stage must start at a multiple of 128.
  RAPT_HOST_DEVICE constexpr uint32_t moved(uint32_t address, int rows, int chunks) const {
    const uint32_t offset = chunk_offset(rows, chunks);
    return (address ^ (offset & 0x70)) + (offset & ~0x7FU);
  }
};

// A jump over code that does not run is a trip to DRAM, so the usual calls have forms without it.
enum class Form : core::uint8_t {
  kOneItem,  // plain, for a block with a single work item
  kPlain,    // without fresh keys, masks, rare score rules, odd outputs or tracing
  kAny,
};

template <DType kCacheType, int kHeadDim, Form kForm, Sparsity kSparsity>
struct Config {
  static constexpr bool kHasLists = kSparsity != Sparsity::kDense;
  static constexpr bool kIsPlain = kForm != Form::kAny;
  static constexpr bool kHasOneItem = kForm == Form::kOneItem;
  static constexpr DType kCache = kCacheType;
  static constexpr int kDim = kHeadDim;
  static constexpr bool kIsFp8 = core::is_fp8(kCache);
  static constexpr DType kMath = kIsFp8 ? DType::kFloat16 : kCache;  // see query_scaling.cuh
  static constexpr int kRowBytes = kDim * core::size_of(kCache);
  static constexpr int kKvBlockKeys = Layout{kDim, kRowBytes}.kv_block_keys();

  static RAPT_HOST_DEVICE constexpr Layout layout() { return {kDim, kRowBytes}; }
};

}  // namespace rapt::gpu::decode
