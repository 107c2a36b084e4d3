// A block's record of its items, in shared memory. One thread keeps it, or all lanes of one warp with the same stores.
#pragma once

#include "cuda/common/params.h"
#include "cuda/ptx/barrier.cuh"

namespace rapt::gpu {

template <bool kIsKeptByWarp>
class BasicTracer {
 public:
  __device__ void init() { writer_ = {}; }

  __device__ __forceinline__ void begin(const AttentionParams& params, bool is_keeper, core::Event event) {
    if (!is_on(params) || !is_keeper) return;
    ptx::griddepcontrol_wait();  // the work before may be clearing the buffer
    update([&](core::TraceWriter& writer) { writer.begin(ptx::unhoisted(params).problem.trace, now(), event); });
  }

  __device__ __forceinline__ void begin(const AttentionParams& params, bool is_keeper, const core::WorkItem& item) {
    if (is_on(params)) begin(params, is_keeper, core::event_of_request(item.request.q_count, params.extents.group));
  }

  __device__ __forceinline__ void end(const AttentionParams& params, bool is_keeper) {
    if (!is_on(params) || !is_keeper) return;
    update([&](core::TraceWriter& writer) { writer.end(ptx::unhoisted(params).problem.trace, now()); });
  }

  static __device__ bool is_on(const AttentionParams& params) {
    return __builtin_expect(params.problem.trace.words != nullptr, false);
  }

 private:
  static __device__ core::Stamp now() {
    return {ptx::block_index(), ptx::block_count(), ptx::smid(), ptx::globaltimer()};
  }

  template <class Change>
  __device__ __forceinline__ void update(Change change) {
    if constexpr (!kIsKeptByWarp) return change(writer_);
    core::TraceWriter own = writer_;
    __syncwarp();
    change(own);
    writer_ = own;
    __syncwarp();
  }

  core::TraceWriter writer_;
};

using Tracer = BasicTracer<false>;
using WarpTracer = BasicTracer<true>;

}  // namespace rapt::gpu
