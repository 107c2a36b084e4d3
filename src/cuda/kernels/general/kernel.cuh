// General: every form of the problem, on mma.sync. Dims are run-time values up to the instantiation's.
//
// Warps      4 with 16 packed rows each, which all load and compute. Above 256 channels, 2 by 4: see layout.h.
// Registers  168 up to head dim 128 (three blocks per SM), then 255 and 128 (two).
// Memory     one tile each of Q, K and V: V loads under the scores, and the next K under the output.
//            Planning, and at the end of an item the accumulators, reuse the tiles.
// Barriers   two of the whole block per step.
#pragma once

#include "cuda/kernels/general/loader.cuh"
#include "cuda/kernels/general/narrow_rows.cuh"
#include "cuda/parts/block_start.cuh"
#include "cuda/parts/completion.cuh"

namespace rapt::gpu::general {

template <DType kType, int kDim>
class Program {
  static constexpr int kRows = Layout{kDim}.rows();
  static constexpr int kKeys = Layout{kDim}.step_keys();
  static constexpr int kRowBytes = Layout{kDim}.row_bytes();
  static constexpr int kThreads = Layout{kDim}.threads();
  static constexpr int kColumnWarps = Layout{kDim}.column_warps();
  static constexpr int kWarpChannels = kDim / kColumnWarps;
  static constexpr int kAccumulatorPitch = kDim + 8;

  struct KeyRows {
    const char* k;
    const char* k_tail;
    const char* v;
  };

  // The keys of one step, which all come from one source.
  struct Step {
    int begin;
    int end;
    bool is_fresh;
  };

 public:
  struct Shared {
    Course course;
    Tracer tracer;
    KeyRows key_rows[2][kKeys];
    core::SoftmaxState states[kRows];
    float4 scores[Layout{kDim}.shared_scores() / 4];  // each column warp's share of the dot products
    union alignas(16) {
      struct {
        char q[kRows * kRowBytes];
        char k[kKeys * kRowBytes];
        char v[kKeys * kRowBytes];
      } tiles;
      float accumulators[kRows][kAccumulatorPitch];
      PlanningSpace planning;
    };
  };
  static_assert(sizeof(Shared) <= Layout{kDim}.total_bytes());

  __device__ Program(const AttentionParams& params, Shared& shared)
      : params_(params), problem_(params.problem), shared_(shared), item_(shared.course.walk.item) {}

  __device__ void run_item() {
    if constexpr (kDim == 2 * kNarrowChannels) {
      has_narrow_rows() ? attend_to_narrow_rows() : attend();
    } else {
      attend();
    }
    complete();
  }

 private:
  __device__ void attend() {
    load_tile<kType, kThreads>(shared_.tiles.q, kRows, kRowBytes, format_of_keys(kType), [&](int row) {
      const RowIndex index = RowIndex::of(item_, row);
      return RowSource{row < item_.rows() ? index.in(problem_.q, item_) : nullptr, index.in(problem_.q_tail, item_),
                       item_.request.position(index.token)};
    });

    // The first pass only starts the loads of the first step.
    Step step{item_.keys.begin, item_.keys.begin, false};
    for (int buffer = 0;; buffer ^= 1) {
      const bool has_keys = step.end > step.begin;
      const Step next = step_from(step.end);
      const int own_key = next.begin + threadIdx.x;
      const auto page_id = fetch_page_id(next, own_key);
      float s[kKeys / 8][4] = {};
      uint4 p[kKeys / 16] = {};
      if (has_keys) {
        finish_loads();
        load_values(step, shared_.key_rows[buffer]);
        if (has_rows()) {
          multiply_keys(s);
          kColumnWarps > 1 ? share_scores(s) : compute_probabilities(p, s, step);
        }
      }
      if (threadIdx.x < kKeys) {
        const KeyRows rows = shared_.key_rows[buffer ^ 1][threadIdx.x] = find_rows(next, own_key, page_id);
        // Such rows are not copied asynchronously.
        if (!params_.inputs_are_aligned && rows.v != nullptr) ptx::prefetch_line(rows.k), ptx::prefetch_line(rows.v);
      }
      finish_loads();
      if (next.end > next.begin) load_keys(next, shared_.key_rows[buffer ^ 1]);
      if (has_keys && has_rows()) {
        if constexpr (kColumnWarps > 1) {
          gather_scores(s);
          compute_probabilities(p, s, step);
        }
        multiply_values(p);
      }
      if (next.end == next.begin) break;
      if (!has_keys || next.is_fresh != step.is_fresh) enter_source(source_of(next));
      step = next;
    }
  }

