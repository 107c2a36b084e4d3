// The prefill kernel's consumer warpgroups, each with 64 rows.
//
// A step's softmax takes as long as the other warpgroup's products, so all that lies between it and the next products
// is lost. But a warp has issued its products some 400 clocks before they end: whatever can be done then, is.
#pragma once

#include "cuda/common/dequantise.cuh"
#include "cuda/common/softmax.cuh"
#include "cuda/kernels/prefill/epilogue.cuh"

namespace rapt::gpu::prefill {

template <class C, bool kIsSimple>
class Consumer {
 public:
  __device__ __forceinline__ Consumer(const AttentionParams& params, const TensorMaps& maps, Shared<C>& shared,
                                      int group)
      : params_(params), maps_(maps), shared_(shared), group_(group) {}

  __device__ __forceinline__ void run() {
    if (C::kPingPongs && group_ == C::kGroups - 1) pass_turn();
    look_for_job(0);
    while (next_.steps >= 0 && !ptx::timed_out()) {
      const Job& job = *next_job_;
      if (group_ * kGroupRows < next_.rows) {
        shared_.tracer.begin(params_, !kIsSimple && Place::own().thread == 0, job.item);
        attend(job);
        shared_.tracer.end(params_, !kIsSimple && Place::own().thread == 0);
      } else {
        stand_by(job);
      }
      shared_.jobs.release(next_number_ - 1, ptx::elect_sync());
    }
  }

 private:
  // Work under the products holds registers, which not every form has.
  static constexpr bool kWorksEarly = kIsSimple && C::kHasSpareRegisters;
  static constexpr int kMostPingPongSteps = 8;  // in a longer job, warpgroups fall into that order by themselves
  static constexpr bool kLooksAheadEarly = C::kVDim <= 128;
  using Softmax = tile::Softmax<C, kIsSimple, kWorksEarly ? C::kKvBlockKeys / 8 : 0>;
  using Scores = typename Softmax::Scores;
  using Probabilities = typename Softmax::Probabilities;
  using QueryStage = PipelineCounter<C::kQStages>;
  using Output = float[C::kVDim / 2];

  __device__ __forceinline__ void look_for_job(uint32_t number) {
    next_number_ = number;
    next_job_ = &shared_.jobs.wait_for(number);
    next_ = next_job_->outline;
  }
  __device__ __forceinline__ void look_past(const Job& job) { look_for_job(shared_.jobs.number_of(job) + 1); }

  // Ping-pong: warpgroups issue their products in turn, so that each one's softmax runs under another's products.
  __device__ __forceinline__ void wait_for_turn() const { ptx::bar_sync(kPingPong + group_, 2 * kGroupThreads); }
  __device__ __forceinline__ void pass_turn() const {
    ptx::bar_arrive(kPingPong + (group_ + 1 == C::kGroups ? 0 : group_ + 1), 2 * kGroupThreads);
  }

  // Loaders that publish copies while those are in flight cannot fence them.
  __device__ __forceinline__ void wait_for(Side side, PipelineState at) const {
    shared_.pipelines[side].wait_until_full(at);
    if (__builtin_expect(maps_.streams_cached_rows, false)) ptx::fence_proxy_async();
  }

  // This step's keys and the previous step's values, which are usually there, and then take no jump.
  __device__ __forceinline__ void wait_for_both() const {
    const bool are_there = shared_.pipelines[kKeys].is_full(at_) & shared_.pipelines[kValues].is_full(at_.previous());
    if (__builtin_expect(are_there & !maps_.streams_cached_rows, true)) return;
    shared_.pipelines[kKeys].wait_until_full(at_);
    wait_for(kValues, at_.previous());
  }

  template <class AnyPipeline>
  static __device__ __forceinline__ void release(AnyPipeline& pipeline, PipelineState at, bool is_due = true) {
    pipeline.release_if(ptx::elect_sync() & is_due, at);
  }

