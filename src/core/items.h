// From a part of the plan to the items that one worker runs.
#pragma once

#include "core/planner.h"

namespace rapt::core {

// A unit, or one split of its keys. Packed row r is token r / heads and head r % heads, counted from the first of each.
struct WorkItem {
  Request request;
  int kv_head;
  int first_head;
  int heads;
  int first_token;  // of the request
  int tokens;
  KeyRange keys;  // may be empty
  // With several splits, each leaves a partial result. They merge in order, and then the rows are finished.
  int splits;
  int split;
  int arrivals;      // finished splits to count after this one; a worker's chunks count with its last
  int first_worker;  // where the unit begins, which names it among those that several workers share
  int first_slot;
  bool is_final;  // the worker has no item after this one
  // These only with chunks, but a Job has the last for a unit that begins at the start of a run too.
  bool follows_chunks;       // the first slot holds their sum, into which this one is folded before all else
  bool begins_inside_chunk;  // a window hides the chunk's first steps
  bool has_unseen_keys;      // in its first step, before the windows of all the request's queries

  RAPT_HOST_DEVICE int rows() const { return tokens * heads; }
  RAPT_HOST_DEVICE bool is_whole() const { return splits == 1 && !follows_chunks; }
  template <class... Agree>
  RAPT_HOST_DEVICE bool sees(const Lookup& lookup, int key, Agree... agree) const {
    return is_seen_by_any(lookup, request, first_token, tokens, key, agree...);
  }
  RAPT_HOST_DEVICE int partial_slot(int nth) const { return first_slot + nth; }

  // Takes the rows of one of its request's units. Returns whether Q has any of them.
  RAPT_HOST_DEVICE bool take_rows(const Extents& extents, const Tiling& tiling, int head_tile, int tile) {
    kv_head = tiling.by_head_tiles_per_kv_head.quotient(head_tile);
    const int head_in_group = (head_tile - kv_head * tiling.head_tiles_per_kv_head) * tiling.tile_heads;
    first_head = kv_head * extents.group + head_in_group;
    heads = lesser(tiling.tile_heads, extents.group - head_in_group);
    first_token = tile * tiling.tile_tokens;
    tokens = lesser(tiling.tile_tokens, lesser(request.q_count, extents.q_rows - request.q_begin) - first_token);
    return tokens > 0 && heads > 0;
  }

  RAPT_HOST_DEVICE KeyRange keys_of_unit(const Tiling& tiling, int tile) const {
    return request.fault ? KeyRange{} : tiling.tile_keys(request, tile);
  }
};

// A worker's way through its part, an item at a time. A GPU warp that is short of registers keeps it in shared memory.
struct Walk {
  WorkItem item;
  Cut at;           // what comes after the item
  int loaded;       // the place of the item's request in the list that the cuts refer to
  int chunks_done;  // of the present unit, by this worker
  bool has_ended;

  RAPT_HOST_DEVICE void start(const Part& part) { at = part.begin, loaded = -1, chunks_done = 0, has_ended = false; }

  // Moves to the next item, if there is one, and calls report(fault) for each faulty request on the way.
  // `requests` is read for all but the part's first request.
  template <class Requests, class Report>
  RAPT_HOST_DEVICE bool advance(const Extents& extents, const Tiling& tiling, const Lookup& lookup,
                                const Requests& requests, const Part& part, int worker, Report report) {
    const Cut& end = part.end;
    Request& request = item.request;
    while (!has_ended) {
      if (at.request > end.request || (at.is_in_unit_of(end) && end.splits == 0)) break;
      if (loaded != at.request) {
        request = loaded < 0 ? part.first_request : requests[at.request];
        loaded = at.request;
        request.fault = request_fault(extents, lookup, request);
        if (request.fault) report(request.fault);
      }
      if (take_unit(extents, tiling, lookup, end, worker)) return true;
    }
    return false;
  }

