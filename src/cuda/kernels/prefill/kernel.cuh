// Prefill: many packed rows per KV head, so the time is that of the tensor cores.
//
// Warps      a producer warpgroup (scheduler, Q loader, K loader, V loader), then a consumer warpgroup per 64 rows.
// Registers  72 and 216 for the producer and each consumer; at dim 256, 56 and 224; with three consumers, 56 and 152.
// Memory     see layout.h: up to 224 KB of Q, K and V tiles.
//
// Barrier       arrivals               from                              awaited by
// job full      1                      the scheduler                     all other warps
// job empty     one per other warp     those warps                       the scheduler
// wants job     1                      the K loader, near a job's end    the scheduler, before it claims from the queue
// Q full        1, and the bytes       the Q loader                      the consumers
// K, V full     32, and the bytes      a loader's lanes                  the consumers
// Q, K, V empty one per consumer warp  those warps                       the loader
// turn (named)  two warpgroups         the one that has just issued      the one that issues next
#pragma once

#include "cuda/kernels/prefill/epilogue.cuh"
#include "cuda/kernels/prefill/loader.cuh"
#include "cuda/kernels/prefill/scheduler.cuh"
#include "cuda/parts/tile/softmax.cuh"

namespace rapt::gpu::prefill {

template <class C>
class Consumer {
 public:
  __device__ __forceinline__ Consumer(const AttentionParams& params, Shared<C>& shared, int group, bool must_fence)
      : params_(params), shared_(shared), group_(group), must_fence_(must_fence) {}

  __device__ __forceinline__ void run() {
    if (group_ == C::kGroups - 1) pass_turn();
    ptx::wait_for_previous_kernel();
    shared_.jobs.for_each([&](const Job& job) {
      if (group_ * kGroupRows < job.item.rows()) {
        shared_.tracer.begin(params_, Place::own().thread == 0, job.item);
        attend(job);
        shared_.tracer.end(params_, Place::own().thread == 0);
      } else {
        stand_by(job);
      }
    });
  }

 private:
  using Scores = typename Softmax<C>::Scores;
  using Probabilities = typename Softmax<C>::Probabilities;
  using Output = float[C::kVDim / 2];

  // Warpgroups issue their products in turn, so that each one's softmax runs under another's products.
  __device__ __forceinline__ void wait_for_turn() const { ptx::sync_threads(kPrefillTurn + group_, 2 * kGroupThreads); }
  __device__ __forceinline__ void pass_turn() const {
    ptx::arrive_at(kPrefillTurn + (group_ + 1 == C::kGroups ? 0 : group_ + 1), 2 * kGroupThreads);
  }

  template <class AnyRing>
  static __device__ __forceinline__ void release(AnyRing& ring, RingPosition at) {
    if (ptx::is_elected_lane()) ring.release(at);
  }

  __device__ ptx::Operand queries(const Job& job) const {
    return operand(shared_.q, job.q_stage<C>().stage() * sizeof shared_.q[0] + group_ * kGroupRows * kPanelRowBytes);
  }
  __device__ ptx::Operand keys(RingPosition at) const { return operand(shared_.k, at.stage * sizeof shared_.k[0]); }
  __device__ ptx::Operand values(RingPosition at) const {
    return operand(shared_.v, at.stage * sizeof shared_.v[0], C::kKeyPanelBytes);
  }

  static __device__ __forceinline__ void issue_scores(Scores& s, ptx::Operand q, ptx::Operand k) {
    ptx::wgmma_fence();
    ptx::wgmma_scores<C::kType, false>(s, q, k);
#pragma unroll
    for (int j = 1; j < C::kDim / 16; ++j) {
      ptx::wgmma_scores<C::kType, true>(s, q + (j / 4 * C::kQPanelBytes + j % 4 * 32),
                                        k + (j / 4 * C::kKeyPanelBytes + j % 4 * 32));
    }
    ptx::wgmma_commit();
  }