  static __device__ ptx::Operand in_stage(const void* pipeline, PipelineState at, uint32_t stage_bytes,
                                          uint32_t panel_bytes = 16) {
    return ptx::Operand::at(ptx::shared_address(pipeline), panel_bytes) + at.stage * stage_bytes;
  }
  __device__ ptx::Operand queries(PipelineState at) const {
    return in_stage(shared_.q, at, sizeof shared_.q[0]) + group_ * kGroupRows * kPanelRowBytes;
  }
  __device__ ptx::Operand keys(PipelineState at) const { return in_stage(shared_.k, at, sizeof shared_.k[0]); }
  __device__ ptx::Operand values(PipelineState at) const {
    return made_uniform(in_stage(shared_.v, at, sizeof shared_.v[0], C::kKeyPanelBytes));
  }

  static __device__ __forceinline__ void issue_scores(Scores& s, ptx::Operand q, ptx::Operand k) {
    ptx::wgmma_fence();
    ptx::wgmma_scores_of<C, false>(s, q, k);
#pragma unroll
    for (int j = 1; j < C::kQRowBytes / 32; ++j)
      ptx::wgmma_scores_of<C>(s, q + (j / 4 * C::kQPanelBytes + j % 4 * 32),
                              k + (j / 4 * C::kKeyPanelBytes + j % 4 * 32));
    ptx::wgmma_commit();
  }

  static __device__ __forceinline__ void issue_output(Output& o, Probabilities& p, ptx::Operand v) {
    // ptxas refuses an instruction that needs more registers than the block starts with.
    constexpr int kChannels = C::kHasDequantisers ? 128 : C::kVDim;
    ptx::wgmma_fence();
#pragma unroll
    for (int j = 0; j < C::kKvBlockKeys / 16; ++j) {
#pragma unroll
      for (int part = 0; part < C::kVDim / kChannels; ++part) {
        ptx::wgmma_values<C::kType>(
            reinterpret_cast<float(*)[kChannels / 2]>(o)[part], p + 4 * j,
            v + (j * 16 * kPanelRowBytes + part * kChannels / kPanelChannels * C::kKeyPanelBytes));
      }
    }
    ptx::wgmma_commit();
  }

  __device__ __forceinline__ void finish_output(Output& o, Probabilities& p, PipelineState at) const {
    ptx::wgmma_wait<0>();
    ptx::pin(o);
    ptx::pin(p);
    release(shared_.pipelines[kValues], at);
  }

  // To float16, for the rows that this warp alone reads. Returns their units.
  __device__ __forceinline__ float2 convert_queries() const {
    const QueryStage q_stage{next_.q_count};
    const uint32_t own = fragment_address(shared_.q[q_stage.stage()], Place::own().thread);
    shared_.q_pipeline.wait_until_full(q_stage);
    QueryConverter<C::kQPanelBytes> converter;
    converter.look_at(own, C::kQPanels);
    converter.settle();
    converter.convert(own, C::kQPanels);
    ptx::fence_proxy_async();
    __syncwarp();
    return converter.units();
  }

  // Leaves the last step's probabilities in `p`. Each step's scores are issued with the previous step's output.
  __device__ __forceinline__ void attend_to_keys(bool ping_pongs, Softmax& softmax, Output& o, Probabilities& p) {
    const int steps = next_.steps;
    const QueryStage q_stage{next_.q_count};
    const ptx::Operand own_q = queries(q_stage);
    ptx::Operand q = made_uniform(own_q), k = made_uniform(keys(at_));
    Scores s;
    const auto take_scores = [&](int step) {
      ptx::pin(s);
      release(shared_.pipelines[kKeys], at_);
      if (!C::kStagesOutput) release(shared_.q_pipeline, {}, step == steps - 1);
      if (!kWorksEarly) return;
      if (step > 0) softmax.prepare(step);
      softmax.apply_rules(s, step);
    };
    shared_.q_pipeline.wait_until_full(q_stage);
    wait_for(kKeys, at_);
    if (ping_pongs) wait_for_turn();
    issue_scores(s, q, k);
    if (ping_pongs) pass_turn();
    softmax.start();
    if (kWorksEarly) softmax.prepare(0);
    ptx::wgmma_wait<0>();
    take_scores(0);
    softmax.start_step(p, s, true, [] {});

#pragma unroll 1
    for (int step = 0;;) {
      if (!kWorksEarly) softmax.prepare(step), softmax.apply_rules(s, step);
      // Masking takes every predicate, and there is no register for one that ptxas would compute before it.
      const bool is_first = (C::kHasDequantisers && !C::kHasSpareRegisters ? uniform(step + lane_index()) : step) == 0;
      softmax.step(p, s, is_first, [&](const float(&factors)[2]) { rescale(o, factors); });
      ptx::pin(p);
      ptx::pin(o);
      if (++step == steps) break;
      ++at_;
      q = made_uniform(own_q), k = made_uniform(keys(at_));
      ptx::Operand v;
      // Three warpgroups have short steps, and their pipeline is deep. Two have time, and their values come late.
      if (C::kGroups > 2) {
        v = values(at_.previous()), wait_for_both();
      } else {
        wait_for(kKeys, at_);
      }
      if (ping_pongs) wait_for_turn();
      issue_scores(s, q, k);
      if (C::kGroups == 2) v = values(at_.previous()), wait_for(kValues, at_.previous());
      issue_output(o, p, v);
      if (ping_pongs) pass_turn();
      ptx::wgmma_wait<1>();
      take_scores(step);
      softmax.start_step(p, s, false, [&] { finish_output(o, p, at_.previous()); });
    }
  }

