// Which keys a query sees.
#pragma once

#include "core/batch_view.h"

namespace rapt::core {

// The one rule of visibility: an interval of keys per query, whose ends never fall from one token to the next. It is
// not yet cut to the keys that the request has.
struct Window {
  KeyRange first;

  static RAPT_HOST_DEVICE Window of(const Request& request, int first_token) {
    const int position = request.position(first_token);
    return {{position - request.left, position + request.right + 1}};
  }

  // Of the query that comes so many tokens after the first, unless the request has blocks.
  RAPT_HOST_DEVICE KeyRange after(int tokens) const { return {first.begin + tokens, first.end + tokens}; }
};

// The positions of the attention chunk that has this one. Chunks count from the first key, and all before is one.
RAPT_HOST_DEVICE KeyRange attention_chunk_at(const Request& request, int position) {
  if (request.attention_chunk == 0) return {-kUnbounded, kUnbounded};
  const int offset = position - request.first_key;
  if (offset < 0) return {-kUnbounded, request.first_key};
  const int begin = position - static_cast<int>(static_cast<uint32_t>(offset) % request.attention_chunk);
  return {begin, begin + request.attention_chunk};
}

// A query's `window`, narrowed to its attention chunk and then widened by its span.
RAPT_HOST_DEVICE KeyRange with_blocks(const Request& request, int token, KeyRange window) {
  const int position = request.position(token);
  const KeyRange chunk = attention_chunk_at(request, position);
  window = {greater(window.begin, chunk.begin), lesser(window.end, chunk.end)};
  if (request.span_count == 0) return window;
  const KeyRange span = request.spans[request.span_near(position)];
  if (!span.contains(position)) return window;
  return {lesser(window.begin, greater(span.begin, position - request.span_left)), greater(window.end, span.end)};
}

// Without `kMayHaveBlocks`, those are ignored.
template <bool kMayHaveBlocks = true>
RAPT_HOST_DEVICE KeyRange keys_in_window(const Request& request, int token) {
  KeyRange keys = Window::of(request, token).first;
  if (kMayHaveBlocks && request.has_blocks()) keys = with_blocks(request, token, keys);
  return {clamped(keys.begin, request.first_key, request.end_key()),
          clamped(keys.end, request.first_key, request.end_key())};
}

// The keys from the beginning of one query's window to the end of another's. Rolled, since kernels have it in many
// places where few calls need it.
template <bool kMayHaveBlocks>
RAPT_HOST_DEVICE KeyRange keys_between(const Request& request, int beginning_token, int ending_token) {
  KeyRange keys{keys_in_window<false>(request, beginning_token).begin,
                keys_in_window<false>(request, ending_token).end};
  RAPT_ROLLED
  for (int side = kMayHaveBlocks && request.has_blocks() ? 0 : 2; side < 2; ++side) {
    const KeyRange own = keys_in_window(request, side == 0 ? beginning_token : ending_token);
    keys = {side == 0 ? own.begin : keys.begin, own.end};
  }
  return keys;
}

// The keys within the bounds of some of these queries, and of all of them.
RAPT_HOST_DEVICE KeyRange keys_of_any(const Request& request, int first_token, int tokens) {
  return keys_between<true>(request, first_token, first_token + tokens - 1);
}

template <bool kMayHaveBlocks = true>
RAPT_HOST_DEVICE KeyRange keys_of_all(const Request& request, int first_token, int tokens) {
  return keys_between<kMayHaveBlocks>(request, first_token + tokens - 1, first_token);
}

// Whether the custom mask, which must exist, lets a query see a key of its request.
RAPT_HOST_DEVICE bool mask_allows(const Lookup& lookup, const Request& request, int token, int key) {
  if (lookup.mask_is_fresh_only && key < request.cached_count) return true;
  const int64_t entry = request.mask_begin + int64_t{token} * request.mask_row_length + key;
  return (lookup.mask_is_packed ? lookup.mask[entry >> 3] >> (entry & 7) & 1 : lookup.mask[entry]) != 0;
}

// Whether any of these queries sees a key that is not past the bounds of all. If none does, a kernel must keep its
// value out of the product, since zero times NaN is NaN. The lanes of a warp that ask together may `agree` on each of
// the mask's answers, which shows the compiler that they leave the loop together.
template <class... Agree>
RAPT_HOST_DEVICE bool is_seen_by_any(const Lookup& lookup, const Request& request, int first_token, int tokens, int key,
                                     Agree... agree) {
  if (lookup.mask == nullptr) return key >= keys_in_window(request, first_token).begin;
  const KeyRange chunk = attention_chunk_at(request, key);
  const int earliest = greater(first_token, greater(key - request.right, chunk.begin) - request.position(0));
  int token = lesser(first_token + tokens - 1, lesser(key + request.left, chunk.end - 1) - request.position(0));
  for (; token >= earliest; --token) {
    bool allows = mask_allows(lookup, request, token, key);
    ((allows = agree(allows)), ...);
    if (allows) return true;
  }
  return false;
}

}  // namespace rapt::core