  // And simple scores: both sources then have the same rules, which leave registers for the rows.
  __device__ bool has_narrow_rows() const {
    const core::Dims& dims = problem_.dims;
    return !params_.inputs_are_aligned && params_.simple_scale > 0 && lookup().mask == nullptr &&
           dims.kv_dtype == kType && !problem_.score.has_rope && problem_.main_dim == dims.head_dim &&
           max(dims.head_dim, dims.v_dim) <= kNarrowChannels && min(dims.head_dim, dims.v_dim) >= 2;
  }

  // Steps take turns on the two halves of the tiles' rows. A warp's lower lanes bring K, and its upper lanes V.
  __device__ void attend_to_narrow_rows() {
    const bool brings_values = lane_index() >= NarrowRows::kRows;
    const int own_row = first_row() + lane_index() % NarrowRows::kRows;
    const char* zeros = params_.nan_row + kNanRowBytes;
    Step step{item_.keys.begin, item_.keys.begin, false}, next = step_from(step.end);
    auto page_id = fetch_page_id(next, next.begin + own_row);
    NarrowRows queries(problem_.dims.head_dim);
    queries.request(own_row < item_.rows() ? RowIndex::of(params_.tiling, item_, own_row).in(problem_.q, item_)
                                           : zeros);
    enter_source(source_of(next));
    if (!brings_values) queries.store(shared_.tiles.q + first_row() * kRowBytes, kRowBytes);

    char* own_part = (brings_values ? shared_.tiles.v : shared_.tiles.k) + first_row() * kRowBytes;
    // The first pass only loads the first step.
#pragma unroll 1
    for (int byte = 0;; byte ^= 2 * kNarrowChannels) {
      const Step after_next = step_from(next.end);
      NarrowRows rows(brings_values ? problem_.dims.v_dim : problem_.dims.head_dim);
      if (next.end > next.begin) {
        const KeyRows found = find_rows(next, next.begin + own_row, page_id);
        const char* from = brings_values ? found.v : found.k;
        page_id = fetch_page_id(after_next, after_next.begin + own_row);  // first, or ptxas waits for the rows here
        rows.request(from != nullptr ? from : zeros);
      }
      if (step.end > step.begin && has_rows()) {
        float s[kKeys / 8][4] = {};
        uint4 p[kKeys / 16];
        multiply_keys<kNarrowChannels>(s, byte);
        compute_probabilities<kNarrowChannels>(p, s, step);
        multiply_values<kNarrowChannels>(p, byte);
      }
      if (next.end == next.begin) break;
      rows.store(own_part + (byte ^ 2 * kNarrowChannels), kRowBytes);
      __syncthreads();
      step = next, next = after_next;
    }
  }

  __device__ const core::Lookup& lookup() const { return shared_.course.assignment.lookup; }
  __device__ const core::SourceView& source_of(Step step) const {
    return step.is_fresh ? problem_.fresh : problem_.cached;
  }
  __device__ DType type_of(Step step) const { return step.is_fresh ? kType : problem_.dims.kv_dtype; }
  static __device__ int first_row() { return threadIdx.x / kWarpSize * kWarpRows % kRows; }
  static __device__ int first_channel() { return threadIdx.x / kWarpSize * kWarpRows / kRows * kWarpChannels; }
  __device__ bool has_rows() const { return first_row() < item_.rows(); }

  static __device__ void finish_loads() {
    ptx::wait_for_copies();
    __syncthreads();
  }

