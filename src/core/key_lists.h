// From a place in a query's lists to a key. That takes up to two trips to memory, for the entry and for its page id, so
// it comes in three steps, which a kernel can take for different KV blocks at once. A lone warp takes them between its
// copies, so they keep to 32 bits.
#pragma once

#include "core/items.h"

namespace rapt::core {

using ListEntry = IndexArray::Fetched;

// How many entries count, by list.
struct ListLengths {
  int of[2];
};

struct Pick {
  static constexpr int kNone = -1;     // hidden, or not listed
  static constexpr int kInvalid = -2;  // then `page` is the entry

  int slot = kNone;
  IndexArray::Fetched page = {};

  RAPT_HOST_DEVICE bool is_seen() const { return slot != kNone; }
  RAPT_HOST_DEVICE KeyPlace place() const { return {static_cast<uint32_t>(page.low), slot}; }
  RAPT_HOST_DEVICE bool is_in(const SourceView& source) const {
    return (slot >= 0) & (page.high == 0) & (static_cast<uint32_t>(page.low) < static_cast<uint32_t>(source.pages));
  }
};

// The lists of an item's one token. A place from the item's last on has no key.
template <bool kMayHaveSecond = true>
class ItemLists {
 public:
  RAPT_HOST_DEVICE ItemLists(const Problem& problem, const Lookup& lookup, const WorkItem& item)
      : problem_(problem), lookup_(lookup), item_(item) {}

  RAPT_HOST_DEVICE ListLengths lengths() const { return {length_of(0), kMayHaveSecond ? length_of(1) : 0}; }

  // No place from here on has a key.
  RAPT_HOST_DEVICE int end() const {
    const SparseView& sparse = problem_.sparse;
    const auto [first, second] = lengths().of;
    const int places = second > 0 ? sparse.first_places + second * sparse.lists[1].block_size.value
                                  : first * sparse.lists[0].block_size.value;
    return clamped(places, item_.keys.begin, item_.keys.end);
  }

  // Calls work(which, place within that list). Each list gets code of its own, whose parameters are then constants.
  template <class Work>
  RAPT_HOST_DEVICE auto in_list_of(int place, Work work) const {
    const int first_places = problem_.sparse.first_places;
    if (kMayHaveSecond && place >= first_places) return work(1, place - first_places);
    return work(0, place);
  }

  RAPT_HOST_DEVICE const SourceView& source(int which) const { return which == 0 ? problem_.cached : problem_.fresh; }

  // Calls visit(entries, offset) if the place has an entry.
  template <class Visit>
  RAPT_HOST_DEVICE void visit_entry(int place, Visit visit) const {
    in_list_of(place, [&](int which, int within) {
      const ListView& list = problem_.sparse.lists[which];
      const int nth = list.block_size.quotient(within);
      if (place < item_.keys.end && nth < static_cast<int>(list.indices.size)) {
        visit(list.indices,
              row() * list.row_stride + int64_t{item_.kv_head} * list.head_stride + int64_t{nth} * list.indices.stride);
      }
    });
  }

  RAPT_HOST_DEVICE ListEntry fetch(int place) const {
    ListEntry entry{-1, -1};
    visit_entry(place, [&](const IndexArray& entries, int64_t offset) { entry = entries.fetch(offset); });
    return entry;
  }

  RAPT_HOST_DEVICE Pick pick(int place, ListEntry entry, const ListLengths& lengths) const {
    return in_list_of(place, [&](int which, int within) {
      const ListView& list = problem_.sparse.lists[which];
      const Request& request = item_.request;
      const bool is_slot = which == 1 || list.slots >= 0;
      const int keys = is_slot ? list.slots : request.key_count, nth = list.block_size.quotient(within);
      const int high = list.indices.wide ? entry.high : entry.low >> 31;
      const bool is_valid =
          (high == 0) & (static_cast<uint32_t>(entry.low) < static_cast<uint32_t>(list.block_size.quotient_up(keys)));
      if ((nth >= lengths.of[which]) | ((entry.low & high) == -1) | (!is_valid & list.skips_invalid)) return Pick{};
      if (!is_valid) return Pick{Pick::kInvalid, {entry.low, high}};
      const int key = within + (entry.low - nth) * list.block_size.value;
      if (is_slot ? key >= keys : !keys_in_window<false>(request, item_.first_token).contains(key)) return Pick{};
      const int page = list.page_size.quotient(key), slot = key - page * list.page_size.value;
      if (is_slot) return Pick{slot, {page, 0}};
      if (!lookup_.page_ids) return Pick{0, {static_cast<int>(request.page_begin) + key, 0}};
      return Pick{slot, lookup_.page_ids.fetch(request.page_begin + int64_t{page} * lookup_.page_ids.stride)};
    });
  }

  // Of a pick that is seen, but not in its pool.
  RAPT_HOST_DEVICE Fault fault_of(int place, const Pick& pick) const {
    if (pick.slot != Pick::kInvalid)
      return page_fault(lookup_, item_.request.index, lookup_.page_ids.value_of(pick.page));
    const FaultKind kind = place < problem_.sparse.first_places ? FaultKind::kListEntry : FaultKind::kSecondListEntry;
    return Fault::of(kind, item_.request.index, IndexArray{.wide = true}.value_of(pick.page));
  }

 private:
  RAPT_HOST_DEVICE int row() const { return item_.request.q_begin + item_.first_token; }

  RAPT_HOST_DEVICE int length_of(int which) const {
    const ListView& list = problem_.sparse.lists[which];
    const int64_t entries = list.indices.size;
    return static_cast<int>(list.lengths ? clamped<int64_t>(list.lengths[row()], 0, entries) : entries);
  }

  const Problem& problem_;
  const Lookup& lookup_;
  const WorkItem& item_;
};

}  // namespace rapt::core
