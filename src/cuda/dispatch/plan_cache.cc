#include "cuda/dispatch/plan_cache.h"

#include <algorithm>
#include <array>
#include <bit>
#include <random>

namespace rapt::gpu {
namespace {

// Takes in all that a block's plan follows from, besides what the index tensors hold. Structures are taken apart by
// binding, so that a new field cannot be forgotten.
class PlanCacheMaker {
 public:
  explicit PlanCacheMaker(int requests) {
    // Unknown outside the process, so that nobody can choose lengths whose checksums meet.
    static const uint64_t seed = uint64_t{std::random_device{}()} << 32 | std::random_device{}();
    cache_.key = seed;
    cache_.log2_pitch = std::bit_width(static_cast<uint32_t>(std::max(requests - 1, 0)));
  }

  template <class... Numbers>
  void add_numbers(Numbers... numbers) {
    ((sum_ += digest_of(cache_.key, static_cast<uint64_t>(numbers), ++count_)), ...);
  }

  template <class Words>
  void add_words(const Words& object) {
    static_assert(std::has_unique_object_representations_v<Words>);
    for (const uint32_t word : std::bit_cast<std::array<uint32_t, sizeof object / 4>>(object)) add_numbers(word);
  }

  // Blocks never plan a batch with spans or table rows.
  void add(const core::BatchView& batch) {
    const auto& [requests, has_fresh, queries, cached, fresh, first_keys, end_keys, causal_flags, left_windows,
                 right_windows, mask_offsets, mask_columns, mask_bytes, left, right, attention_chunk, lookup, spans,
                 table_rows] = batch;
    const auto& [page_ids, page_size, mask, mask_is_packed, mask_is_fresh_only] = lookup;
    add_numbers(requests, has_fresh, mask_bytes, page_ids.data != nullptr, page_ids.stride, page_size.value, left,
                right, attention_chunk, mask != nullptr, mask_is_packed, mask_is_fresh_only);
    for (const core::Slices* slices : {&queries, &cached, &fresh}) {
      const auto& [indptr, lengths, stride, pages, list_size, lengths_of_last_page] = *slices;
      add_numbers(stride, pages, list_size, lengths_of_last_page);
      watch(batch, indptr, 1);
    }
    for (const core::IndexArray* array : core::request_tensors(batch)) watch(batch, *array, 0);
  }

  // Batches of one shape that take turns are in different tensors, and so likely get different places.
  PlanCache finish(const DeviceState& device) {
    cache_.key = sum_;
    cache_.entries = device.plan_cache_entries(digest_of(sum_, addresses_, 0));
    return cache_;
  }

 private:
  void watch(const core::BatchView& batch, const core::IndexArray& array, int shift) {
    add_numbers(array.data != nullptr);
    if (!array) return;
    addresses_ += reinterpret_cast<std::uintptr_t>(array.data);
    cache_.watched[cache_.watched_count++] = {array, shift, PlanCache::tag_of(batch, array, shift)};
  }

  PlanCache cache_{};
  uint32_t count_ = 0;
  uint64_t sum_ = 0;
  uint64_t addresses_ = 0;
};

}  // namespace

PlanCache plan_cache_for(const DeviceState& device, const AttentionParams& params, const void* kernel) {
  PlanCacheMaker maker(params.batch.requests);
  maker.add_numbers(reinterpret_cast<std::uintptr_t>(kernel));
  maker.add_words(params.tiling);
  maker.add_words(params.extents);
  maker.add(params.batch);
  return maker.finish(device);
}

}  // namespace rapt::gpu