  __device__ Step step_from(int key) const {
    const int cached_end = item_.request.cached_count;
    const bool is_fresh = key >= cached_end;
    return {key, min(key + kKeys, is_fresh ? item_.keys.end : min(item_.keys.end, cached_end)), is_fresh};
  }

  __device__ core::IndexArray::Fetched fetch_page_id(Step step, int key) const {
    if (key >= step.end || step.is_fresh) return {};
    return core::fetch_page_id(lookup(), item_.request.page_begin, key);
  }

  __device__ KeyRows find_rows(Step step, int key, core::IndexArray::Fetched page_id) const {
    if (key >= step.end) return {};
    const core::SourceView& source = source_of(step);
    const core::KeyPlace place = core::locate_key(lookup(), item_.request, key, page_id);
    if (__builtin_expect(!core::is_in_pool(place.page, source.pages), false)) {
      report(params_.fault_word, core::page_fault(lookup(), item_.request.index, place.page));
      return {params_.nan_row, params_.nan_row, nullptr};
    }
    return {source.k.row(place, item_.kv_head), source.k_tail.row(place, item_.kv_head),
            source.v.row(place, item_.kv_head)};
  }

  __device__ RowFormat format_of_keys(DType dtype) const {
    return {dtype, problem_.main_dim, problem_.dims.head_dim, params_.inputs_are_aligned,
            problem_.score.has_rope ? &problem_.score : nullptr};
  }

  __device__ void load_keys(Step step, const KeyRows* rows) const {
    load_tile<kType, kThreads>(shared_.tiles.k, kKeys, kRowBytes, format_of_keys(type_of(step)), [&](int row) {
      return RowSource{rows[row].k, rows[row].k_tail, step.begin + row};
    });
  }

  __device__ void load_values(Step step, const KeyRows* rows) const {
    const int dim = problem_.dims.v_dim;
    load_tile<kType, kThreads>(shared_.tiles.v, kKeys, kRowBytes,
                               {type_of(step), dim, dim, params_.inputs_are_aligned, nullptr}, [&](int row) {
                                 return RowSource{rows[row].v, nullptr, 0};
                               });
  }

  __device__ void enter_source(const core::SourceView& source) {
    const float k_scale = source.k_scale.at(item_.request.index, item_.kv_head);
    const float unit = accumulator_unit(source, item_);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      rules_[r] = RowRule::of(problem_, lookup(), item_, first_row() + lane_index() / 4 + 8 * r, k_scale);
      rescale(r, v_unit_ / unit);
    }
    v_unit_ = unit;
  }

  template <int kChannels = kWarpChannels>
  __device__ void rescale(int r, float factor) {
#pragma unroll
    for (int block = 0; block < kChannels / 8; ++block) o_[block][2 * r] *= factor, o_[block][2 * r + 1] *= factor;
  }

  template <class Visit>
  static __device__ void for_each_score(float (&s)[kKeys / 8][4], Visit visit) {
#pragma unroll
    for (int block = 0; block < kKeys / 8; ++block) {
#pragma unroll
      for (int i = 0; i < 4; ++i) visit(s[block][i], i / 2, 8 * block + i % 2);
    }
  }

  template <int kChannels = kWarpChannels>
  __device__ void multiply_keys(float (&s)[kKeys / 8][4], int first_byte = 0) const {
    const int lane = lane_index();
    const uint32_t q = ptx::shared_address(shared_.tiles.q) + (first_row() + lane % 16) * kRowBytes + lane / 16 * 16;
    const uint32_t k =
        ptx::shared_address(shared_.tiles.k) + first_byte + (lane % 8 + lane / 16 * 8) * kRowBytes + lane / 8 % 2 * 16;
    const int end = 2 * min(problem_.dims.head_dim, first_channel() + kChannels);
#pragma unroll(kColumnWarps > 1 ? 3 : 2)
    for (int byte = 2 * first_channel(); byte < end; byte += 32) {
      const uint4 queries = ptx::load_matrices(q + byte);
#pragma unroll
      for (int block = 0; block < kKeys / 16; ++block) {
        const uint4 keys = ptx::load_matrices(k + 16 * block * kRowBytes + byte);
        ptx::multiply_add<kType>(s[2 * block], queries, {keys.x, keys.y});
        ptx::multiply_add<kType>(s[2 * block + 1], queries, {keys.z, keys.w});
      }
    }
  }

