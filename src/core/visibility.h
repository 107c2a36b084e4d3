// Which keys a query sees.
#pragma once

#include "core/batch_view.h"

namespace rapt::core {

struct KeyRange {
  int begin;
  int end;

  RAPT_HOST_DEVICE bool contains(int key) const { return begin <= key && key < end; }
  RAPT_HOST_DEVICE bool covers(int first, int count) const { return begin <= first && first + count <= end; }
  RAPT_HOST_DEVICE int size() const { return end - begin; }
};

// The one rule of visibility: an interval of keys per query, whose ends grow with the token. It is not yet cut to the
// keys that the request has.
struct Window {
  KeyRange first;

  static RAPT_HOST_DEVICE Window of(const Request& request, int first_token) {
    const int position = request.position(first_token);
    return {{position - request.left, position + request.right + 1}};
  }

  // Of the query that comes so many tokens after the first.
  RAPT_HOST_DEVICE KeyRange after(int tokens) const { return {first.begin + tokens, first.end + tokens}; }
};

RAPT_HOST_DEVICE KeyRange keys_in_window(const Request& request, int token) {
  const KeyRange keys = Window::of(request, token).first;
  return {clamped(keys.begin, request.first_key, request.end_key()),
          clamped(keys.end, request.first_key, request.end_key())};
}

// The keys within the bounds of some of these queries, and of all of them.
RAPT_HOST_DEVICE KeyRange keys_of_any(const Request& request, int first_token, int tokens) {
  return {keys_in_window(request, first_token).begin, keys_in_window(request, first_token + tokens - 1).end};
}

RAPT_HOST_DEVICE KeyRange keys_of_all(const Request& request, int first_token, int tokens) {
  return {keys_in_window(request, first_token + tokens - 1).begin, keys_in_window(request, first_token).end};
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
  const int own_token = key - request.position(0);
  if (lookup.mask == nullptr) return own_token + request.left >= first_token;
  const int earliest = greater(first_token, own_token - request.right);
  int token = lesser(first_token + tokens - 1, own_token + request.left);
  for (; token >= earliest; --token) {
    bool allows = mask_allows(lookup, request, token, key);
    ((allows = agree(allows)), ...);
    if (allows) return true;
  }
  return false;
}

}  // namespace rapt::core