 private:
  // Returns whether this worker has an item in the unit.
  RAPT_HOST_DEVICE bool take_unit(const Extents& extents, const Tiling& tiling, const Lookup& lookup, const Cut& end,
                                  int worker) {
    const Request& request = item.request;
    const int part_index = tiling.by_team.quotient(worker);
    const int member = worker - part_index * tiling.team;
    bool has_item = item.take_rows(extents, tiling, at.round * tiling.team + member, at.tile);
    // Tiles beyond the rows of Q are skipped at once: a wild offset may claim millions of them.
    const Cut next = request.q_count == 0 ? Cut{at.request + 1, 0, 0, 0, 0, 0}
                                          : start_of_next_unit(tiling, at, item.tokens > 0 ? tiling.tiles(request) : 0);
    const bool is_last = at.is_in_unit_of(end);
    if (has_item) {
      const KeyRange unit = item.keys_of_unit(tiling, at.tile);
      const Cut sharing = is_last ? end : at;
      const int first_part = sharing.splits > 0 ? sharing.first_part : part_index;
      item.first_worker = first_part * tiling.team + member;
      item.is_final = is_last || (next.is_in_unit_of(end) && end.splits == 0);
      const int first_of_member = member * tiling.splitting_parts + first_part;
      item.follows_chunks = item.begins_inside_chunk = item.has_unseen_keys = false;
      if (!tiling.has_chunks()) {
        const int first_key = tiling.start_of_run(request, unit, lookup.page_size.value);
        const auto key_at = [&](int step) { return lesser(first_key + step * tiling.kv_block_keys, unit.end); };
        item.keys = {key_at(at.step), is_last ? key_at(end.step) : unit.end};
        item.splits = greater(sharing.splits, 1);
        item.split = part_index - first_part;
        item.arrivals = 1;
        // The next split unit starts at least splits - 1 parts later, so with two slots per part they cannot meet.
        item.first_slot = 2 * first_of_member;
      } else {
        item.first_slot = sharing.splits > 0 ? tiling.chunk_slots * first_of_member : tiling.own_slot(worker);
        has_item = take_chunk(Chunks(tiling, request, unit, sharing.splits), is_last ? end.step : INT32_MAX);
        if (chunks_done > 0) return true;
      }
    }
    has_ended = is_last || (item.tokens <= 0 && at.request == end.request && at.round == end.round);
    at = next;
    return has_item;
  }

  // Returns whether the worker has a chunk here. If it has more, the walk stays in the unit.
  RAPT_HOST_DEVICE bool take_chunk(const Chunks& chunks, int end_chunk) {
    end_chunk = lesser(end_chunk, chunks.count());
    if (at.step >= end_chunk) return false;
    const int nth = at.step++;
    item.keys = chunks.keys(nth);
    item.split = chunks.slot_of(nth);
    item.splits =
        chunks.slot_of(chunks.count() - 1) + (chunks.ends_slot(nth) ? 1 : 2);  // only the last may see just one
    item.follows_chunks = nth > 0 && item.split == 0;
    item.begins_inside_chunk = chunks.begins_inside(nth);
    item.has_unseen_keys = item.keys.begin < keys_in_window(item.request, 0).begin;
    const bool has_more = at.step < end_chunk;
    item.is_final = item.is_final && !has_more;
    item.arrivals = has_more ? 0 : item.split - chunks.slot_of(nth - chunks_done) + 1;
    chunks_done = has_more ? chunks_done + 1 : 0;
    return true;
  }
};

// Calls visit(item) for each of a worker's items in order.
template <class Requests, class Visit, class Report>
RAPT_HOST_DEVICE void for_each_item(const Extents& extents, const Tiling& tiling, const Lookup& lookup,
                                    const Requests& requests, const Part& part, int worker, Walk& walk, Visit visit,
                                    Report report) {
  for (walk.start(part); walk.advance(extents, tiling, lookup, requests, part, worker, report);) visit(walk.item);
}

}  // namespace rapt::core
