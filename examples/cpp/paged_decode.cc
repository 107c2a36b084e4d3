// Appends two requests' keys to a paged cache, decodes a token for each, and checks the result with plain loops.
#include <rapt/rapt.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <exception>
#include <iostream>
#include <random>
#include <vector>

#include "device_memory.h"

namespace {

using rapt::DType;
using BFloat16 = std::uint16_t;  // the upper half of a float

constexpr int kQueryHeads = 8, kKvHeads = 2, kDim = 64;
constexpr int kPages = 8, kPageSize = 16;
constexpr int kRequests = 2, kTableWidth = 3;
constexpr std::array kLengths = {40, 7};
constexpr std::array kTable = {5, 2, 6, /* the second request */ 1, -1, -1};
constexpr int kKeys = kLengths[0] + kLengths[1];

float widen(BFloat16 value) { return std::bit_cast<float>(std::uint32_t{value} << 16); }

std::vector<BFloat16> random_rows(int rows, unsigned seed) {
  std::mt19937 generator(seed);
  std::normal_distribution<float> normal;
  std::vector<BFloat16> values(rows * kDim);
  for (BFloat16& value : values) value = std::bit_cast<std::uint32_t>(normal(generator)) >> 16;
  return values;
}

struct Inputs {
  std::vector<BFloat16> q = random_rows(kRequests * kQueryHeads, 1);
  std::vector<BFloat16> k = random_rows(kKeys * kKvHeads, 2);  // the requests' keys, back to back
  std::vector<BFloat16> v = random_rows(kKeys * kKvHeads, 3);
};

std::vector<int> slots_of_keys() {
  std::vector<int> slots;
  for (int request = 0; request < kRequests; ++request) {
    for (int key = 0; key < kLengths[request]; ++key) {
      slots.push_back(kTable[request * kTableWidth + key / kPageSize] * kPageSize + key % kPageSize);
    }
  }
  return slots;
}

std::vector<float> decode_with_rapt(const Inputs& inputs, rapt::Device device) {
  DeviceMemory memory(device);

  const std::vector<BFloat16> empty_pool(kPages * kPageSize * kKvHeads * kDim);
  const rapt::Cache cache{.k = memory.upload(empty_pool, DType::kBFloat16, {kPages, kPageSize, kKvHeads, kDim}),
                          .v = memory.upload(empty_pool, DType::kBFloat16, {kPages, kPageSize, kKvHeads, kDim})};
  rapt::append(memory.upload(inputs.k, DType::kBFloat16, {kKeys, kKvHeads, kDim}),
               memory.upload(inputs.v, DType::kBFloat16, {kKeys, kKvHeads, kDim}), cache,
               memory.upload(slots_of_keys(), DType::kInt32, {kKeys}));

  const rapt::BlockTable keys{
      .table = memory.upload(std::vector(kTable.begin(), kTable.end()), DType::kInt32, {kRequests, kTableWidth}),
      .lengths = memory.upload(std::vector(kLengths.begin(), kLengths.end()), DType::kInt32, {kRequests}),
      .page_size = kPageSize};
  const rapt::Plan plan({.queries = rapt::Uniform{.requests = kRequests, .length = 1}, .keys = keys},
                        {.num_q_heads = kQueryHeads, .num_kv_heads = kKvHeads, .head_dim = kDim, .device = device});

  std::vector<float> result(inputs.q.size());
  const rapt::Tensor out = memory.upload(result, DType::kFloat32, {kRequests, kQueryHeads, kDim});
  plan.run({.q = memory.upload(inputs.q, DType::kBFloat16, {kRequests, kQueryHeads, kDim}),
            .cached = {.k = cache.k, .v = cache.v},
            .out = out});
  rapt::check();
  memory.download(out, result);
  return result;
}

std::vector<double> decode_with_loops(const Inputs& inputs) {
  std::vector<double> result(inputs.q.size());
  for (int row = 0; row < kRequests * kQueryHeads; ++row) {
    const int request = row / kQueryHeads, kv_head = row % kQueryHeads / (kQueryHeads / kKvHeads);
    const int first_key = request == 0 ? 0 : kLengths[0];
    double total_weight = 0;
    for (int key = first_key; key < first_key + kLengths[request]; ++key) {
      const int at = (key * kKvHeads + kv_head) * kDim;
      double dot = 0;
      for (int c = 0; c < kDim; ++c) dot += widen(inputs.q[row * kDim + c]) * widen(inputs.k[at + c]);
      const double weight = std::exp(dot / std::sqrt(kDim));
      for (int c = 0; c < kDim; ++c) result[row * kDim + c] += weight * widen(inputs.v[at + c]);
      total_weight += weight;
    }
    for (int c = 0; c < kDim; ++c) result[row * kDim + c] /= total_weight;
  }
  return result;
}

}  // namespace

int main() try {
  const Inputs inputs;
  const std::vector<double> expected = decode_with_loops(inputs);
  const auto is_close = [](double got, double wanted) { return std::abs(got - wanted) < 1e-2; };
  for (const rapt::Device device : available_devices()) {
    const bool right = std::ranges::equal(decode_with_rapt(inputs, device), expected, is_close);
    std::cout << (device.is_cpu() ? "CPU" : "GPU") << ": the result is " << (right ? "right" : "WRONG") << '\n';
    if (!right) return 1;
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
