// The public API on the CPU, with each build of the kernel that this machine can run.
#include <gtest/gtest.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <numeric>
#include <thread>

#include "cpu/kernel.h"
#include "rapt/rapt.h"
#include "support.h"

namespace rapt {
namespace {

using core::kNaN;
using std::int64_t;

// A contiguous tensor that owns its elements.
class Array {
 public:
  Array(DType type, std::initializer_list<int64_t> shape, float value = kNaN)
      : size_(std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies())),
        bytes_(size_ * core::size_of(type)),
        tensor_(Tensor::contiguous(bytes_.data(), type, shape)) {
    for (int64_t index = 0; index < size_; ++index) set(index, value);
  }
  Array(const Array&) = delete;

  operator const Tensor&() const { return tensor_; }  // NOLINT(*-explicit-constructor): stands in for a tensor
  int64_t size() const { return size_; }
  const std::vector<char>& bytes() const { return bytes_; }
  float operator[](int64_t index) const { return core::load_number(bytes_.data(), tensor_.dtype, index); }
  void set(int64_t index, float value) { core::store_number(bytes_.data(), tensor_.dtype, index, value); }

  void randomise(test::Random& random) {
    for (int64_t index = 0; index < size_; ++index) set(index, random.normal());
  }

 private:
  int64_t size_;
  std::vector<char> bytes_;
  Tensor tensor_;
};

Tensor view(std::vector<int>& indices) {
  return Tensor::contiguous(indices.data(), DType::kInt32, {std::ssize(indices)});
}

struct Lengths {
  int queries;
  int keys;
};

// A batch in shuffled pages, with NaN in the unused slots and a wild id after each request's pages.
struct Paged {
  static constexpr int kPageSize = 5;
  static constexpr int kPages = 2000;

  Paged(const Shape& shape, const std::vector<Lengths>& requests)
      : shape(shape),
        v_dim(shape.v_head_dim.value_or(shape.head_dim)),
        rows(std::accumulate(requests.begin(), requests.end(), 0, [](int sum, Lengths r) { return sum + r.queries; })),
        q(shape.dtype, {rows, shape.num_q_heads, shape.head_dim}),
        k(shape.kv_dtype.value_or(shape.dtype), {kPages, kPageSize, shape.num_kv_heads, shape.head_dim}),
        v(shape.kv_dtype.value_or(shape.dtype), {kPages, kPageSize, shape.num_kv_heads, v_dim}),
        out(DType::kFloat32, {rows, shape.num_q_heads, v_dim}),
        lse(DType::kFloat32, {rows, shape.num_q_heads}) {
    test::Random random(rows);
    q.randomise(random);
    std::vector<int> pool(kPages);
    std::iota(pool.begin(), pool.end(), 0);
    std::ranges::shuffle(pool, random.engine());
    for (const auto& [queries, keys] : requests) {
      for (int key = 0; key < keys; ++key) {
        if (key % kPageSize == 0) page_ids.push_back(pool.at(page_ids.size()));
        const int64_t first_row = int64_t{page_ids.back() * kPageSize + key % kPageSize} * shape.num_kv_heads;
        for (const auto& [array, dim] : {std::pair{&k, shape.head_dim}, std::pair{&v, v_dim}}) {
          for (int nth = 0; nth < shape.num_kv_heads * dim; ++nth) array->set(first_row * dim + nth, random.normal());
        }
      }
      page_ids.push_back(INT32_MAX);
      q_indptr.push_back(q_indptr.back() + queries);
      page_indptr.push_back(static_cast<int>(page_ids.size()));
      lengths.push_back(keys);
    }
  }

  Batch batch() {
    return {.queries = Ragged{view(q_indptr)},
            .keys = PageList{view(page_indptr), view(page_ids), view(lengths), kPageSize}};
  }

  Operands operands(const Score& score = {}) const {
    return {.q = q, .cached = {.k = k, .v = v}, .score = score, .out = out, .lse = lse};
  }

  // The index of a key's row in K and V.
  int64_t row_of(int request, int key, int kv_head) const {
    const int64_t page = page_ids[page_indptr[request] + key / kPageSize];
    return (page * kPageSize + key % kPageSize) * shape.num_kv_heads + kv_head;
  }

