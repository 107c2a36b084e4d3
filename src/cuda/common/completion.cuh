// The end of an item: its rows are stored, or left as a partial result for one of the unit's blocks to merge.
#pragma once

#include <type_traits>

#include "cuda/common/mask.cuh"
#include "cuda/common/strip.cuh"
#include "cuda/common/threads.cuh"
#include "cuda/common/trace.cuh"

namespace rapt::gpu {

// Where one strip of an item goes: to the output, or to scratch beside the same strip of the unit's other splits.
struct StripPlace {
  int row;
  int channel;
  char* out;
  // In float4s, of split 0. A row has all its low halves first, so that a warp's accesses are contiguous.
  uint32_t partial;
  int partial_to_state;  // in float2s

  static __device__ StripPlace of(const AttentionParams& params, const core::WorkItem& item, uint32_t index,
                                  uint32_t strips_per_row) {
    const Partials& partials = params.partials;
    const int row = index / strips_per_row;
    const int strip = index % strips_per_row;
    const int values = row * partials.channels + 4 * strip;
    return {row, strip * Strip::kChannels, RowIndex::of(item, row).in(params.problem.out.rows, item),
            static_cast<uint32_t>(item.first_slot * partials.slot_floats + values) / 4,
            (partials.rows * partials.channels - values) / 2 + row};
  }
};

// Made before the item's keys are read, so that its address arithmetic is not on the path from last key to result.
template <NamedBarrier kBarrier>
class Completion {
 public:
  __device__ Completion(const AttentionParams& params, const core::WorkItem& item, Threads<kBarrier> threads,
                        int strips_per_row)
      : params_(params),
        item_(item),
        threads_(threads),
        strips_per_row_(strips_per_row),
        first_place_(StripPlace::of(params, item, threads.index, strips_per_row)) {}

  // own_strip(row, channel) gives this item's result.
  template <class OwnStrip>
  __device__ void store(OwnStrip own_strip) const {
    const int splits = item_.splits;
    for_each_place([&](const StripPlace& place) {
      const Strip strip = own_strip(place.row, place.channel);
      if (splits == 1) {
        store_result(place, strip);
      } else {
        store_partial(place, strip);
      }
    });
  }

  // After `store`. The unit's blocks each merge a share, if they can wait for each other.
  __device__ void merge_with_others(Tracer& tracer, long long start_clock) const {
    const int strips = item_.rows() * strips_per_row_, share = core::ceil_div<uint32_t>(strips, item_.splits);
    const bool has_chunks = params_.tiling.most_chunks > 0;
    const Duty duty = has_chunks ? (is_last_to_arrive() ? Duty::kAll : Duty::kNone) : meet_others(start_clock);
    if (has_chunks && duty == Duty::kNone) return;
    tracer.begin(params_, threads_.index == 0, core::Event::kReduction);
    const int first = duty == Duty::kShare ? item_.split * share : 0;
    const int end = duty == Duty::kShare ? min(first + share, strips) : (duty == Duty::kAll ? strips : 0);
#pragma unroll 1
    for (int index = first + threads_.index; index < end; index += threads_.count)
      merge_strip(StripPlace::of(params_, item_, index, strips_per_row_));
  }

 private:
  enum class Duty : core::uint8_t { kNone, kShare, kAll };

  __device__ bool is_last_to_arrive() const {
    uint32_t* arrivals = params_.partials.arrivals + item_.first_worker;
    return completes_unit(item_, arrivals, kBarrier, threads_.count, threads_.index == 0);
  }

  // A block with more to do does not wait. The last thread, which does, is the least likely to have a strip.
  __device__ Duty meet_others(long long start_clock) const {
    threads_.sync();
    const bool is_delegate = threads_.index == threads_.count - 1;
    Meeting meeting;
    bool takes_all = false, is_complete = false;
    if (is_delegate) {
      meeting = Meeting(params_.partials.arrivals + item_.first_worker, item_.splits);
      takes_all = meeting.inherits();
      const long long deadline = item_.is_final ? Meeting::deadline_of_block_since(start_clock) : 0;
      is_complete = meeting.wait_and_leave([&] { return clock64() < deadline; });
    }
    takes_all = ptx::bar_red_or(kBarrier, threads_.count, takes_all);
    is_complete = ptx::bar_red_or(kBarrier, threads_.count, is_complete);
    if (is_delegate) meeting.end();
    return takes_all ? Duty::kAll : (is_complete ? Duty::kShare : Duty::kNone);
  }

