#include <gtest/gtest.h>

#include <array>
#include <optional>
#include <tuple>
#include <utility>

#include "core/problem.h"
#include "support.h"

namespace rapt::core {
namespace {

using test::index_array;

// Two sound requests. Tests spoil the second, which has 3 queries, 9 keys in 3 pages of 4, and 2 fresh keys.
class ResolveRequest : public testing::Test {
 protected:
  Request resolve() const {
    const BatchView batch{
        .requests = 2,
        .has_fresh = true,
        .queries = {.indptr = index_array(q_indptr), .lengths = index_array(q_lengths), .list_size = kMaxRows},
        .cached = {.indptr = index_array(page_indptr),
                   .lengths = index_array(key_lengths),
                   .list_size = std::ssize(page_ids),
                   .lengths_of_last_page = lengths_of_last_page},
        .fresh = {.indptr = index_array(fresh_indptr), .lengths = index_array(fresh_lengths), .list_size = kMaxRows},
        .first_keys = index_array(first_keys),
        .mask_offsets = index_array(mask_offsets),
        .mask_columns = index_array(mask_columns),
        .mask_bytes = mask_bytes,
        .lookup = lookup()};
    return resolve_request(batch, 1);
  }

  Lookup lookup() const {
    return {.page_ids = index_array(page_ids),
            .page_size = Divisor::of(4),
            .mask = mask.data(),
            .mask_is_packed = mask_is_packed};
  }

  // Sets one entry for a moment. The fault must carry that value, unless another is given.
  void expect_fault(int64_t& entry, int64_t value, FaultKind kind, std::optional<int64_t> reported = {}) const {
    SCOPED_TRACE(value);
    const int64_t sound = std::exchange(entry, value);
    const Request request = resolve();
    entry = sound;
    EXPECT_EQ(request.fault.kind(), kind);
    EXPECT_EQ(request.fault.subject(), 1);
    EXPECT_EQ(request.fault.value(), reported.value_or(value));
    EXPECT_EQ(request.key_count, 0);
  }

  std::vector<int64_t> q_indptr = {0, 2, 6};
  std::vector<int64_t> q_lengths = {2, 3};
  std::vector<int64_t> page_indptr = {0, 1, 4};
  std::vector<int64_t> key_lengths = {4, 9};
  std::vector<int> page_ids = {7, 5, 0, 3};
  std::vector<int64_t> fresh_indptr = {0, 1, 3};
  std::vector<int64_t> fresh_lengths = {1, 2};
  std::vector<int64_t> first_keys = {0, 11};
  std::vector<int64_t> mask_offsets = {0, 10};
  std::vector<int64_t> mask_columns = {0, 1};
  std::array<uint8_t, 46> mask{};
  int64_t mask_bytes = std::ssize(mask);
  bool lengths_of_last_page = false;
  bool mask_is_packed = false;
};

TEST_F(ResolveRequest, ReadsASoundRequest) {
  const Request request = resolve();
  EXPECT_FALSE(request.fault);
  EXPECT_EQ(std::tie(request.q_begin, request.q_count), std::tuple(2, 3));
  EXPECT_EQ(std::tie(request.first_key, request.cached_count, request.key_count), std::tuple(11, 9, 11));
  EXPECT_EQ(request.fresh_begin, 1);
  EXPECT_EQ(std::tie(request.mask_begin, request.mask_row_length), std::tuple(11, 12));
  const KeyPlace place = locate_key(lookup(), request.page_begin, 6);
  EXPECT_EQ(std::tie(place.page, place.slot), std::tuple(0, 2));
}

TEST_F(ResolveRequest, RefusesBadOffsets) {
  expect_fault(q_indptr[1], -1, FaultKind::kQueryOffsets);
  expect_fault(q_indptr[2], 1, FaultKind::kQueryOffsets);
  expect_fault(q_indptr[2], kMaxRows + 1, FaultKind::kQueryOffsets);
  expect_fault(page_indptr[2], 0, FaultKind::kKeyOffsets);
  expect_fault(page_indptr[2], 5, FaultKind::kKeyOffsets);
  expect_fault(fresh_indptr[2], 0, FaultKind::kFreshOffsets);
}

TEST_F(ResolveRequest, RefusesBadLengths) {
  expect_fault(q_lengths[1], 5, FaultKind::kQueryLength);
  expect_fault(key_lengths[1], -1, FaultKind::kKeyLength);
  expect_fault(key_lengths[1], 13, FaultKind::kKeyLength);
  expect_fault(fresh_lengths[1], 3, FaultKind::kFreshLength);
  expect_fault(first_keys[1], -1, FaultKind::kFirstKey);
  expect_fault(first_keys[1], 12, FaultKind::kFirstKey);
}

TEST_F(ResolveRequest, RefusesValuesThatWouldBeSoundIn32Bits) {
  constexpr int64_t kWrap = int64_t{1} << 32;
  expect_fault(q_indptr[2], kWrap + 6, FaultKind::kQueryOffsets);
  expect_fault(key_lengths[1], kWrap + 9, FaultKind::kKeyLength);
  expect_fault(first_keys[1], -kWrap, FaultKind::kFirstKey);
}

TEST_F(ResolveRequest, LimitsTheKeysOfBothSourcesTogether) {
  fresh_indptr[2] = kMaxRows;
  expect_fault(fresh_lengths[1], kMaxKeys, FaultKind::kKeyLength, kMaxKeys + 9);
}

TEST_F(ResolveRequest, CountsFromTheLastPage) {
  lengths_of_last_page = true;
  key_lengths[1] = 1;
  EXPECT_EQ(resolve().cached_count, 9);
  expect_fault(key_lengths[1], 0, FaultKind::kLastPageLength);
  expect_fault(key_lengths[1], 5, FaultKind::kLastPageLength);

  page_indptr[2] = page_indptr[1];
  key_lengths[1] = first_keys[1] = 0;
  EXPECT_FALSE(resolve().fault);
  EXPECT_EQ(resolve().cached_count, 0);
}

TEST_F(ResolveRequest, KeepsTheMaskInsideItsData) {
  expect_fault(mask_offsets[1], -1, FaultKind::kMaskRange);
  expect_fault(mask_columns[1], -1, FaultKind::kMaskRange);
  expect_fault(mask_bytes, 45, FaultKind::kMaskRange, 46);

  mask_is_packed = true;
  mask_bytes = 15;
  EXPECT_FALSE(resolve().fault);
  expect_fault(mask_bytes, 14, FaultKind::kMaskRange, 15);
}

TEST_F(ResolveRequest, NeedsItsRowsInTheTensors) {
  const auto fault_with = [&](int q_rows, int fresh_rows) {
    return request_fault(Extents::of({.q_rows = q_rows, .fresh = {.pages = fresh_rows}}), lookup(), resolve()).kind();
  };
  EXPECT_EQ(fault_with(5, 3), FaultKind::kNone);
  EXPECT_EQ(fault_with(4, 3), FaultKind::kQueryRows);
  EXPECT_EQ(fault_with(5, 2), FaultKind::kFreshRows);
}

TEST(RaggedRequest, NeedsItsKeysInTheTensor) {
  const Request request{.page_begin = 7, .cached_count = 3, .key_count = 3};
  EXPECT_FALSE(request_fault(Extents::of({.cached = {.pages = 10}}), {}, request));
  const Fault fault = request_fault(Extents::of({.cached = {.pages = 9}}), {}, request);
  EXPECT_EQ(fault.kind(), FaultKind::kKeyRow);
  EXPECT_EQ(fault.value(), 9);
}

}  // namespace
}  // namespace rapt::core