  static __device__ __forceinline__ void issue_output(Output& o, Probabilities& p, ptx::Operand v) {
    ptx::wgmma_fence();
#pragma unroll
    for (int j = 0; j < C::kStepKeys / 16; ++j) ptx::wgmma_values<C::kType>(o, p + 4 * j, v + j * 16 * kPanelRowBytes);
    ptx::wgmma_commit();
  }

  __device__ __forceinline__ void finish_output(Output& o, Probabilities& p, RingPosition at) const {
    ptx::wgmma_wait<0>();
    ptx::pin(o);
    ptx::pin(p);
    release(shared_.rings[kValues], at);
  }

  // Leaves the last step's probabilities in `p`. Each step's scores are issued with the previous step's output.
  __device__ __forceinline__ void attend_to_keys(const Job& job, Softmax<C>& softmax, Output& o, Probabilities& p) {
    // With a single buffer for Q, the next job's has to be on its way as early as can be.
    constexpr bool kHurriesQ = C::kQStages == 1;
    const int steps = job.steps;
    Scores s;
    const auto rescale_output = [&](const float(&factors)[2]) { rescale(o, factors); };

    const ptx::Operand first_q = queries(job), first_k = keys(at_);
    shared_.q_ring.wait_until_full(job.q_stage<C>());
    shared_.rings[kKeys].wait_until_full(at_);
    if (must_fence_) ptx::fence_async_proxy();
    issue_scores(s, first_q, first_k);
    softmax.prepare(0);
    ptx::wgmma_wait<0>();
    ptx::pin(s);
    release(shared_.rings[kKeys], at_);
    if (kHurriesQ && steps == 1) release(shared_.q_ring, {});
    softmax.template step<true>(p, s, 0, rescale_output);
    ptx::pin(p);
    ptx::pin(o);

#pragma unroll 1
    for (int step = 1; step < steps; ++step) {
      const RingPosition previous = at_;
      ++at_;
      const ptx::Operand q = queries(job), k = keys(at_), v = values(previous);
      const bool takes_turns = job.has_rows_for_all;
      shared_.rings[kKeys].wait_until_full(at_);
      if (must_fence_) {
        shared_.rings[kValues].wait_until_full(previous);
        ptx::fence_async_proxy();
      }
      if (takes_turns) wait_for_turn();
      issue_scores(s, q, k);
      shared_.rings[kValues].wait_until_full(previous);
      issue_output(o, p, v);
      if (takes_turns) pass_turn();
      ptx::wgmma_wait<1>();
      ptx::pin(s);
      release(shared_.rings[kKeys], at_);
      if (kHurriesQ && step == steps - 1) release(shared_.q_ring, {});
      if (C::kHasSpareRegisters) softmax.prepare(step);
      finish_output(o, p, previous);
      if (!C::kHasSpareRegisters) softmax.prepare(step);
      softmax.template step<false>(p, s, step, rescale_output);
      ptx::pin(p);
      ptx::pin(o);
    }
    if (!kHurriesQ) release(shared_.q_ring, job.q_stage<C>());
  }

  __device__ __forceinline__ void attend(const Job& job) {
    Softmax<C> softmax(params_, shared_.assignment.lookup, job);
    Epilogue<C> epilogue(params_, job);
    const auto prepare_epilogue = [&] {
      epilogue.prepare({softmax.final_state(0), softmax.final_state(1)}, softmax.output_unit());
    };
    Output o;
    ptx::clear(o);
    if (job.steps > 0) {
      Probabilities p;
      attend_to_keys(job, softmax, o, p);
      const ptx::Operand v = values(at_);
      shared_.rings[kValues].wait_until_full(at_);
      if (must_fence_) ptx::fence_async_proxy();
      issue_output(o, p, v);
      prepare_epilogue();
      finish_output(o, p, at_);
      ++at_;
    } else {
      prepare_epilogue();
    }
    epilogue.run(o, shared_.tracer);
  }

