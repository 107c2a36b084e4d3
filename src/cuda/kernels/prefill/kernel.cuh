// Prefill: many packed rows per KV head, so the time is that of the tensor cores.
//
// Warps      a producer warpgroup (scheduler, Q loader, K loader, V loader), then a consumer warpgroup per 64 rows.
// Registers  56 for the producer; 224 for each of two consumers, or 152 of three.
// Memory     see layout.h: up to 224 KB of Q, K and V tiles.
//
// Barrier       arrivals               from                              awaited by
// job full      1                      the scheduler                     all other warps
// job empty     one per other warp     those warps                       the scheduler
// wants job     1                      the K loader, near a job's end    the scheduler, before it claims from the queue
// Q, K, V full  1, and the bytes       the loader                        the consumers
// Q, K, V empty one per consumer warp  those warps                       the loader
// turn (named)  two warpgroups         the one that has just issued      the one that issues next
#pragma once

#include "cuda/kernels/prefill/epilogue.cuh"
#include "cuda/kernels/prefill/loader.cuh"
#include "cuda/kernels/prefill/scheduler.cuh"
#include "cuda/kernels/prefill/softmax.cuh"
#include "cuda/ptx/wgmma.cuh"

namespace rapt::gpu::prefill {

template <class C>
class Consumer {
 public:
  __device__ __forceinline__ Consumer(const AttentionParams& params, Shared<C>& shared, int group)
      : params_(params), shared_(shared), group_(group) {}

  __device__ __forceinline__ void run() {
    if (group_ == C::kGroups - 1) pass_turn();
    ptx::wait_for_previous_kernel();
    shared_.jobs.for_each([&](const Job& job) {
      if (group_ * kGroupRows < job.item.rows()) {
        attend(job);
      } else {
        stand_by(job);
      }
    });
  }

 private:
  using Scores = typename Softmax<C>::Scores;
  using Probabilities = uint32_t[C::kStepKeys / 4];
  using Output = float[C::kVDim / 2];

  // Starting the softmax under the warpgroup's own second product keeps P's registers busy, which not every tile
  // affords.
  static constexpr bool kOverlapsOwnOutput = C::kVDim == 128;

  // Warpgroups issue their products in turn, so that each one's softmax runs under another's products.
  __device__ __forceinline__ void wait_for_turn() const { ptx::sync_threads(kPrefillTurn + group_, 2 * kGroupThreads); }
  __device__ __forceinline__ void pass_turn() const {
    ptx::arrive_at(kPrefillTurn + (group_ + 1 == C::kGroups ? 0 : group_ + 1), 2 * kGroupThreads);
  }

  template <class AnyRing>
  static __device__ __forceinline__ void release(AnyRing& ring, RingPosition at) {
    if (lane_index() == 0) ring.release(at);
  }

  __device__ __forceinline__ void issue_scores(Scores& s, const Job& job) const {
    const uint32_t own_rows =
        ptx::shared_address(shared_.q[job.q_stage<C>().stage()]) + group_ * kGroupRows * kPanelRowBytes;
    const auto q = ptx::Operand::at(own_rows).renewed();
    const auto k = ptx::Operand::at(ptx::shared_address(shared_.k[at_.stage()])).renewed();
    ptx::wgmma_fence();
    ptx::wgmma<C::kType, false>(s, q, k);
#pragma unroll
    for (int j = 1; j < C::kDim / 16; ++j) {
      ptx::wgmma<C::kType, true>(s, q + (j / 4 * C::kQPanelBytes + j % 4 * 32),
                                 k + (j / 4 * C::kKeyPanelBytes + j % 4 * 32));
    }
    ptx::wgmma_commit();
  }

  __device__ __forceinline__ void issue_output(Output& o, Probabilities& p, RingPosition at) const {
    const auto v = ptx::Operand::at(ptx::shared_address(shared_.v[at.stage]), C::kKeyPanelBytes).renewed();
    ptx::wgmma_fence();
#pragma unroll
    for (int j = 0; j < C::kStepKeys / 16; ++j) ptx::wgmma<C::kType>(o, p + 4 * j, v + j * 16 * kPanelRowBytes);
    ptx::wgmma_commit();
  }

  __device__ __forceinline__ void finish_output(Output& o, Probabilities& p, RingPosition at) const {
    ptx::wgmma_wait<0>();
    ptx::pin(o);
    ptx::pin(p);
    release(shared_.rings[kValues], at);
  }

  // The accumulator's layout is that of the next product's first operand.
  static __device__ __forceinline__ void narrow(Probabilities& p, const Scores& s) {
#pragma unroll
    for (int i = 0; i < C::kStepKeys / 4; ++i) p[i] = ptx::pack<C::kType>(s[2 * i], s[2 * i + 1]);
    ptx::pin(p);
  }

