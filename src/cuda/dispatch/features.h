// What a call asks of a kernel, besides its dims and types. A kernel lists the features that it accepts, so a new one
// reaches none until it is listed.
#pragma once

#include <initializer_list>

#include "core/check_batch.h"
#include "cuda/common/params.h"

namespace rapt::gpu {

enum class Feature : core::uint8_t {
  kMask,
  kFreshKeys,
  kSoftCap,
  kAlibi,
  kTemperature,
  kSinks,
  kScalesPerHead,
  kTrace,
  kRope,
  kBias,
  kTail,             // Q and K in two tensors each
  kUnusualTail,      // wider than MLA's, or after more channels
  kEarlyTail,        // it begins before MLA's does
  kTailInsideChunk,  // it begins within 16 bytes of a cached row
  kUnlikeSources,    // fresh keys whose type or scales are not the cache's
  kUnalignedRows,    // of Q, K or V, to 16 bytes
  kUnusualOutput,    // of another type than a 16-bit Q, or not aligned to 16 bytes
  kLargePool,        // whose rows cannot be numbered in 32 bits
  kOwnValues,        // V apart from K
  kSecondCache,
  kStatistics,  // of sparse attention: the largest logits, or an LSE without the sinks
  kQueriesNotForTma,
  kOutputNotForTma,
};

class Features {
 public:
  constexpr Features(std::initializer_list<Feature> features = {}) {
    for (const Feature feature : features) add_if(true, feature);
  }

  constexpr void add_if(bool condition, Feature feature) { bits_ |= condition ? 1U << static_cast<int>(feature) : 0; }
  constexpr bool has(Feature feature) const { return has_all({feature}); }
  constexpr bool has_all(Features others) const { return (others.bits_ & ~bits_) == 0; }
  constexpr Features with(Features others) const { return Features(bits_ | others.bits_); }
  constexpr Features without(Features others) const { return Features(bits_ & ~others.bits_); }
  constexpr Features shared_with(Features others) const { return Features(bits_ & others.bits_); }

 private:
  constexpr explicit Features(core::uint32_t bits) : bits_(bits) {}

  core::uint32_t bits_ = 0;
};

// The options whose code is in src/core and src/cuda/common, and which every kernel has been tested with.
inline constexpr Features kCommonOptions = {Feature::kMask,          Feature::kFreshKeys, Feature::kSoftCap,
                                            Feature::kAlibi,         Feature::kSinks,     Feature::kTemperature,
                                            Feature::kScalesPerHead, Feature::kTrace,     Feature::kOwnValues};

CacheNumbering number_cache(const core::CheckedBatch& batch, const core::Problem& problem);

Features features_of(const core::CheckedBatch& batch, const core::Problem& problem, const CacheNumbering& numbering);

}  // namespace rapt::gpu
