// A block's record of its items. One thread keeps it, in shared memory.
#pragma once

#include "cuda/common/params.h"
#include "cuda/ptx/barrier.cuh"

namespace rapt::gpu {

class Tracer {
 public:
  __device__ void init() { writer_ = {}; }

  __device__ __forceinline__ void begin(const AttentionParams& params, bool is_keeper, core::Event event) {
    if (!is_on(params) || !is_keeper) return;
    ptx::griddepcontrol_wait();  // which may be the one that clears the buffer
    writer_.begin(ptx::unhoisted(params).problem.trace, now(), event);
  }

  __device__ __forceinline__ void begin(const AttentionParams& params, bool is_keeper, const core::WorkItem& item) {
    if (is_on(params)) begin(params, is_keeper, core::event_of_request(item.request.q_count, params.extents.group));
  }

  __device__ __forceinline__ void end(const AttentionParams& params, bool is_keeper) {
    if (is_on(params) && is_keeper) writer_.end(ptx::unhoisted(params).problem.trace, now());
  }

  static __device__ bool is_on(const AttentionParams& params) {
    return __builtin_expect(params.problem.trace.words != nullptr, false);
  }

 private:
  static __device__ core::Stamp now() {
    return {ptx::block_index(), ptx::block_count(), ptx::smid(), ptx::globaltimer()};
  }

  core::TraceWriter writer_;
};

}  // namespace rapt::gpu