  // Each step's scores are issued together with the previous step's output.
  __device__ __forceinline__ void attend_to_keys(const Job& job, Softmax<C>& softmax, Output& o) {
    const int steps = job.steps;
    const bool takes_turns = job.item.rows() > C::kRows - kGroupRows;
    Scores s;
    Probabilities p;

    shared_.q_ring.wait_until_full(job.q_stage<C>());
    shared_.rings[kKeys].wait_until_full(at_);
    issue_scores(s, job);
    ptx::wgmma_wait<0>();
    ptx::pin(s);
    release(shared_.rings[kKeys], at_);
    if (steps == 1) release(shared_.q_ring, job.q_stage<C>());
    softmax.step(s, 0);
    narrow(p, s);
    ptx::pin(o);

#pragma unroll 1
    for (int step = 1; step < steps; ++step) {
      ++at_;
      const RingPosition previous = at_.previous();
      shared_.rings[kKeys].wait_until_full(at_);
      shared_.rings[kValues].wait_until_full(previous);
      if (takes_turns) wait_for_turn();
      issue_scores(s, job);
      issue_output(o, p, previous);
      if (takes_turns) pass_turn();
      ptx::wgmma_wait<1>();
      ptx::pin(s);
      release(shared_.rings[kKeys], at_);
      if (step == steps - 1) release(shared_.q_ring, job.q_stage<C>());
      if constexpr (!kOverlapsOwnOutput) finish_output(o, p, previous);
      softmax.step(s, step);
      ptx::pin(s);
      if constexpr (kOverlapsOwnOutput) finish_output(o, p, previous);
      narrow(p, s);
      softmax.rescale(o);
      ptx::pin(o);
    }

    shared_.rings[kValues].wait_until_full(at_);
    issue_output(o, p, at_);
    finish_output(o, p, at_);
    ++at_;
  }

  __device__ __forceinline__ void attend(const Job& job) {
    Softmax<C> softmax(params_.problem, shared_.assignment.lookup, job);
    Output o;
    ptx::clear(o);
    if (job.steps > 0) attend_to_keys(job, softmax, o);
    core::SoftmaxState states[] = {softmax.final_state(0), softmax.final_state(1)};
    Epilogue<C>(params_, job.item).run(o, states, softmax.output_unit());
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
  RingCounter<C::kStages> at_;
};

template <class C>
__device__ __forceinline__ void init_barriers(Shared<C>& shared) {
  shared.jobs.init(3 + C::kConsumerWarps);
  shared.wants_job.init(1);
  for (int stage = 0; stage < C::kQStages; ++stage) shared.q_ring.init_stage(stage, 1, C::kConsumerWarps);
  for (auto& ring : shared.rings) {
    for (int stage = 0; stage < C::kStages; ++stage) ring.init_stage(stage, 1, C::kConsumerWarps);
  }
}

template <DType kType, int kDim>
__global__ void __launch_bounds__(Layout{kDim}.threads(), 1)
    kernel(const __grid_constant__ AttentionParams params, const __grid_constant__ TensorMaps maps) {
  using C = Config<kType, kDim>;
  static_assert(sizeof(Shared<C>) <= Layout{kDim}.total_bytes());
  extern __shared__ __align__(1024) char memory[];
  auto& shared = *reinterpret_cast<Shared<C>*>(memory);
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarpSize, 0);
  // Planning comes first, while the scheduler still has the registers for it.
  if (warp == 0) fetch_assignment(params, blockIdx.x, shared.planning, shared.assignment, shared.entries_before);
  if (threadIdx.x == kWarpSize) init_barriers(shared);
  ptx::fence_async_proxy();
  __syncthreads();

  if (warp < kGroupThreads / kWarpSize) {
    ptx::shrink_registers<56>();
    if (warp == 0) {
      run_scheduler(params, shared);
    } else if (warp == 1) {
      run_q_loader(params, maps, shared);
    } else if (C::kDim == C::kVDim || warp == 2) {
      KeyLoader<C, C::kDim>(params, maps, shared, warp == 2 ? kKeys : kValues).run();
    } else {
      KeyLoader<C, C::kVDim>(params, maps, shared, kValues).run();
    }
  } else {
    ptx::grow_registers<C::kGroups == 2 ? 224 : 152>();
    Consumer<C>(params, shared, warp / 4 - 1).run();
  }
  if (ptx::timed_out()) report(params.fault_word, core::Fault::of(core::FaultKind::kTimeOut, blockIdx.x, 0));
}

}  // namespace rapt::gpu::prefill
