// The choice of kernel, which needs no GPU: it never reads a tensor.
#include <gtest/gtest.h>

#include "core/check_operands.h"
#include "cuda/dispatch/select.h"

namespace rapt::gpu {
namespace {

constexpr GpuLimits kH100{true, 132, 232'448, 233'472, 13.5F};
constexpr GpuLimits kA100{false, 108, 166'912, 167'936, 14.1F};
constexpr std::int64_t kPageSize = 64, kLongestContext = 1 << 17;

Tensor on_gpu(DType dtype, std::initializer_list<std::int64_t> shape) {
  alignas(16) static char never_read[16];
  return Tensor::contiguous(never_read, dtype, shape, Device{0});
}

// A call with a plan, over a block table, whose offsets and lengths are on the GPU.
struct Step {
  std::int64_t requests = 1;
  std::int64_t rows = requests;
  std::int64_t table_keys = 512;
  std::int64_t heads = 32, kv_heads = 8, dim = 128;
  std::int64_t max_q_len = 0, max_kv_len = 0;
  bool is_captured = false;
  bool has_rope = false;
  bool is_batch_invariant = false;
  DType q_type = DType::kBFloat16, cache_type = q_type;
  GpuLimits gpu = kH100;

  template <class Visit>
  auto visit(Visit with_call) const {
    const Batch batch{.queries = Ragged{on_gpu(DType::kInt32, {requests + 1})},
                      .keys = BlockTable{on_gpu(DType::kInt32, {requests, table_keys / kPageSize}),
                                         on_gpu(DType::kInt32, {requests}), kPageSize},
                      .max_q_len = max_q_len,
                      .max_kv_len = max_kv_len};
    const std::int64_t v_dim = std::min<std::int64_t>(dim, 512);
    const Tensor cache = on_gpu(cache_type, {10'000, kPageSize, kv_heads, dim});
    Operands operands{.q = on_gpu(q_type, {rows, heads, dim}),
                      .cached = {.k = cache, .v = cache},
                      .out = on_gpu(DType::kBFloat16, {rows, heads, v_dim})};
    operands.cached.v.shape[3] = v_dim;
    if (has_rope) operands.score.rope.emplace();
    const core::Dims dims = core::check_shape(core::shape_of(operands, core::form_of(batch)));
    const core::CheckedBatch checked = core::check_batch(batch, {.causal = true}, Device{0});
    const core::Problem problem = core::check_operands(operands, dims, checked, Device{0});
    return with_call(possible_launches(gpu, dims, {0, is_batch_invariant}), Call{checked, problem, true, is_captured});
  }

  std::string_view kernel() const {
    return visit(
        [](const auto& launches, const Call& call) { return launches[choose_launch(launches, call)].kernel->name; });
  }
};

class Dispatch : public testing::Test {
 protected:
  void SetUp() override {
    for (const char* family : {"decode", "prefill", "mixed", "general"}) require(family, 128);
    for (const char* family : {"latent", "striped"}) require(family, 576);
  }

 private:
  static void require(const char* family, int dim) {
    const Instance* found = find_instance(
        family,
        {.head_dim = dim, .v_dim = dim == 576 ? 0 : dim, .dtype = DType::kBFloat16, .kv_dtype = DType::kBFloat16});
    if (found == nullptr || found->qk_dim != dim)
      GTEST_SKIP() << "this build has no " << family << " kernel at dim " << dim;
  }
};

TEST_F(Dispatch, EachKindOfBatchGetsItsKernel) {
  EXPECT_EQ((Step{.requests = 64, .table_keys = 4096}.kernel()), "decode");
  EXPECT_EQ((Step{.requests = 8, .rows = 64, .max_q_len = 8}.kernel()), "decode");
  EXPECT_EQ((Step{.rows = 127}.kernel()), "prefill-64");
  EXPECT_EQ((Step{.rows = 4096, .table_keys = 4096}.kernel()), "prefill");
  EXPECT_EQ((Step{.requests = 64, .rows = 575}.kernel()), "mixed");
  EXPECT_EQ((Step{.heads = 16, .kv_heads = 1, .dim = 576}.kernel()), "striped");
  EXPECT_EQ((Step{.requests = 128, .table_keys = 4096, .heads = 128, .kv_heads = 1, .dim = 576}.kernel()), "latent");
  EXPECT_EQ((Step{.has_rope = true}.kernel()), "general");
}

TEST_F(Dispatch, TwoDecodeBlocksShareAnSmForManyShortItems) {
  EXPECT_EQ(Step{.requests = 17}.kernel(), "decode-2");
  EXPECT_EQ(Step{.requests = 16}.kernel(), "decode");
  EXPECT_EQ((Step{.requests = 17, .table_keys = 4096, .max_kv_len = 1024}.kernel()), "decode-2");
  EXPECT_EQ((Step{.requests = 17, .rows = 68, .max_q_len = 4}.kernel()), "decode");
}

TEST_F(Dispatch, OtherGpusGetThePortableKernels) {
  EXPECT_EQ((Step{.requests = 64, .gpu = kA100}.kernel()), "decode");
  EXPECT_EQ((Step{.rows = 4096, .gpu = kA100}.kernel()), "general");
  EXPECT_EQ((Step{.requests = 128, .heads = 128, .kv_heads = 1, .dim = 576, .gpu = kA100}.kernel()), "striped");
}

TEST_F(Dispatch, MlaOverFp8GetsAKernelThatServesItsValues) {
  const auto with_own_values = [](const auto& launches, Call call) {
    call.features.add_if(true, Feature::kOwnValues);
    return launches[choose_launch(launches, call)].kernel->name;
  };
  Step step{.heads = 16, .kv_heads = 1, .dim = 576, .cache_type = DType::kE4M3};
  EXPECT_EQ(step.kernel(), "striped");
  EXPECT_EQ(step.visit(with_own_values), "latent");
  step.q_type = DType::kE4M3;
  EXPECT_EQ(step.kernel(), "striped");
  EXPECT_EQ(step.visit(with_own_values), "general");
}

TEST_F(Dispatch, AFeatureThatNoKernelListsIsRefused) {
  Step{}.visit([](const auto& launches, Call call) {
    call.features.add_if(true, static_cast<Feature>(31));
    EXPECT_THROW(choose_launch(launches, call), Error);
  });
}

TEST_F(Dispatch, TheWidthOfATableDoesNotMatterToDecodes) {
  for (const std::int64_t requests : {1, 8, 512})
    EXPECT_EQ((Step{.requests = requests, .table_keys = kLongestContext, .is_captured = true}.kernel()), "decode");
}

TEST_F(Dispatch, AHintOnKeysMakesUpForAWideTable) {
  for (const Step& narrow :
       {Step{.rows = 127}, Step{.requests = 2, .rows = 100}, Step{.heads = 16, .kv_heads = 1, .dim = 576}}) {
    Step wide = narrow;
    wide.table_keys = kLongestContext;
    EXPECT_NE(wide.kernel(), narrow.kernel());
    wide.max_kv_len = narrow.table_keys;
    EXPECT_EQ(wide.kernel(), narrow.kernel());
  }
}

TEST_F(Dispatch, AGraphOfADummyBatchIsReadyForThePromptsThatItsHintAllows) {
  for (const std::int64_t requests : {1, 2, 256, 512}) {
    Step step{.requests = requests, .rows = 512, .max_q_len = 8192, .is_captured = true};
    EXPECT_EQ(step.kernel(), "mixed");
    step.dim = 256, step.cache_type = DType::kE4M3;  // which has no mixed kernel
    EXPECT_EQ(step.kernel(), "prefill");
  }
  EXPECT_EQ((Step{.requests = 512, .max_q_len = 512}.kernel()), "decode-2");
  EXPECT_EQ((Step{.requests = 512, .is_captured = true}.kernel()), "decode-2");
  EXPECT_EQ((Step{.requests = 8, .max_q_len = 8192, .is_captured = true}.kernel()), "decode");
  EXPECT_EQ((Step{.rows = 127, .max_q_len = 127, .is_captured = true}.kernel()), "prefill-64");
}

TEST_F(Dispatch, WithBatchInvarianceEveryBatchGetsOneProgram) {
  for (Step step : {Step{}, Step{.rows = 127}, Step{.requests = 64, .rows = 575, .max_kv_len = 1}}) {
    step.is_batch_invariant = true;
    EXPECT_TRUE(step.kernel().starts_with("prefill"));
    step.kv_heads = 1;
    step.dim = 576;
    EXPECT_TRUE(step.kernel().starts_with("latent"));
  }
}

}  // namespace
}  // namespace rapt::gpu
