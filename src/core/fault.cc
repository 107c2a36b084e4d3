#include "core/fault.h"

#include "core/limits.h"
#include "core/require.h"

namespace rapt::core {
namespace {

std::string explain(const Fault& fault) {
  const int64_t value = fault.value();
  const std::string request = text("request ", fault.subject());
  const std::string row = text("appended row ", fault.subject());
  const auto offsets = [&](const char* argument, const char* bound) {
    return text(argument, ": offsets must not be negative, decrease or exceed ", bound, ", but those of ", request,
                " include ", value);
  };
  const auto length = [&](const char* argument, const char* room) {
    return text(argument, ": a length must be from 0 to what the request's ", room, " hold, and at most ", kMaxKeys,
                ", but ", request, " has ", value);
  };
  switch (fault.kind()) {
    case FaultKind::kQueryOffsets:
      return offsets("queries.indptr", "2^30");
    case FaultKind::kQueryLength:
      return length("queries.lengths", "rows");
    case FaultKind::kKeyOffsets:
      return offsets("keys.indptr", "the number of page indices");
    case FaultKind::kKeyLength:
      return length("keys.lengths", "pages or rows");
    case FaultKind::kLastPageLength:
      return text("keys.last_page_lengths: expected 1 to the page size, but ", request, " has ", value);
    case FaultKind::kTableRow:
      return text("keys.rows: expected a row of the table, but ", request, " has ", value);
    case FaultKind::kFreshOffsets:
      return offsets("fresh.indptr", "2^30");
    case FaultKind::kFreshLength:
      return length("fresh.lengths", "rows");
    case FaultKind::kFirstKey:
      return text("first_keys: expected 0 to the number of keys, but ", request, " has ", value);
    case FaultKind::kEndKey:
      return text("end_keys: expected the first key to the number of keys, but ", request, " has ", value);
    case FaultKind::kMaskRange:
      return text("mask: the block of ", request, " reaches byte ", value, ", outside the mask's data");
    case FaultKind::kSpanOffsets:
      return offsets("spans.indptr", "the number of spans");
    case FaultKind::kSpanOrder:
      return text("spans.bounds: a request's bounds must not be negative or decrease, but those of ", request,
                  " fall to ", value);
    case FaultKind::kQueryRows:
      return text("q: too few rows; ", request, " needs ", value);
    case FaultKind::kFreshRows:
      return text("fresh_k: too few rows; ", request, " needs ", value);
    case FaultKind::kScaleRows:
      return text("q_scale, k_scale, v_scale: ", request, " is beyond the ", value, " rows of a scale tensor");
    case FaultKind::kPageId:
      return text("keys: ", request, " has page id ", value, ", outside the pool of pages in k");
    case FaultKind::kKeyRow:
      return text("k: too few rows; ", request, " reads row ", value);
    case FaultKind::kListEntry:
      return text("lists.indices: ", request, " has entry ", value, ", outside its keys or the pool");
    case FaultKind::kSecondListEntry:
      return text("second_lists.indices: ", request, " has entry ", value, ", outside the pool in second_k");
    case FaultKind::kSlot:
      return text("slots: expected -1 or a slot of the cache, but ", row, " has ", value);
    case FaultKind::kAppendRequest:
      return text("slots.requests: expected -1 or a request of the batch, but ", row, " has ", value);
    case FaultKind::kAppendPosition:
      return text("slots.positions: ", row, " has position ", value, ", outside its request's pages");
    case FaultKind::kAppendPage:
      return text("slots.indices: ", row, " goes to page id ", value, ", outside the pool of pages in k_cache");
    case FaultKind::kRotaryPosition:
      return text("rotary.positions: row ", fault.subject(), " has position ", value, ", outside the table");
    case FaultKind::kTimeOut:
      return text("a barrier in block ", fault.subject(), " timed out, which is a bug in Rapt");
    case FaultKind::kNone:
      break;
  }
  return {};
}

}  // namespace

void Fault::raise(const char* context) const {
  if (*this) fail(explain(*this), context);
}

rapt::Fault Fault::describe(Device device) const {
  rapt::Fault described{explain(*this), device};
  if (kind() != FaultKind::kTimeOut) (kind() >= FaultKind::kSlot ? described.row : described.request) = subject();
  return described;
}

}  // namespace rapt::core
