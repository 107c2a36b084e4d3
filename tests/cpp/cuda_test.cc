// What only a C++ program meets on a GPU: CUDA's own allocator beside captures, and a driver that is too old.
#include <cuda_runtime_api.h>
#include <gtest/gtest.h>

#include <optional>
#include <set>
#include <thread>
#include <vector>

#include "core/number.h"
#include "cuda/runtime/counters.h"
#include "rapt/rapt.h"

namespace rapt {
namespace {

constexpr Device kGpu{0};
constexpr int kRequests = 600, kDim = 64;
constexpr Shape kShape{.num_q_heads = 1, .num_kv_heads = 1, .head_dim = kDim, .dtype = DType::kFloat16, .device = kGpu};

Batch batch_of(int requests) { return {Uniform{requests, 1}, Uniform{requests, 1}}; }

// Each request has one key, so its result is its value.
class Capture : public testing::Test {
 protected:
  void SetUp() override {
    if (int gpus = 0; cudaGetDeviceCount(&gpus) != cudaSuccess || gpus == 0) GTEST_SKIP() << "no GPU";
    for (size_t index = 0; index < values_.size(); ++index)
      core::store_number(values_.data(), DType::kFloat16, static_cast<int>(index),
                         static_cast<float>(1 + index % 1000));
    ASSERT_EQ(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking), cudaSuccess);
    const Tensor zeros = new_rows();
    operands_ = {.q = zeros, .cached = {.k = zeros, .v = new_rows()}, .out = new_rows()};
    ASSERT_EQ(cudaMemcpy(operands_.cached.v.data, values_.data(), kBytes, cudaMemcpyHostToDevice), cudaSuccess);
    ASSERT_EQ(cudaDeviceSynchronize(), cudaSuccess);
  }

  template <class Work>
  void capture(Work work) {
    ASSERT_EQ(cudaStreamBeginCapture(stream_, cudaStreamCaptureModeGlobal), cudaSuccess);
    EXPECT_NO_THROW(work(Stream{stream_}));
    cudaGraph_t graph = nullptr;
    ASSERT_EQ(cudaStreamEndCapture(stream_, &graph), cudaSuccess);
    ASSERT_EQ(cudaGraphInstantiate(&launchable_, graph), cudaSuccess);
    cudaGraphDestroy(graph);
  }

  void launch_and_verify() const {
    ASSERT_EQ(cudaGraphLaunch(launchable_, stream_), cudaSuccess);
    check();
    std::vector<std::uint16_t> results(values_.size());
    ASSERT_EQ(cudaMemcpy(results.data(), operands_.out.data, kBytes, cudaMemcpyDeviceToHost), cudaSuccess);
    EXPECT_EQ(results, values_);
    cudaGraphExecDestroy(launchable_);
  }

  Operands operands_;

 private:
  static constexpr size_t kBytes = size_t{2} * kRequests * kDim;

  Tensor new_rows() {
    void* data = nullptr;
    EXPECT_EQ(cudaMalloc(&data, kBytes), cudaSuccess);
    EXPECT_EQ(cudaMemset(data, 0, kBytes), cudaSuccess);
    memory_.emplace_back(data, cudaFree);
    return Tensor::contiguous(data, DType::kFloat16, {kRequests, 1, kDim}, kGpu);
  }

  std::vector<std::uint16_t> values_ = std::vector<std::uint16_t>(kBytes / 2);
  std::vector<std::shared_ptr<void>> memory_;
  cudaStream_t stream_ = nullptr;
  cudaGraphExec_t launchable_ = nullptr;
};

TEST_F(Capture, AnUpdateMayGrowThePlan) {
  Plan plan(batch_of(1), kShape);
  check();
  capture([&](Stream stream) {
    plan.update(batch_of(kRequests), stream);
    plan.run(operands_, stream);
  });
  launch_and_verify();
}

TEST_F(Capture, APlanMayBeMadeAndDroppedInside) {
  capture([&](Stream stream) { Plan(batch_of(kRequests), kShape, {}, {}, stream).run(operands_, stream); });
  launch_and_verify();
}

TEST_F(Capture, AnotherThreadMayMakeUseAndDropPlans) {
  std::optional<Plan> earlier(std::in_place, batch_of(1), kShape);
  capture([&](Stream stream) {
    std::thread([&] {
      earlier.reset();
      const Stream own{cudaStreamPerThread};
      EXPECT_NO_THROW(Plan(batch_of(1), kShape, {}, {}, own).describe(operands_, own));
      EXPECT_NO_THROW(attention(batch_of(1), operands_, {}, {}, own));
    }).join();
    attention(batch_of(kRequests), operands_, {}, {}, stream);
  });
  launch_and_verify();
}

TEST_F(Capture, OnlyALivingGraphHoldsCounters) {
  static auto& pool = *new gpu::CounterPool(1);  // a graph's end may come after the test's
  std::uint32_t* held = nullptr;
  capture([&](Stream stream) {
    held = pool.set_for({1}, static_cast<cudaStream_t>(stream.handle));
    attention(batch_of(kRequests), operands_, {}, {}, stream);
  });
  constexpr unsigned kGraphs = 5000;
  std::set<std::uint32_t*> sets;
  for (unsigned number = 2; number < kGraphs; ++number) {
    ASSERT_EQ(cudaStreamBeginCapture(cudaStreamPerThread, cudaStreamCaptureModeGlobal), cudaSuccess);
    sets.insert(pool.set_for({number}, cudaStreamPerThread));
    cudaGraph_t graph = nullptr;
    ASSERT_EQ(cudaStreamEndCapture(cudaStreamPerThread, &graph), cudaSuccess);
    cudaGraphDestroy(graph);
  }
  EXPECT_LT(sets.size(), kGraphs / 4);
  EXPECT_FALSE(sets.contains(held));
  launch_and_verify();
}

// CTest runs it with a stand-in for the driver.
TEST(DISABLED_OldDriver, IsNamedAsTheCause) {
  try {
    const Plan plan(batch_of(1), kShape);
    FAIL();
  } catch (const Error& error) {
    EXPECT_NE(std::string(error.what()).find("the NVIDIA driver supports CUDA 11.8, and Rapt was built with CUDA"),
              std::string::npos)
        << error.what();
  }
}

}  // namespace
}  // namespace rapt
