#pragma once

#include <initializer_list>
#include <random>
#include <vector>

#include "core/batch_view.h"

namespace rapt::test {

class Random {
 public:
  explicit Random(int seed) : engine_(seed) {}

  int between(int low, int high) { return std::uniform_int_distribution(low, high)(engine_); }
  bool one_in(int times) { return between(1, times) == 1; }
  int one_of(std::initializer_list<int> choices) { return choices.begin()[engine_() % choices.size()]; }
  float normal() { return std::normal_distribution<float>()(engine_); }
  std::mt19937& engine() { return engine_; }

 private:
  std::mt19937 engine_;
};

template <class Index>
core::IndexArray index_array(const std::vector<Index>& values) {
  return {.data = values.data(), .size = std::ssize(values), .stride = 1, .wide = sizeof(Index) == 8};
}

}  // namespace rapt::test