  // A batch costs its whole width, so few splits get a narrow one.
  __device__ __forceinline__ void merge_strip(const StripPlace& place) const {
    const int splits = item_.splits;
    const auto load = [&](int split) { return load_partial(place, split); };
    store_result(place, splits <= 2   ? merge_strips<2>(splits, load)
                        : splits <= 4 ? merge_strips<4>(splits, load)
                                      : merge_strips<8>(splits, load));
  }

  template <class Visit>
  __device__ void for_each_place(Visit visit) const {
    const int strips = item_.rows() * strips_per_row_;
    if (threads_.index >= strips) return;
    StripPlace place = first_place_;
    // Cheaper to work out again than to hold while the keys are read.
    const uint32_t own = ptx::unhoisted_value(threads_.index);
    place.row = own / strips_per_row_, place.channel = own % strips_per_row_ * Strip::kChannels;
#pragma unroll 1
    for (int index = threads_.index;;) {
      visit(place);
      if ((index += threads_.count) >= strips) return;
      place = StripPlace::of(params_, item_, index, strips_per_row_);
    }
  }

  __device__ float4* partial_of(const StripPlace& place, int split) const {
    const Partials& partials = params_.partials;
    return reinterpret_cast<float4*>(partials.slots) +
           (place.partial + static_cast<uint32_t>(split * partials.slot_floats) / 4);
  }

  __device__ void store_partial(const StripPlace& place, const Strip& strip) const {
    float4* to = partial_of(place, item_.split);
    ptx::store_polled(to, strip.low);
    ptx::store_polled(to + strips_per_row_, strip.high);
    if (place.channel > 0) return;
    ptx::store_polled(reinterpret_cast<float2*>(to) + place.partial_to_state, {strip.state.reference, strip.state.sum});
  }

  __device__ Strip load_partial(const StripPlace& place, uint32_t split) const {
    const uint32_t stride_bytes = params_.partials.slot_floats * sizeof(float);
    const auto* from = reinterpret_cast<const float4*>(reinterpret_cast<const char*>(partial_of(place, 0)) +
                                                       uint64_t{split} * stride_bytes);
    const float2 state = ptx::poll(reinterpret_cast<const float2*>(from) + place.partial_to_state);
    return {{state.x, state.y}, ptx::poll(from), ptx::poll(from + strips_per_row_)};
  }

  template <class Element, class... Vectors>
  __device__ void store_elements(const StripPlace& place, Vectors... vectors) const {
    const std::common_type_t<Vectors...> all[] = {vectors...};
    Element elements[Strip::kChannels];
    memcpy(elements, all, sizeof elements);
    const int count = params_.problem.dims.v_dim - place.channel;
#pragma unroll
    for (int k = 0; k < Strip::kChannels; ++k) {
      if (k < count) __stwb(reinterpret_cast<Element*>(place.out) + place.channel + k, elements[k]);
    }
  }

  __device__ void store_result(const StripPlace& place, Strip strip) const {
    const core::Problem& problem = params_.problem;
    const core::OutputView& out = problem.out;
    const auto finish = [&](RowIndex index) {
      return core::finish_row(problem, item_.request, index.token, index.head, strip.state);
    };
    const bool is_plain = !problem.score.sinks && !item_.request.fault;
    const float factor = is_plain ? strip.state.normaliser() : finish(RowIndex::of(item_, place.row)).factor;
    strip.scale(factor);
    const uint4 pairs = out.dtype == DType::kFloat16 ? packed<DType::kFloat16>(strip) : packed<DType::kBFloat16>(strip);
    if (params_.output_is_aligned) {
      *reinterpret_cast<uint4*>(place.out + 2 * place.channel) = pairs;
    } else if (out.dtype == DType::kFloat32) {
      store_elements<uint32_t>(place, strip.low, strip.high);
    } else {
      store_elements<uint16_t>(place, pairs);
    }
    if (out.lse == nullptr || place.channel > 0) return;
    const RowIndex index = RowIndex::of(item_, place.row);
    out.lse_at(item_.request.q_begin + index.token, index.head) = finish(index).lse;
  }

  const AttentionParams& params_;
  const core::WorkItem& item_;
  Threads<kBarrier> threads_;
  int strips_per_row_;
  StripPlace first_place_;
};

}  // namespace rapt::gpu