  __device__ void share_scores(const float (&s)[kKeys / 8][4]) const {
#pragma unroll
    for (int block = 0; block < kKeys / 8; ++block) {
      shared_.scores[block * kThreads + threadIdx.x] = {s[block][0], s[block][1], s[block][2], s[block][3]};
    }
  }

  // Every warp adds the shares in the same order, so all get the same probabilities.
  __device__ void gather_scores(float (&s)[kKeys / 8][4]) const {
    constexpr int kColumnThreads = kThreads / kColumnWarps;
#pragma unroll
    for (int block = 0; block < kKeys / 8; ++block) {
      float4 sum = {};
#pragma unroll
      for (int column = 0; column < kColumnWarps; ++column) {
        const float4 x = shared_.scores[block * kThreads + column * kColumnThreads + threadIdx.x % kColumnThreads];
        sum = {sum.x + x.x, sum.y + x.y, sum.z + x.z, sum.w + x.w};
      }
      s[block][0] = sum.x, s[block][1] = sum.y, s[block][2] = sum.z, s[block][3] = sum.w;
    }
  }

  template <bool kIsSimple>
  __device__ void apply_rules(float (&s)[kKeys / 8][4], Step step) const {
    const int own_key = step.begin + 2 * (lane_index() % 4);
    if (kIsSimple || __builtin_expect(core::RowScore::is_linear(problem_.score), true)) {
      for_each_score(s, [&](float& score, int r, int) { score *= rules_[r].score.linear_factor(); });
    } else {
      for_each_score(s, [&](float& score, int r, int key) {
        score = rules_[r].score.logit(score, own_key + key, problem_.score.soft_cap);
      });
    }
    if (step.end - step.begin == kKeys && unmasked_.covers(step.begin, kKeys)) return;
    uint32_t visible[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) visible[r] = entries_within(rules_[r].window, step.end, own_key);
    if (!kIsSimple && __builtin_expect(lookup().mask != nullptr, false)) {
      apply_mask<kKeys>(visible, lookup(), item_.request, {rules_[0].token, rules_[1].token}, own_key, step.end);
    }
    for_each_score(s, [&](float& score, int r, int key) {
      if ((visible[r] >> (key / 8 * 2 + key % 2) & 1) == 0) score = -core::kInfinity;
    });
  }

  template <int kChannels = kWarpChannels>
  __device__ void compute_probabilities(uint4 (&p)[kKeys / 16], float (&s)[kKeys / 8][4], Step step) {
    apply_rules<kChannels == kNarrowChannels>(s, step);
    float largest[2] = {-core::kInfinity, -core::kInfinity};
    for_each_score(s, [&](float score, int r, int) { largest[r] = fmaxf(largest[r], score); });
#pragma unroll
    for (int r = 0; r < 2; ++r) rescale<kChannels>(r, states_[r].raise_to(max_of_lanes<1, 2>(largest[r])));
    for_each_score(s, [&](float& score, int r, int) {
      score = biased_probability<kType>(score, core::finite_reference(states_[r].reference));
      states_[r].sum += score;
    });
#pragma unroll
    for (int block = 0; block < kKeys / 16; ++block) {
      const auto pair = [&](int half, int r) {
        return ptx::pack<kType>(s[2 * block + half][2 * r], s[2 * block + half][2 * r + 1]);
      };
      p[block] = {pair(0, 0), pair(0, 1), pair(1, 0), pair(1, 1)};
    }
  }

