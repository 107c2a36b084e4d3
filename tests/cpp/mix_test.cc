#include "core/mix.h"

#include <gtest/gtest.h>

#include "support.h"

namespace rapt::core {
namespace {

constexpr int kSms = 132;

// 32 query heads on 8 KV heads of dim 128, with an H100's costs.
Mix mix_on(int workers) {
  const Dims dims{.q_heads = 32, .kv_heads = 8, .group = 4};
  return {Tiling::of(dims, 128, 128, workers, 1, {.per_unit = 4000, .per_key_load = 20, .rows_per_block = 64}),
          Tiling::of(dims, 64, 16, workers, 4, {.per_unit = 1000, .per_key_load = 16, .rows_per_block = 8}), dims.group,
          301, kSms};
}

MixLoad load_of(const Mix& mix, int requests, int queries, int keys) {
  const Request request{.left = kUnbounded, .q_count = queries, .cached_count = keys, .key_count = keys};
  MixLoad load{};
  for (int index = 0; index < requests; ++index) load = load + mix.load_of(request);
  return load;
}

TEST(Mix, OneKindGetsEveryWorker) {
  const Mix mix = mix_on(kSms);
  EXPECT_EQ(mix.prefill_workers({}), 0);
  EXPECT_EQ(mix.prefill_workers(load_of(mix, 100, 8, 4096)), 0);
  EXPECT_EQ(mix.prefill_workers(load_of(mix, 4, 9, 8192)), kSms);
  EXPECT_EQ(mix.prefill_workers(load_of(mix, 4, 2048, 2048)), kSms);
}

TEST(Mix, PaddingAndAFewDecodesDoNotTakeATeamFromLongPrompts) {
  const Mix mix = mix_on(kSms);
  const MixLoad prompts = load_of(mix, 4, 4096, 4096);
  EXPECT_EQ(mix.prefill_workers(prompts + load_of(mix, 60, 0, 0)), kSms);
  EXPECT_EQ(mix.prefill_workers(prompts + load_of(mix, 1, 1, 500)), kSms);
}

TEST(Mix, PrefillGetsMoreWorkersForMoreWork) {
  const Mix mix = mix_on(kSms);
  const auto beside_decodes = [&](int chunk) {
    return mix.prefill_workers(load_of(mix, 128, 1, 4096) + load_of(mix, 1, chunk, 8192));
  };
  EXPECT_EQ(beside_decodes(16), mix.decode.team);
  EXPECT_LT(beside_decodes(512), beside_decodes(2048));
  EXPECT_LT(beside_decodes(2048), kSms);
}

TEST(Mix, EveryRequestHasWorkersAndDecodeHasWholeTeams) {
  for (int seed = 0; seed < 2000; ++seed) {
    test::Random random(seed);
    const Mix mix = mix_on(random.between(5, kSms));
    const int prompts = random.between(1, 9);
    const MixLoad load = load_of(mix, random.between(0, 300), random.between(0, 8), random.between(0, 9000)) +
                         load_of(mix, prompts, random.between(9, 3000), random.one_of({0, 100, 1 << 20}));
    const int workers = mix.prefill_workers(load);
    ASSERT_GE(workers, 1) << seed;
    ASSERT_LE(workers, mix.prefill.workers()) << seed;
    ASSERT_EQ((mix.prefill.workers() - workers) % mix.decode.team, 0) << seed;
  }
}

TEST(Post, NumbersEachProgramsWorkersInOrderAndSpreadsThemEvenly) {
  for (const int blocks : {1, 2, 7, 114, kSms}) {
    for (int prefill_workers = 0; prefill_workers <= blocks; ++prefill_workers) {
      int prefills = 0;
      for (int block = 0; block < blocks; ++block) {
        const Post post = Post::of(block, blocks, prefill_workers);
        ASSERT_EQ(post.worker, post.is_prefill ? prefills : block - prefills);
        prefills += post.is_prefill ? 1 : 0;
        ASSERT_LT(std::abs(prefills * blocks - (block + 1) * prefill_workers), blocks);
      }
      ASSERT_EQ(prefills, prefill_workers);
    }
  }
}

}  // namespace
}  // namespace rapt::core