  __device__ __forceinline__ void attend(const Job& job) {
    Softmax softmax(params_, shared_.scheduler.assignment.lookup, job);
    Epilogue<C> epilogue(params_, job);
    const auto end_softmax = [&] {
      epilogue.take({softmax.final_state(0), softmax.final_state(1)}, softmax.output_unit());
    };
    if (C::dequantises(kKeys) && params_.problem.dims.dtype == DType::kBFloat16 && next_.steps > 0)
      softmax.take_query_units(convert_queries());
    Output o;
    ptx::clear(o);
    if (next_.steps > 0) {
      const bool ping_pongs = C::kPingPongs && next_.rows > C::kRows - kGroupRows && next_.steps <= kMostPingPongSteps;
      Probabilities p;
      if (kWorksEarly) ptx::clear(p);  // ptxas keeps a register alive from the start if a path leaves it unset
      attend_to_keys(ping_pongs, softmax, o, p);
      const ptx::Operand v = values(at_);
      wait_for(kValues, at_);
      if (ping_pongs) wait_for_turn();
      issue_output(o, p, v);
      if (ping_pongs) pass_turn();
      const Outline outline = job.outline;
      const bool is_staged = C::kStagesOutput && outline.is_whole;
      const PipelineState q_stage = QueryStage{outline.q_count};
      end_softmax();
      epilogue.prepare(is_staged);
      if (kLooksAheadEarly) look_past(job);
      finish_output(o, p, at_);
      ++at_;
      if (is_staged) epilogue.stage(o, shared_.q[q_stage.stage]);
      if (C::kStagesOutput) release(shared_.q_pipeline, q_stage);
      if (is_staged) return;
    } else {
      ptx::griddepcontrol_wait();  // other jobs have waited for their Q
      end_softmax();
      if (!Epilogue<C>::kFinishesEmptyLate) epilogue.prepare(false);
      if (kLooksAheadEarly) look_past(job);
    }
    epilogue.run(o, shared_.counters, shared_.tracer);
    if (!kLooksAheadEarly) look_past(job);
  }

  // A warpgroup without rows only keeps the pipelines turning.
  __device__ __forceinline__ void stand_by(const Job& job) {
    const auto pass = [](auto& pipeline, PipelineState at) {
      pipeline.wait_until_full(at);
      __syncwarp();
      release(pipeline, at);
    };
    if (next_.steps > 0) pass(shared_.q_pipeline, QueryStage{next_.q_count});
#pragma unroll 1
    for (int step = 0; step < next_.steps; ++step, ++at_) {
      pass(shared_.pipelines[kKeys], at_);
      pass(shared_.pipelines[kValues], at_);
    }
    look_past(job);
  }

  const AttentionParams& params_;
  const TensorMaps& maps_;
  Shared<C>& shared_;
  int group_;
  PipelineCounter<C::kStages> at_;
  const Job* next_job_;
  Outline next_;
  uint32_t next_number_;
};

}  // namespace rapt::gpu::prefill
