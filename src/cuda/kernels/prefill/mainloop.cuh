// The prefill kernel's consumer warpgroups, each with 64 rows.
//
// A step's softmax takes as long as the other warpgroup's products, so all that lies between it and the next products
// is lost. But a warp has issued its products some 400 clocks before they end: whatever can be done then, is.
//
// The loops keep their state in uniform registers only while ptxas can prove that no lane ever leaves the others. An
// atomic or volatile access under a branch of some lanes, anywhere in a job, ends that, and costs a tenth of the speed.
#pragma once

#include "cuda/common/dequantise.cuh"
#include "cuda/common/softmax.cuh"
#include "cuda/kernels/prefill/epilogue.cuh"
#include "cuda/kernels/prefill/products.cuh"

namespace rapt::gpu::prefill {

template <class C, bool kIsSimple>
class Consumer {
 public:
  __device__ __forceinline__ Consumer(const AttentionParams& params, const TensorMaps& maps, Shared<C>& shared,
                                      int group)
      : params_(params), maps_(maps), shared_(shared), group_(group) {}

  __device__ __forceinline__ void run() {
    look_for_job(0);
    while (next_.steps >= 0 && !ptx::timed_out()) {
      const Job& job = *next_job_;
      if (group_ * kGroupRows < next_.rows) {
        shared_.tracer.begin(params_, keeps_trace<kIsSimple>(), job.item);
        attend(job);
        shared_.tracer.end(params_, keeps_trace<kIsSimple>());
      } else {
        stand_by(job);
      }
      shared_.jobs.release(next_number_ - 1, ptx::elect_sync());
    }
  }

 private:
  // Work under the products holds registers, which not every form has.
  static constexpr bool kWorksEarly = kIsSimple && C::kHasSpareRegisters;
  using Softmax = tile::Softmax<C, kIsSimple, kWorksEarly ? 12 : 0>;
  // Where K is dequantised too, shared memory is the limit.
  using Queries = prefill::Queries<C, kWorksEarly && C::kHasDequantisers && C::dequantises(kKeys)>;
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

  // Loaders that publish copies while those are in flight cannot fence them.
  __device__ bool needs_fence(Side side) const { return !C::dequantises(side) && maps_.streams_cached_rows; }

  __device__ __forceinline__ void wait_for(Side side, PipelineState at) const {
    shared_.pipelines[side].wait_until_full(at);
    if (__builtin_expect(needs_fence(side), false)) ptx::fence_proxy_async();
  }

  // This step's keys and the previous step's values, which are usually there, and then take no jump.
  __device__ __forceinline__ void wait_for_both() const {
    const bool are_there = shared_.pipelines[kKeys].is_full(at_) & shared_.pipelines[kValues].is_full(at_.previous());
    if (__builtin_expect(are_there & !needs_fence(kKeys), true)) return;
    shared_.pipelines[kValues].wait_until_full(at_.previous());
    wait_for(kKeys, at_);
  }

  template <class AnyPipeline>
  static __device__ __forceinline__ void release(AnyPipeline& pipeline, PipelineState at, bool is_due = true) {
    pipeline.release_if(ptx::elect_sync() & is_due, at);
  }

  // ptxas would move the wait above the exponentials that it runs under, and the release below the others.
  __device__ __forceinline__ void finish_output(Output& o, Probabilities& p, PipelineState at) const {
    ptx::keep_order();
    ptx::wgmma_wait<0>();
    ptx::pin(o);
    ptx::pin(p);
    release(shared_.pipelines[kValues], at);
    ptx::keep_order();
  }

  // To float16, for the rows that this warp alone reads. Returns their units.
  __device__ __forceinline__ float2 convert_queries() const {
    const QueryStage q_stage{next_.q_count};
    const uint32_t own = fragment_address(shared_.q[q_stage.stage()], Place::own().thread);
    shared_.q_pipeline.wait_until_full(q_stage);
    const float2 units = tile::convert_queries<C::kQPanels, C::kQPanelBytes>(own);
    ptx::fence_proxy_async();
    __syncwarp();
    return units;
  }

  __device__ __forceinline__ void release_keys(int step) const {
    release(shared_.pipelines[kKeys], at_);
    if (!C::kStagesOutput) release(shared_.q_pipeline, {}, step == next_.steps - 1);
  }

  // The plain steps after `step`, in straight code. Returns false if the one that it has come to needs Softmax::step.
  // Warps must issue a product from the same copy of it. So one that leaves early comes back if the others go on.
  __device__ __forceinline__ bool take_plain_steps(int& step, const Queries& queries, Softmax& softmax, Scores& s,
                                                   Output& o, Probabilities& p) {
    const ptx::Operand q = queries.operand();
    ptx::Operand k = keys_in(shared_, at_.next());
    shared_.pipelines[kKeys].wait_until_full(at_.next());
#pragma unroll 1
    for (;;) {
      ++at_, ++step;
      queries.issue_scores(s, q, k);
      shared_.pipelines[kValues].wait_until_full(at_.previous());
      issue_output<C>(o, p, values_in(shared_, at_.previous()));
      ptx::wgmma_wait<1>();
      ptx::pin(s);
      release_keys(step);
      ptx::keep_order();
      const bool may_go_on = shared_.pipelines[kKeys].is_full(at_.next()) & softmax.is_plain(step + 1);
      k = keys_in(shared_, at_.next());
      softmax.start_step(p, s, false, [&] { finish_output(o, p, at_.previous()); });
      const bool is_done = softmax.try_plain_step(p, s);
      ptx::pin(p);
      if (is_done & may_go_on) continue;
      if (!is_done || !softmax.is_plain(step + 1)) return is_done;
      shared_.pipelines[kKeys].wait_until_full(at_.next());
    }
  }