  Shape shape;
  int v_dim;
  int rows;
  Array q;
  Array k;
  Array v;
  Array out;
  Array lse;
  std::vector<int> q_indptr = {0};
  std::vector<int> page_indptr = {0};
  std::vector<int> page_ids;
  std::vector<int> lengths;
};

std::vector<double> read_row(const Array& array, int64_t row, int dim, int position, const std::optional<Rope>& rope) {
  std::vector<double> values(dim);
  for (int channel = 0; channel < dim; ++channel) values[channel] = array[row * dim + channel];
  for (int pair = 0; rope && pair < dim / 2; ++pair) {
    const double angle = position * std::pow(rope->theta, -2.0 * pair / dim) / rope->scale;
    const double first = values[pair];
    const double second = values[pair + dim / 2];
    values[pair] = first * std::cos(angle) - second * std::sin(angle);
    values[pair + dim / 2] = second * std::cos(angle) + first * std::sin(angle);
  }
  return values;
}

// Compares one row with naive attention in double precision. The logits are small enough to need no reference.
void check_row(const Paged& paged, const Visibility& visibility, const Score& score, int request, int row, int head) {
  const Shape& shape = paged.shape;
  const int keys = paged.lengths[request];
  const int position = row + keys - paged.q_indptr[request + 1];
  const int64_t q_row = int64_t{row} * shape.num_q_heads + head;
  const std::vector<double> q = read_row(paged.q, q_row, shape.head_dim, position, score.rope);
  const double slope = score.alibi_slopes ? static_cast<const float*>(score.alibi_slopes.data)[head] : 0;
  std::vector<double> weighted(paged.v_dim);
  double sum = 0;
  for (int key = 0; key < keys; ++key) {
    if (visibility.causal && key > position) continue;
    if (visibility.window_right >= 0 && key > position + visibility.window_right) continue;
    if (visibility.window_left >= 0 && key < position - visibility.window_left) continue;
    const int64_t kv_row = paged.row_of(request, key, head / (shape.num_q_heads / shape.num_kv_heads));
    const std::vector<double> k = read_row(paged.k, kv_row, shape.head_dim, key, score.rope);
    double logit = std::inner_product(q.begin(), q.end(), k.begin(), 0.0) / std::sqrt(shape.head_dim);
    logit += slope * (key - position);
    const double weight = std::exp(score.soft_cap > 0 ? score.soft_cap * std::tanh(logit / score.soft_cap) : logit);
    sum += weight;
    for (int channel = 0; channel < paged.v_dim; ++channel) {
      weighted[channel] += weight * paged.v[kv_row * paged.v_dim + channel];
    }
  }
  double error = 0;
  double norm = 0;
  for (int channel = 0; channel < paged.v_dim; ++channel) {
    const double expected = sum == 0 ? 0 : weighted[channel] / sum;
    error += std::pow(paged.out[q_row * paged.v_dim + channel] - expected, 2);
    norm += expected * expected;
  }
  ASSERT_LE(std::sqrt(error), 1e-5 * std::sqrt(norm)) << "row " << row << ", head " << head;
  ASSERT_NEAR(std::exp(double{paged.lse[q_row]}), sum, 1e-5 * sum) << "row " << row << ", head " << head;
}

void check_result(const Paged& paged, const Visibility& visibility = {}, const Score& score = {}) {
  for (int request = 0; request < std::ssize(paged.lengths); ++request) {
    for (int row = paged.q_indptr[request]; row < paged.q_indptr[request + 1]; ++row) {
      for (int head = 0; head < paged.shape.num_q_heads; ++head) {
        ASSERT_NO_FATAL_FAILURE(check_row(paged, visibility, score, request, row, head));
      }
    }
  }
}

void expect_all(const Array& array, float value) {
  for (int64_t index = 0; index < array.size(); ++index) ASSERT_EQ(array[index], value) << index;
}

template <class Call>
void expect_error(Error::Kind kind, const std::string& words, Call call) {
  try {
    call();
    ADD_FAILURE() << "no error about " << words;
  } catch (const Error& error) {
    EXPECT_EQ(error.kind(), kind) << error.what();
    EXPECT_PRED_FORMAT2(testing::IsSubstring, words, error.what());
  }
}

constexpr Shape kSmall{.num_q_heads = 6, .num_kv_heads = 2, .head_dim = 32, .dtype = DType::kFloat32};
constexpr Visibility kCausal{.causal = true};

// Decode, a draft, prefill over several tiles, no keys, no queries, and more queries than keys.
std::vector<Lengths> mixed_batch() { return {{1, 333}, {3, 65}, {70, 150}, {2, 0}, {0, 9}, {9, 4}}; }

class EachKernel : public testing::TestWithParam<const cpu::Kernel*> {
  void SetUp() override { cpu::active_kernel() = GetParam(); }
  void TearDown() override { cpu::active_kernel() = cpu::runnable_kernels().back(); }
};

INSTANTIATE_TEST_SUITE_P(, EachKernel, testing::ValuesIn(cpu::runnable_kernels()), [](const auto& named) {
  std::string name = named.param->name;
  std::erase(name, '-');
  return name;
});

TEST_P(EachKernel, ServesEveryTypeAndOddDims) {
  for (const Shape& shape :
       {kSmall, Shape{7, 1, 17, 83, DType::kFloat16}, Shape{2, 2, 128, 128, DType::kBFloat16},
        Shape{4, 2, 40, 24, DType::kBFloat16, DType::kE4M3}, Shape{2, 1, 576, 512, DType::kFloat16, DType::kE5M2}}) {
    SCOPED_TRACE(shape.head_dim);
    Paged paged(shape, mixed_batch());
    attention(paged.batch(), paged.operands(), kCausal);
    check_result(paged, kCausal);
  }
}

TEST_P(EachKernel, AppliesWindowCapAlibiAndRope) {
  std::vector<float> slopes = {0.5F, 0.25F, 0.1F, 0.03F, 0.01F, 0};
  const Tensor alibi = Tensor::contiguous(slopes.data(), DType::kFloat32, {6});
  const Visibility window{.causal = true, .window_left = 70};
  Paged paged(kSmall, mixed_batch());
  for (const Score& score : {Score{.soft_cap = 0.5F}, Score{.soft_cap = 1000}, Score{.alibi_slopes = alibi},
                             Score{.soft_cap = 30, .alibi_slopes = alibi, .rope = Rope{500, 2}}}) {
    attention(paged.batch(), paged.operands(score), window);
    check_result(paged, window, score);
  }
}

TEST_P(EachKernel, MergesASplitRequestToTheSameBits) {
  Paged paged({.num_q_heads = 4, .num_kv_heads = 1, .head_dim = 64, .dtype = DType::kFloat32}, {{1, 9000}});
  attention(paged.batch(), paged.operands());
  check_result(paged);
  const std::vector<char> first = paged.out.bytes();
  for (int repeat = 0; repeat < 10; ++repeat) {
    attention(paged.batch(), paged.operands());
    ASSERT_EQ(paged.out.bytes(), first);
  }
}

TEST_P(EachKernel, VeryNegativeLogitsGiveExactlyOne) {
  for (const auto& [queries, keys] : {Lengths{1, 41}, Lengths{1, 5000}, Lengths{120, 120}}) {
    const Array q(DType::kFloat32, {queries, 1, 128}, 64);
    const Array k(DType::kFloat32, {keys, 1, 128}, -64);
    const Array v(DType::kFloat32, {keys, 1, 128}, 1);
    const Array out(DType::kFloat32, {queries, 1, 128});
    attention({Uniform{1, queries}, Uniform{1, keys}}, {.q = q, .cached = {k, v}, .out = out}, kCausal);
    expect_all(out, 1);
  }
}

// Equal terms are the worst case, since their rounding errors do not cancel.
TEST_P(EachKernel, StaysAccurateOverMillionsOfKeys) {
  constexpr int kKeys = 1 << 22;
  const Array row(DType::kFloat32, {1, 1, 16}, 0.1F);
  const Array out(DType::kFloat32, {1, 1, 16});
  Tensor repeated = row;
  repeated.shape[0] = kKeys;
  repeated.strides[0] = 0;
  attention({Uniform{1, 1}, Uniform{1, kKeys}}, {.q = row, .cached = {repeated, repeated}, .out = out});
  EXPECT_NEAR(out[0], 0.1, 1e-6);
}

TEST_P(EachKernel, NaNReachesOnlyTheRowsThatSeeIt) {
  for (const int queries : {4, 40}) {
    for (Array Paged::*spoilt : {&Paged::k, &Paged::v}) {
      Paged paged(kSmall, {{queries, 50}});
      (paged.*spoilt).set(paged.row_of(0, 48, 0) * kSmall.head_dim, kNaN);
      attention(paged.batch(), paged.operands(), kCausal);
      for (int row = 0; row < queries - 2; ++row) check_row(paged, kCausal, {}, 0, row, 0);
      for (const int64_t row : {queries - 2, queries - 1}) {
        EXPECT_TRUE(std::isnan(paged.out[row * kSmall.num_q_heads * kSmall.head_dim]));
      }
    }
  }
}

TEST_P(EachKernel, FreshKeysAndMergedHalvesEqualTheWhole) {
  constexpr int kDim = 300;
  test::Random random(0);
  Array q(DType::kFloat32, {20, 2, kDim});
  Array kv(DType::kFloat32, {100, 1, kDim});
  q.randomise(random);
  kv.randomise(random);
  Tensor later = kv;
  later.data = static_cast<float*>(later.data) + std::ptrdiff_t{30} * kDim;
  later.shape[0] = 70;
  const auto run = [&](const Batch& batch, const Tensor& cached, const Tensor& fresh, const Partial& result) {
    attention(batch,
              {.q = q, .cached = {cached, cached}, .fresh = {fresh, fresh}, .out = result.out, .lse = result.lse});
  };
  struct Result {
    Array out{DType::kFloat32, {20, 2, kDim}};
    Array lse{DType::kFloat32, {20, 2}};
    Partial partial() const { return {out, lse}; }
  };
  const Result whole;
  const Result extended;
  const Result merged;
  const Result second_half;
  run({Uniform{1, 20}, Uniform{1, 100}}, kv, {}, whole.partial());
  run({Uniform{1, 20}, Uniform{1, 30}, Uniform{1, 70}}, kv, later, extended.partial());
  run({Uniform{1, 20}, Uniform{1, 30}}, kv, {}, merged.partial());
  run({Uniform{1, 20}, Uniform{1, 70}}, later, {}, second_half.partial());
  merge(std::array{merged.partial(), second_half.partial()}, merged.partial());
  for (const Result* result : {&extended, &merged}) {
    for (int64_t index = 0; index < whole.out.size(); ++index) ASSERT_NEAR(result->out[index], whole.out[index], 1e-5);
    for (int64_t index = 0; index < whole.lse.size(); ++index) ASSERT_NEAR(result->lse[index], whole.lse[index], 1e-5);
  }
}

TEST(Plan, CopiesLengthsAndFollowsAnUpdate) {
  Paged first(kSmall, mixed_batch());
  Plan plan(first.batch(), kSmall, kCausal);
  const int length = std::exchange(first.lengths[0], 1);
  plan.run(first.operands());
  first.lengths[0] = length;
  check_result(first, kCausal);

  Paged second(kSmall, {{1, 334}, {20, 20}});
  plan.update(second.batch());
  plan.run(second.operands());
  check_result(second, kCausal);

  const Visibility window{.window_left = 5, .window_right = 2};
  plan.update(first.batch(), {}, window);
  plan.update(second.batch());
  plan.run(second.operands());
  check_result(second, window);
}

TEST(Plan, MayBeDescribedWhileAnotherThreadUpdatesIt) {
  const Shape shape{.num_q_heads = 1, .num_kv_heads = 1, .head_dim = 8};
  Paged paged(shape, std::vector<Lengths>(300, {1, 7}));
  Plan plan(paged.batch(), shape);
  const std::string description = plan.describe(paged.operands());
  std::atomic<bool> has_ended = false;
  std::thread updates([&] {
    for (int step = 0; step < 300; ++step) plan.update(paged.batch());
    has_ended = true;
  });
  while (!has_ended) {
    EXPECT_EQ(plan.describe(paged.operands()), description);
    std::this_thread::yield();
  }
  updates.join();
}

TEST(Attention, RefusesBadInputBeforeWriting) {
  Paged paged(kSmall, mixed_batch());
  const std::vector<char> untouched = paged.out.bytes();
  const auto expect_refusal = [&](Error::Kind kind, const char* words, const Operands& operands) {
    expect_error(kind, words, [&] { attention(paged.batch(), operands); });
    EXPECT_EQ(paged.out.bytes(), untouched);
  };
  Operands operands = paged.operands();
  operands.cached.v.dtype = DType::kInt32;
  expect_refusal(Error::Kind::kType, "int32", operands);

  operands = paged.operands();
  operands.q.shape[0] = operands.out.shape[0] = operands.lse.shape[0] = paged.rows - 1;
  expect_refusal(Error::Kind::kValue, "q: too few rows; request 5", operands);

  paged.page_ids[paged.page_indptr[5]] = Paged::kPages;
  expect_refusal(Error::Kind::kValue, "request 5 has page id 2000", paged.operands());

  paged.q_indptr[2] = 0;
  expect_refusal(Error::Kind::kValue, "queries.indptr", paged.operands());
}

TEST(Append, QuantisesIntoItsSlotsOnly) {
  Array k(DType::kBFloat16, {3, 1, 2}, 3);
  const Array v(DType::kBFloat16, {3, 1, 2}, -1000);
  k.set(4, 5);
  const Array k_cache(DType::kE4M3, {2, 2, 1, 2}, 0);
  const Array v_cache(DType::kE4M3, {2, 2, 1, 2}, 0);
  std::vector<int> slots = {3, -1, 0};
  append(k, v, {.k = k_cache, .v = v_cache, .k_scale = 2}, view(slots));
  const std::array<float, 8> expected = {2.5F, 1.5F, 0, 0, 0, 0, 1.5F, 1.5F};
  for (int index = 0; index < 8; ++index) {
    EXPECT_EQ(k_cache[index], expected[index]) << index;
    EXPECT_EQ(v_cache[index], expected[index] == 0 ? 0 : -448) << index;
  }
}

TEST(Rotate, TurnsQueriesAndKeysAndNormalisesValues) {
  Array q(DType::kFloat16, {1, 1, 3}, 2);
  q.set(1, 3);
  const Array k(DType::kFloat16, {1, 1, 3}, 4), v(DType::kFloat16, {1, 1, 3}, -5);
  const Array k_cache(DType::kE4M3, {1, 1, 1, 3}, 0), v_cache(DType::kE4M3, {1, 1, 1, 3}, 0);
  const Array cos(DType::kFloat32, {1, 1}, 0), sin(DType::kFloat32, {1, 1}, 1);
  std::vector<int> zero = {0};
  rotate_and_append({.x = q, .out = q}, {.k = k, .v = v, .v_norm = Norm{}}, Rotary{cos, sin, view(zero)},
                    {.k = k_cache, .v = v_cache, .k_scale = 2}, view(zero));
  EXPECT_EQ((std::array{q[0], q[1], q[2]}), (std::array{-3.F, 2.F, 2.F}));
  EXPECT_EQ((std::array{k_cache[0], k_cache[1], k_cache[2]}), (std::array{-2.F, 2.F, 2.F}));
  expect_all(v_cache, -1);
}

TEST(Append, RefusesABadSlotBeforeWriting) {
  const Array rows(DType::kFloat16, {2, 1, 8}, 1);
  const Array k_cache(DType::kFloat16, {2, 2, 1, 8}, 0);
  const Array v_cache(DType::kFloat16, {2, 2, 1, 8}, 0);
  std::vector<int> slots = {0, 4};
  expect_error(Error::Kind::kValue, "row 1 has 4", [&] { append(rows, rows, {k_cache, v_cache}, view(slots)); });
  expect_all(k_cache, 0);
}

}  // namespace
}  // namespace rapt
