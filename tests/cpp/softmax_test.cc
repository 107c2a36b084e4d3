#include <gtest/gtest.h>

#include <cmath>

#include "core/score.h"
#include "support.h"

namespace rapt::core {
namespace {

// A state with an accumulator of one channel.
struct Row {
  SoftmaxState state = SoftmaxState::empty();
  float accumulator = 0;

  static Row of_key(float logit, float value) { return {{logit, 1}, value}; }

  Row& merge(const Row& other) {
    accumulator *= state.raise_to(other.state.reference);
    accumulator += other.accumulator * state.absorb(other.state);
    return *this;
  }

  float output() const { return accumulator * state.normaliser(); }
};

TEST(Softmax, AnySplitGivesTheWholeResult) {
  for (int seed = 0; seed < 200; ++seed) {
    test::Random random(seed);
    const int offset = random.one_of({-5000, 0, 5000});  // beyond the range of a float's exponent
    std::vector<Row> splits(random.between(1, 12));
    double sum = 0;
    double weighted = 0;
    for (int key = random.between(1, 40); key > 0; --key) {
      const float logit = static_cast<float>(offset) + 8 * random.normal();
      const float value = random.normal();
      splits[random.engine()() % splits.size()].merge(Row::of_key(logit, value));
      sum += std::exp2(double{logit} - offset);
      weighted += std::exp2(double{logit} - offset) * value;
    }
    Row whole;
    for (const Row& split : splits) whole.merge(split);
    EXPECT_NEAR(whole.output(), weighted / sum, 2e-6) << seed;
    EXPECT_NEAR(whole.state.log2_sum(), offset + std::log2(sum), offset == 0 ? 1e-5 : 1e-3) << seed;
  }
}

TEST(Softmax, NoKeysGiveZeroAndMinusInfinity) {
  const Row row = Row{}.merge(Row{});
  EXPECT_EQ(row.output(), 0);
  EXPECT_EQ(row.state.log2_sum(), -kInfinity);
}

TEST(Softmax, NaNSurvivesInEitherOrder) {
  const Row bad = Row::of_key(kNaN, 1);
  for (const Row& other : {Row{}, Row::of_key(1000, 1)}) {
    EXPECT_TRUE(std::isnan(Row{}.merge(bad).merge(other).output()));
    EXPECT_TRUE(std::isnan(Row{}.merge(other).merge(bad).output()));
  }
}

TEST(FinishRow, ASinkIsAKeyWithoutValue) {
  const float sink = std::log(3.F);
  const Problem problem{.score = {.sinks = {.data = &sink, .dtype = DType::kFloat32}}, .out = {.lse_factor = kLn2}};
  const RowResult with_a_key = finish_row(problem, {}, 0, 0, {0, 1});
  EXPECT_FLOAT_EQ(with_a_key.factor, 0.25F);
  EXPECT_FLOAT_EQ(with_a_key.lse, std::log(4.F));
  const RowResult alone = finish_row(problem, {}, 0, 0, SoftmaxState::empty());
  EXPECT_EQ(alone.factor, 0);
  EXPECT_FLOAT_EQ(alone.lse, sink);
}

TEST(FinishRow, AFaultyRequestGivesNaN) {
  const Request request{.fault = Fault::of(FaultKind::kPageId, 0, 0)};
  const RowResult result = finish_row({.out = {.lse_factor = 1}}, request, 0, 0, SoftmaxState::empty());
  EXPECT_TRUE(std::isnan(result.factor));
  EXPECT_TRUE(std::isnan(result.lse));
}

}  // namespace
}  // namespace rapt::core
