// Split policies, and tuning tables through the public API.
#include <gtest/gtest.h>

#include <algorithm>

#include "core/host_plan.h"
#include "rapt/rapt.h"
#include "tuning/choice.h"

namespace rapt {
namespace {

using tuning::Split;

int splits_of_a_lone_decode(Split split) {
  const core::Dims dims{.q_heads = 1, .kv_heads = 1, .group = 1, .head_dim = 64, .v_dim = 64};
  const core::Costs costs{.per_unit = 1000,
                          .per_key_load = 16,
                          .rows_per_block = 1,
                          .per_combine = 2000,
                          .per_split = 200,
                          .least_share = 1000};
  const auto tiling = tuning::with_split(core::Tiling::of(dims, 8, 16, 132, 1, costs), split);
  if (!tiling) return -1;
  const core::Request request{.left = core::kUnbounded, .q_count = 1, .cached_count = 8192, .key_count = 8192};
  return std::max(core::plan_parts(*tiling, {&request, 1}).front().end.splits, 1);
}

TEST(Tuning, SplitPoliciesDoWhatTheyAreCalled) {
  EXPECT_EQ(splits_of_a_lone_decode(Split::kNever), 1);
  EXPECT_GT(splits_of_a_lone_decode(Split::kLess), 1);
  EXPECT_GT(splits_of_a_lone_decode(Split::kDefault), splits_of_a_lone_decode(Split::kLess));
  EXPECT_GT(splits_of_a_lone_decode(Split::kMore), splits_of_a_lone_decode(Split::kDefault));
}

TEST(Tuning, LoadingAppliesATableAndWarnsOfOtherDevices) {
  const auto describe = [] {
    constexpr int kPages = 512;
    std::vector<int> ids(kPages), length = {6000};
    std::vector<std::uint16_t> values(size_t{16} * 128), out(size_t{3} * 4 * 128);
    const auto tensor = [](auto& data, std::initializer_list<std::int64_t> shape) {
      return Tensor::contiguous(data.data(), sizeof data[0] == 2 ? DType::kBFloat16 : DType::kInt32, shape);
    };
    const Plan plan({Uniform{1, 3}, BlockTable{tensor(ids, {1, kPages}), tensor(length, {1}), 16}},
                    {.num_q_heads = 4, .num_kv_heads = 1, .head_dim = 128}, {}, {.max_sms = 1});
    std::vector k = values, v = values;
    return plan.describe({.q = tensor(values, {3, 4, 128}),
                          .cached = {.k = tensor(k, {1, 16, 1, 128}), .v = tensor(v, {1, 16, 1, 128})},
                          .out = tensor(out, {3, 4, 128})});
  };
  const std::filesystem::path table = std::filesystem::path(__FILE__).parent_path() / "../tuning_v1.json";
  EXPECT_NE(load_tuning(table).find("are not applied"), std::string::npos);
  EXPECT_THROW(load_tuning(__FILE__), Error);
  EXPECT_NE(describe().find("tuned to cpu, split never"), std::string::npos);
  EXPECT_EQ(load_tuning({}), "");
  EXPECT_EQ(describe().find("tuned"), std::string::npos);
}

}  // namespace
}  // namespace rapt