  // A warpgroup without rows only keeps the rings turning.
  __device__ __forceinline__ void stand_by(const Job& job) {
    const auto pass = [](auto& ring, RingPosition at) {
      ring.wait_until_full(at);
      __syncwarp();
      release(ring, at);
    };
    if (job.steps == 0) return;
    pass(shared_.q_ring, job.q_stage<C>());
#pragma unroll 1
    for (int step = 0; step < job.steps; ++step, ++at_) {
      pass(shared_.rings[kKeys], at_);
      pass(shared_.rings[kValues], at_);
    }
  }

  const AttentionParams& params_;
  Shared<C>& shared_;
  int group_;
  bool must_fence_;  // loaders publish copies that are still in flight, and so cannot fence them
  RingCounter<C::kStages> at_;
};

template <class C>
__device__ __forceinline__ void init_barriers(Shared<C>& shared) {
  shared.jobs.init(3 + C::kConsumerWarps);
  shared.wants_job.init(1);
  shared.tracer.init();
  for (int stage = 0; stage < C::kQStages; ++stage) shared.q_ring.init_stage(stage, 1, C::kConsumerWarps);
  for (auto& ring : shared.rings) {
    for (int stage = 0; stage < C::kStages; ++stage) ring.init_stage(stage, kWarpSize, C::kConsumerWarps);
  }
}

// By the whole block, whose index is its worker's. `memory` starts at a multiple of 1024.
template <class C>
__device__ __forceinline__ void run(const AttentionParams& params, const TensorMaps& maps, char* memory) {
  static_assert(sizeof(Shared<C>) <= Layout{C::kDim}.total_bytes());
  constexpr int kProducerRegisters = C::kVDim == 128 ? 72 : 56;
  auto& shared = *reinterpret_cast<Shared<C>*>(memory);
  if (threadIdx.x == blockDim.x - 1) init_barriers(shared);
  if (threadIdx.x >= kGroupThreads) {
    // Rows that Q's box never reaches must not hold NaN, which would send every step down the softmax's slow path.
    const int chunks = params.tiling.tile_rows() < C::kRows ? sizeof shared.q / 16 : 0;
    for (int i = Place::own().thread; i < chunks; i += C::kGroups * kGroupThreads)
      reinterpret_cast<uint4*>(shared.q)[i] = {};
    ptx::fence_async_proxy();
  }
  // Planning comes first, while the scheduler still has the registers for it.
  static_assert(sizeof(Assignment) + sizeof shared.entries_before <= 8 * kMemoWords);
  start_block(params, ptx::unhoisted(shared.planning), shared.start, shared.assignment, +shared.entries_before,
              {shared.entries_before, params.batch.requests / 2 + 1}, [] {});

  const int warp = uniform(ptx::thread_index() / kWarpSize);
  if (warp < kGroupWarps) {
    ptx::shrink_registers<kProducerRegisters>();
    if (warp == 0) {
      run_scheduler(params, shared);
    } else if (warp == 1) {
      run_q_loader(params, maps, shared);
    } else {
      KeyLoader<C>(params, maps, shared, warp == 2 ? kKeys : kValues).run();
    }
  } else {
    ptx::grow_registers<C::kGroups == 2 ? (504 - kProducerRegisters) / 2 : 152>();
    Consumer<C>(params, shared, warp / 4 - 1, maps.streams_cached_rows).run();
  }
  if (ptx::timed_out()) report(params.fault_word, core::Fault::of(core::FaultKind::kTimeOut, blockIdx.x, 0));
}

template <DType kType, int kDim>
__global__ void __launch_bounds__(Layout{kDim}.threads(), 1)
    kernel(const __grid_constant__ AttentionParams params, const __grid_constant__ TensorMaps maps) {
  extern __shared__ __align__(1024) char block_memory[];
  run<Config<kType, kDim>>(params, maps, block_memory);
}

}  // namespace rapt::gpu::prefill
