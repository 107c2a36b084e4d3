// The decode program's tiles and forms. Its shared memory is a control block, the warps' results, their queries
// and their stages.
#pragma once

#include "core/append_problem.h"
#include "cuda/common/params.h"

namespace rapt::gpu::decode {

inline constexpr int kWarpRows = 8;  // packed query rows per math warp: the N of mma.sync
inline constexpr int kTileRows = 32;
inline constexpr int kMaxMathWarps = 8;
inline constexpr int kMostBlocksPerSm = 2;  // which then have half of those each
inline constexpr int kStagesPerWarp = 2;    // one is read while the other arrives
inline constexpr int kControlBytes = 6400;
// For new rows and an early prefetch. Registers are handed out by four warps, so three beside the scheduler cost none.
inline constexpr int kStoringThreads = 3 * kWarpSize;

// A storing thread takes a run of eight channels of K, and the same of V.
struct NewRowParams {
  int threads;
  int members;  // a block takes every so many KV heads
  core::Divisor threads_of_row;
  core::Divisor runs;  // of a head
  core::IndexArray slots;
  uint32_t slot_count;
  core::Divisor page_size;
  DType dtype;
  core::AppendSide sides[2];
};

struct PrefetchParams {
  static constexpr int kPieceBytes = 2048;

  const char* data;
  int pieces;
  int early_pieces;     // the first so many trickle in from the call's start
  int early_clocks;     // from one of a block's to the next
  int most_early_keys;  // of the first item of a block that takes part in that
};

struct ChoreParams {
  NewRowParams new_rows;
  PrefetchParams prefetch;
};

// The K or V rows of a stage, whose 16-byte chunks are swizzled.
struct Rows {
  int bytes;  // of each

  RAPT_HOST_DEVICE constexpr bool fill_lines() const { return bytes % 128 == 0; }

  // Any eight consecutive rows put a given chunk in eight different groups of banks.
  RAPT_HOST_DEVICE constexpr uint32_t chunk_offset(int row, int chunk) const {
    return row * bytes + 16 * (chunk ^ (fill_lines() ? row % 8 : row / 2 % 4));
  }

  // From the address of (row, chunk) to that of (row + rows, chunk + chunks), with one XOR at most. The two rows, and
  // the two chunks, must have no bit in common, and the first row must start at a multiple of 128.
  RAPT_HOST_DEVICE constexpr uint32_t moved(uint32_t address, int rows, int chunks) const {
    const uint32_t offset = chunk_offset(rows, chunks), swizzled = fill_lines() ? 0x70 : 0x30;
    return (address ^ (offset & swizzled)) + (offset & ~swizzled);
  }
};

// A stage holds the K rows of one KV block, then its V rows.
struct Layout {
  int dim;
  int v_dim;
  int channel_bytes;

  RAPT_HOST_DEVICE constexpr Rows keys() const { return {dim * channel_bytes}; }
  RAPT_HOST_DEVICE constexpr Rows values() const { return {v_dim * channel_bytes}; }

  // Above dim 128 a warp needs more registers than eight could have. A GPU with little shared memory runs fewer.
  RAPT_HOST_DEVICE constexpr int most_math_warps() const { return v_dim <= 128 ? kMaxMathWarps : kMaxMathWarps / 2; }
  RAPT_HOST_DEVICE constexpr int most_usual_threads() const { return (most_math_warps() + 1) * kWarpSize; }
  // So that a block has 64 KB in flight or more, as far as a key per lane allows.
  RAPT_HOST_DEVICE constexpr int kv_block_keys() const {
    return core::lesser(kWarpSize, (32 << 10) / most_math_warps() / values().bytes);
  }
  RAPT_HOST_DEVICE constexpr int values_offset() const { return kv_block_keys() * keys().bytes; }
  RAPT_HOST_DEVICE constexpr int stage_bytes() const { return values_offset() + kv_block_keys() * values().bytes; }

  RAPT_HOST_DEVICE constexpr int slot_floats() const { return kTileRows * partial_row_floats(v_dim); }
  RAPT_HOST_DEVICE constexpr int results_bytes(int math_warps) const {
    return math_warps * kWarpRows * partial_row_floats(v_dim) * 4;
  }
  // Padded, so that reading fragments meets no bank twice.
  RAPT_HOST_DEVICE constexpr int query_pitch() const { return 2 * dim + 32 / channel_bytes; }
  RAPT_HOST_DEVICE constexpr int stages_offset(int math_warps) const {
    return kControlBytes + results_bytes(math_warps) + math_warps * kWarpRows * query_pitch();
  }
  constexpr int total_bytes(int math_warps) const {
    return stages_offset(math_warps) + math_warps * kStagesPerWarp * stage_bytes();
  }
};

// A jump over code that does not run is a trip to DRAM, so the usual calls have forms without it.
enum class Form : core::uint8_t {
  kOneItem,  // plain, for a block with a single work item
  kPlain,    // without fresh keys, masks, rare score rules, odd outputs, tracing, or rows shorter than the tiles
  kAny,
};

template <DType kCacheType, int kHeadDim, int kValueDim, Form kForm, Sparsity kSparsity>
struct Config {
  static constexpr bool kHasLists = kSparsity != Sparsity::kDense;
  static constexpr bool kIsPlain = kForm != Form::kAny;
  static constexpr bool kHasOneItem = kForm == Form::kOneItem;
  static constexpr DType kCache = kCacheType;
  static constexpr int kDim = kHeadDim;
  static constexpr int kVDim = kValueDim;
  static constexpr bool kIsFp8 = core::is_fp8(kCache);
  static constexpr DType kMath = kIsFp8 ? DType::kFloat16 : kCache;  // see query_scaling.cuh
  static constexpr int kChannelBytes = core::size_of(kCache);
  static constexpr int kKvBlockKeys = Layout{kDim, kVDim, kChannelBytes}.kv_block_keys();

  static RAPT_HOST_DEVICE constexpr Layout layout() { return {kDim, kVDim, kChannelBytes}; }
  // Whether a row of `dim` channels has this one. What it lacks of the tiles is zeros.
  static RAPT_HOST_DEVICE constexpr bool has_channel(int channel, int dim) { return kIsPlain || channel < dim; }
};

}  // namespace rapt::gpu::decode