  template <int kChannels = kWarpChannels>
  __device__ void multiply_values(const uint4 (&p)[kKeys / 16], int first_byte = 0) {
    const int lane = lane_index();
    const uint32_t v = ptx::shared_address(shared_.tiles.v) + first_byte + lane % 16 * kRowBytes + lane / 16 * 16 +
                       2 * first_channel();
    const int channels = problem_.dims.v_dim - first_channel();
#pragma unroll
    for (int column = 0; column < kChannels / 16; ++column) {
      // Channels past the end cost less than a branch each, and are never stored.
      if (column % (kColumnWarps > 1 ? 9 : 2) == 0 && 16 * column >= channels) break;
#pragma unroll
      for (int block = 0; block < kKeys / 16; ++block) {
        const uint4 values = ptx::load_matrices_transposed(v + 16 * block * kRowBytes + 32 * column);
        ptx::multiply_add<kType>(o_[2 * column], p[block], {values.x, values.y});
        ptx::multiply_add<kType>(o_[2 * column + 1], p[block], {values.z, values.w});
      }
    }
  }

  __device__ void complete() {
    const int lane = lane_index();
    __syncthreads();  // the tiles have been read
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int row = first_row() + lane / 4 + 8 * r;
      const float sum = sum_of_lanes<1, 2>(states_[r].sum) * kProbabilityUnbias<kType>;
      if (lane % 4 == 0 && first_channel() == 0) shared_.states[row] = {states_[r].reference, sum};
#pragma unroll
      for (int block = 0; block < kWarpChannels / 8; ++block) {
        float* to = &shared_.accumulators[row][first_channel() + 8 * block + 2 * (lane % 4)];
        *reinterpret_cast<float2*>(to) = {o_[block][2 * r], o_[block][2 * r + 1]};
      }
    }
    __syncthreads();
    const Threads<kWholeBlock> block{static_cast<int>(threadIdx.x), kThreads};
    const Completion completion(params_, item_, block, params_.partials.channels / Strip::kChannels);
    completion.store([&](int row, int channel) {
      const auto* values = reinterpret_cast<const float4*>(&shared_.accumulators[row][channel]);
      Strip strip{shared_.states[row], values[0], values[1]};
      strip.scale(v_unit_ * kProbabilityUnbias<kType>);
      return strip;
    });
    if (item_.pieces > 1) completion.merge_with_others(shared_.tracer);
  }

  const AttentionParams& params_;
  const core::Problem& problem_;
  Shared& shared_;
  const core::Item& item_;
  float o_[kWarpChannels / 8][4] = {};
  float v_unit_ = 1;
  core::KeyRange unmasked_ = unmasked_keys(lookup(), item_);
  RowRule rules_[2];
  core::SoftmaxState states_[2] = {core::SoftmaxState::empty(), core::SoftmaxState::empty()};
};

template <DType kType, int kDim>
__global__ void __launch_bounds__(Layout{kDim}.threads(), Layout{kDim}.blocks_per_sm())
    kernel(const __grid_constant__ AttentionParams params) {
  extern __shared__ __align__(128) char memory[];
  auto& shared = *reinterpret_cast<typename Program<kType, kDim>::Shared*>(memory);
  Course& course = shared.course;
  if (threadIdx.x == 0) shared.tracer.init();
  start_block<Layout{kDim}.blocks_per_sm()>(params, blockIdx.x, false, shared.planning, course, nullptr,
                                            Remembered<0>{}, [] {});
  ptx::wait_for_previous_kernel();
  if (threadIdx.x == 0) course.report_first_fault(params);
  for (bool has_item = course.has_first_item; has_item;) {
    const core::Item& item = course.walk.item;
    const bool is_final = item.is_final;
    if (is_final) ptx::let_next_kernel_start();
    shared.tracer.begin(params, threadIdx.x == 0, item);
    Program<kType, kDim>(params, shared).run_item();
    __syncthreads();
    shared.tracer.end(params, threadIdx.x == 0);
    has_item = !is_final && __syncthreads_or(threadIdx.x == 0 && course.advance(params, blockIdx.x));
  }
}

}  // namespace rapt::gpu::general
