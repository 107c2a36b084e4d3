// The state of a softmax over some of a row's keys, and how states merge. All logits here are in base 2.
#pragma once

#include <cmath>

#include "core/portable.h"

namespace rapt::core {

RAPT_HOST_DEVICE float power_of_two(float x) {
#ifdef __CUDA_ARCH__
  return exp2f(x);  // one instruction, as kernels are built to flush subnormals
#else
  return std::exp2(x);
#endif
}

RAPT_HOST_DEVICE float logarithm2(float x) {
#ifdef __CUDA_ARCH__
  return __log2f(x);  // good to 2^-22
#else
  return std::log2(x);
#endif
}

RAPT_HOST_DEVICE float reciprocal(float x) {
#ifdef __CUDA_ARCH__
  return __fdividef(1, x);
#else
  return 1 / x;
#endif
}

// What to subtract from logits: a row that has seen no key must not compute inf - inf.
RAPT_HOST_DEVICE float finite_reference(float reference) { return reference == -kInfinity ? 0 : reference; }

// sum = the sum of 2^(logit - reference). It goes with an accumulator that holds the values under the same weights.
// The reference is within some 20 of the largest logit. NaN anywhere ends up in the sum, and from there in the result.
struct alignas(8) SoftmaxState {
  float reference;
  float sum;

  static RAPT_HOST_DEVICE SoftmaxState empty() { return {-kInfinity, 0}; }

  // What this state's sum and accumulator are worth against another reference, which is at least as large.
  RAPT_HOST_DEVICE float weight_at(float other) const { return power_of_two(reference - finite_reference(other)); }

  // Raises the reference to at least `other`, and returns the factor for the accumulator.
  RAPT_HOST_DEVICE float raise_to(float other) {
    const float raised = fmaxf(reference, other);
    const float factor = weight_at(raised);
    *this = {raised, sum * factor};
    return factor;
  }

  // Takes in a state whose reference is no larger, and returns the factor for that state's accumulator.
  RAPT_HOST_DEVICE float absorb(const SoftmaxState& other) {
    const float factor = other.weight_at(reference);
    sum = fmaf(other.sum, factor, sum);  // or two copies of a kernel might fuse different products
    return factor;
  }

  RAPT_HOST_DEVICE float normaliser() const { return sum == 0 ? 0 : 1 / sum; }
  RAPT_HOST_DEVICE float log2_sum() const { return reference + logarithm2(sum); }
};

}  // namespace rapt::core