  // Leaves the last step's probabilities in `p`. Each step's scores are issued with the previous step's output.
  __device__ __forceinline__ void attend_to_keys(Softmax& softmax, Output& o, Probabilities& p) {
    const QueryStage q_stage{next_.q_count};
    Scores s;
    EarlierSums<C::kKvBlockKeys, C::kVDim / 2, C::kHasSpareRegisters ? 4 : 2> earlier;
    const auto take_scores = [&](int step) {
      ptx::pin(s);
      release_keys(step);
      if (!kWorksEarly) return;
      if (step > 0) softmax.prepare(step);
      softmax.apply_rules(s, step);
    };
    shared_.q_pipeline.wait_until_full(q_stage);
    const Queries queries(shared_, q_stage, group_);
    ptx::Operand q = queries.operand(), k = made_uniform(keys_in(shared_, at_));
    wait_for(kKeys, at_);
    queries.issue_scores(s, q, k);
    ptx::keep_order();
    softmax.start();
    if (kWorksEarly) softmax.prepare(0);
    ptx::wgmma_wait<0>();
    take_scores(0);
    softmax.start_step(p, s, true, [] {});

#pragma unroll 1
    for (int step = 0;;) {
      if (!kWorksEarly) softmax.prepare(step), softmax.apply_rules(s, step);
      softmax.step(p, s, step == 0, [&](const float(&factors)[2]) {
        if (Checkpoints<C::kKvBlockKeys>::have_begun(params_.tiling, step))
          earlier.follow(o, step, next_.steps, [&](int i) { return factors[i / 2 % 2]; });
        rescale(o, factors);
      });
      ptx::pin(p);
      ptx::pin(o);
      const bool has_plain_steps = kIsSimple && softmax.is_plain(step + 1) && !needs_fence(kKeys);
      if (has_plain_steps && !take_plain_steps(step, queries, softmax, s, o, p)) continue;
      if (++step == next_.steps) break;
      ++at_;
      q = queries.operand(), k = made_uniform(keys_in(shared_, at_));
      ptx::Operand v;
      // Three warpgroups have short steps, and their pipeline is deep. Two have time, and their values come late.
      if (C::kGroups > 2) {
        v = values_in(shared_, at_.previous()), wait_for_both();
      } else {
        wait_for(kKeys, at_);
      }
      queries.issue_scores(s, q, k);
      if (C::kGroups == 2) v = values_in(shared_, at_.previous()), wait_for(kValues, at_.previous());
      issue_output<C>(o, p, v);
      ptx::wgmma_wait<1>();
      take_scores(step);
      softmax.start_step(p, s, false, [&] { finish_output(o, p, at_.previous()); });
    }
  }

  __device__ __forceinline__ void attend(const Job& job) {
    Softmax softmax(params_, shared_.scheduler.assignment.lookup, job);
    Epilogue<C, kIsSimple> epilogue(params_, job);
    const auto end_softmax = [&] {
      epilogue.take({softmax.final_state(0), softmax.final_state(1)}, softmax.output_unit());
    };
    if (C::dequantises(kKeys) && params_.problem.dims.dtype == DType::kBFloat16 && next_.steps > 0)
      softmax.take_query_units(convert_queries());
    ptx::keep_order();  // the queries need the output's registers
    Output o;
    ptx::clear(o);
    if (next_.steps > 0) {
      Probabilities p;
      if (kWorksEarly) ptx::clear(p);  // ptxas keeps a register alive from the start if a path leaves it unset
      attend_to_keys(softmax, o, p);
      const ptx::Operand v = values_in(shared_, at_);
      wait_for(kValues, at_);
      issue_output<C>(o, p, v);
      ptx::keep_order();
      const Outline outline = job.outline;
      const bool is_staged = C::kStagesOutput && outline.is_whole;
      const PipelineState q_stage = QueryStage{outline.q_count};
      end_softmax();
      epilogue.prepare(is_staged);
      look_past(job);
      const PipelineState last = at_;
      ++at_;
      finish_output(o, p, last);
      if (is_staged) {
        epilogue.stage(o, shared_.q[q_stage.stage]);
        return release(shared_.q_pipeline, q_stage);
      }
      if (C::kStagesOutput) release(shared_.q_pipeline, q_stage);
    } else {
      ptx::griddepcontrol_wait();  // other jobs have waited for their Q
      end_softmax();
      look_past(job);
    }
    epilogue.run(o, shared_.counters, shared_.tracer);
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
