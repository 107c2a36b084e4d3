// What a decode launch does for its layer besides attention: it stores a few new rows, and prefetches what follows.
#pragma once

#include "cuda/common/faults.cuh"
#include "cuda/common/quantise.cuh"
#include "cuda/common/threads.cuh"
#include "cuda/kernels/decode/config.h"
#include "cuda/ptx/copy.cuh"

namespace rapt::gpu::decode {

__device__ __forceinline__ int threads_meeting_after_stores(const AttentionParams& params) {
  return params.math_warps * kWarpSize + kStoringThreads;
}

// By the storing threads, while the others fetch their plan and their page ids. A block may read any slot, also one
// that another request's row goes to. So that it need wait for no other block, it stores every row itself, for all KV
// heads that its place in the team can meet. Blocks then write the same bytes to the same places.
template <DType kCache>
__device__ __forceinline__ void store_new_rows(const AttentionParams& params, const NewRowParams& rows, int thread) {
  const int member = rows.members > 1 ? params.tiling.by_team.remainder(ptx::block_index()) : 0;
  ptx::griddepcontrol_wait();
  if (!params.stores_new_rows) return;
#pragma unroll 1
  for (; thread < rows.threads; thread += kStoringThreads) {
    const int row = rows.threads_of_row.quotient(thread), in_row = thread - row * rows.threads_of_row.value;
    const core::IndexArray::Fetched fetched_slot = rows.slots.fetch(row * rows.slots.stride);
    const int head = rows.runs.quotient(in_row) * rows.members + member, channel = rows.runs.remainder(in_row) * 8;
    uint4 runs[2];
    float scales[2];
#pragma unroll
    for (int nth = 0; nth < 2; ++nth) {
      const core::AppendSide& side = rows.sides[nth];
      if (channel < side.dim)
        runs[nth] = __ldcg(reinterpret_cast<const uint4*>(side.from.row(row, head) + 2 * channel));
      if (core::is_fp8(kCache)) scales[nth] = side.scale.at(0, head);
    }
    const int64_t slot = rows.slots.value_of(fetched_slot);
    if (static_cast<uint64_t>(slot) >= rows.slot_count) {
      if (slot != -1) report(params.fault_slot, core::Fault::of(core::FaultKind::kSlot, row, slot));
      continue;
    }
    const core::KeyPlace place{rows.page_size.quotient(slot), rows.page_size.remainder(slot)};
#pragma unroll
    for (int nth = 0; nth < 2; ++nth) {
      if (channel >= rows.sides[nth].dim) continue;
      char* to = rows.sides[nth].to.row(place, head) + channel * core::size_of(kCache);
      if constexpr (core::is_fp8(kCache)) {
        *reinterpret_cast<uint2*>(to) = quantise(runs[nth], rows.dtype, kCache, scales[nth]);
      } else {
        *reinterpret_cast<uint4*>(to) = runs[nth];
      }
    }
  }
  __syncwarp();
  ptx::bar_arrive(kDecodeStores, threads_meeting_after_stores(params));
}

__device__ __forceinline__ void prefetch_piece(const PrefetchParams& prefetch, int piece) {
  ptx::cp_async_bulk_prefetch_l2(prefetch.data + piece * PrefetchParams::kPieceBytes, PrefetchParams::kPieceBytes);
}

// As far as a stored plan tells. A block that plans for itself does not know yet.
__device__ __forceinline__ int keys_of_first_item(const AttentionParams& params) {
  if (params.block_plans == nullptr) return 0;
  const BlockStart& plan = params.block_plans[ptx::block_index()].start;
  const int keys = __ldcg(&plan.walk.item.keys.end) - __ldcg(&plan.walk.item.keys.begin);
  return __ldcg(reinterpret_cast<const char*>(&plan.has_first_item)) != 0 ? keys : 0;
}

// Then by one of them. Memory is idle for most of a short call. A burst would hold up its keys, but a trickle does not.
// Only the GPU knows whether the call is short, since a graph replays it at any length.
__device__ __forceinline__ void prefetch_early(const AttentionParams& params, const PrefetchParams& prefetch) {
  if (prefetch.early_pieces == 0 || keys_of_first_item(params) > prefetch.most_early_keys) return;
  auto due = static_cast<uint32_t>(clock64());
#pragma unroll 1
  for (int piece = ptx::block_index(); piece < prefetch.early_pieces; piece += ptx::block_count()) {
    while (static_cast<int>(static_cast<uint32_t>(clock64()) - due) < 0) __nanosleep(32);
    prefetch_piece(prefetch, piece);
    due += prefetch.early_clocks;
  }
}

// By the math warps.
__device__ __forceinline__ void wait_for_new_rows(const AttentionParams& params) {
  if (params.stores_new_rows) ptx::bar_sync(kDecodeStores, threads_meeting_after_stores(params));
}

// Likewise, after their last keys.
__device__ __forceinline__ void allow_prefetch(const AttentionParams& params, int warp) {
  if (params.prefetches && warp == 0) ptx::bar_arrive(kDecodeLastKeys, 2 * kWarpSize);
}

// By the scheduler warp. Memory idles from a block's last keys until the next kernel is under way. Any sooner, the
// prefetch would hold up the keys, so a block without work waits about as long as a short one takes to get those.
__device__ __forceinline__ void prefetch_what_follows(const PrefetchParams& prefetch, bool has_work) {
  constexpr int kIdleClocks = 4000;
  if (has_work) ptx::bar_sync(kDecodeLastKeys, 2 * kWarpSize);
  for (const long long start = clock64(); !has_work && clock64() - start < kIdleClocks;) __nanosleep(50);
#pragma unroll 1
  for (int piece = prefetch.early_pieces + lane_index() * ptx::block_count() + ptx::block_index();
       piece < prefetch.pieces; piece += kWarpSize * ptx::block_count())
    prefetch_piece(prefetch, piece);
}

}  // namespace rapt::gpu::decode
