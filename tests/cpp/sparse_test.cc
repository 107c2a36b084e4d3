// Lists of keys and packed caches, through the public API on the CPU.
#include <gtest/gtest.h>

#include <cmath>
#include <vector>

#include "rapt/rapt.h"

namespace rapt {
namespace {

// Key j is all j + 1, which a record holds exactly. Q scores it by its first channel.
TEST(Sparse, WeighsTheListedRecords) {
  constexpr int kKeys = 6;
  constexpr int kDim = 512;
  constexpr int kRecordBytes = 528;
  std::vector<float> keys;
  for (int key = 0; key < kKeys; ++key) keys.insert(keys.end(), kDim, static_cast<float>(key + 1));
  std::vector<char> bytes(size_t{kKeys} * kRecordBytes);
  const Tensor records = Tensor::contiguous(bytes.data(), DType::kByte, {3, 2, 1, kRecordBytes});
  std::vector<int> slots = {5, 4, 3, 2, 1, 0};
  append_packed(Tensor::contiguous(keys.data(), DType::kFloat32, {kKeys, 1, kDim}), {}, {records, KvFormat::kV41},
                Tensor::contiguous(slots.data(), DType::kInt32, {kKeys}));

  std::vector<float> q(kDim);
  q[0] = 1;
  std::vector<float> out(kDim);
  float largest = 0;
  std::vector<int> entries = {5, -1, 3, 3};  // keys 0, 2 and 2
  attention({.queries = Uniform{1, 1}, .keys = Pool{}},
            {.q = Tensor::contiguous(q.data(), DType::kFloat32, {1, 1, kDim}),
             .cached = {.k = records},
             .score = {.scale = 1},
             .out = Tensor::contiguous(out.data(), DType::kFloat32, {1, 1, kDim}),
             .lists = {.indices = Tensor::contiguous(entries.data(), DType::kInt32, {1, 4})},
             .kv_format = KvFormat::kV41,
             .max_logits = Tensor::contiguous(&largest, DType::kFloat32, {1, 1})});

  const double expected = (std::exp(1) + 2 * 3 * std::exp(3)) / (std::exp(1) + 2 * std::exp(3));
  for (const float value : out) EXPECT_NEAR(value, expected, 1e-5);
  EXPECT_FLOAT_EQ(largest, 3);
}

}  // namespace
}  // namespace rapt
