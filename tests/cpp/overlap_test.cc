// The overlap test against counting bytes.
#include "core/overlap.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <vector>

#include "core/number.h"
#include "support.h"

namespace rapt::core {
namespace {

alignas(8) std::array<char, 1 << 14> memory;

Tensor draw_tensor(test::Random& random, int rank) {
  constexpr std::array kTypes = {DType::kByte, DType::kFloat16, DType::kFloat32};
  Tensor tensor{.dtype = kTypes.at(random.between(0, 2)), .rank = rank};
  tensor.data = &memory.at(memory.size() / 2 + random.between(-20, 20) * size_of(tensor.dtype));
  for (int axis = 0; axis < rank; ++axis) {
    tensor.shape[axis] = random.one_in(40) ? 0 : random.between(1, 4);
    tensor.strides[axis] = random.between(-9, 40);
  }
  return tensor;
}

// Each byte with the index of its element, leaving out the last axis.
std::vector<std::pair<const char*, int>> bytes_of(const Tensor& tensor) {
  int elements = 1;
  for (int axis = 0; axis < tensor.rank; ++axis) elements *= static_cast<int>(tensor.shape[axis]);
  std::vector<std::pair<const char*, int>> bytes;
  for (int element = 0; element < elements; ++element) {
    int64_t offset = 0, rest = element;
    for (int axis = tensor.rank - 1; axis >= 0; rest /= tensor.shape[axis--])
      offset += rest % tensor.shape[axis] * tensor.strides[axis];
    const int row = tensor.rank == 0 ? 0 : element / static_cast<int>(tensor.shape[tensor.rank - 1]);
    for (int byte = 0; byte < size_of(tensor.dtype); ++byte)
      bytes.emplace_back(static_cast<const char*>(tensor.data) + offset * size_of(tensor.dtype) + byte, row);
  }
  std::ranges::sort(bytes);
  return bytes;
}

bool share_a_byte(const Tensor& a, const Tensor& b, bool only_of_other_rows = false) {
  const auto others = bytes_of(b);
  return std::ranges::any_of(bytes_of(a), [&](const auto& own) {
    const auto [begin, end] = std::equal_range(others.begin(), others.end(), own,
                                               [](const auto& x, const auto& y) { return x.first < y.first; });
    return std::any_of(begin, end,
                       [&](const auto& other) { return !only_of_other_rows || other.second != own.second; });
  });
}

TEST(Overlap, IsExactForTwoTensors) {
  test::Random random(0);
  int found = 0;
  for (int trial = 0; trial < 4000; ++trial) {
    const Tensor a = draw_tensor(random, random.between(0, 4)), b = draw_tensor(random, random.between(0, 4));
    ASSERT_EQ(overlap(a, b), share_a_byte(a, b)) << trial;
    found += overlap(a, b) ? 1 : 0;
  }
  EXPECT_GT(found, 800);
  EXPECT_LT(found, 3200);
}

TEST(Overlap, IsExactWithinOneTensor) {
  test::Random random(1);
  int found = 0;
  for (int trial = 0; trial < 4000; ++trial) {
    const Tensor tensor = draw_tensor(random, random.between(0, 5));
    const auto bytes = bytes_of(tensor);
    const bool repeats = std::ranges::adjacent_find(bytes, {}, &std::pair<const char*, int>::first) != bytes.end();
    ASSERT_EQ(overlaps_itself(tensor), repeats) << trial;
    found += repeats ? 1 : 0;
  }
  EXPECT_GT(found, 400);
}

TEST(Overlap, RowForRowNeverHidesAMeetingOfOtherRows) {
  test::Random random(2);
  int accepted = 0;
  for (int trial = 0; trial < 4000; ++trial) {
    Tensor a = draw_tensor(random, 3);
    a.strides[2] = 1;
    Tensor b = a;
    b.shape[2] = random.between(1, 4);
    b.data = static_cast<char*>(a.data) + random.between(-3, 3) * size_of(a.dtype);
    if (random.one_in(4)) b.strides[random.between(0, 1)] = random.between(0, 40);
    if (!lie_row_for_row(a, b)) continue;
    ++accepted;
    ASSERT_FALSE(share_a_byte(a, b, true)) << trial;
  }
  EXPECT_GT(accepted, 1000);
}

TEST(Overlap, DecidesLargeInterleavedTensors) {
  const auto rows = [](int first, int every) {
    return Tensor{&memory.at(first * 256), DType::kFloat16, {}, 2, {1 << 28, 128}, {every * 128, 1}};
  };
  EXPECT_FALSE(overlap(rows(0, 2), rows(1, 2)));
  EXPECT_FALSE(overlap(rows(0, 4), rows(1, 6)));
  EXPECT_TRUE(overlap(rows(0, 4), rows(2, 6)));
}

}  // namespace
}  // namespace rapt::core
