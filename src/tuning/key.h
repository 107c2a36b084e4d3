// What a table knows a call by. Stored tables depend on every rule here, so a change needs a new format version.
#pragma once

#include <compare>

#include "core/check_batch.h"
#include "core/problem.h"

namespace rapt::tuning {

using core::int64_t;

enum class Masked : core::uint8_t { kNone, kAllKeys, kFreshKeys };

// What a plan is made for. Only the window can change later.
struct PlanKey {
  int workers;  // the SMs or threads that the call may use
  DType dtype;
  DType kv_dtype;
  int kv_heads;
  int group;
  int head_dim;
  int v_head_dim;
  int page_size;  // 0 for ragged keys
  bool has_fresh;
  int64_t window;  // 0 for none, or else a bucket

  static PlanKey of(const core::Dims& dims, const core::CheckedBatch& batch, int workers);
  auto operator<=>(const PlanKey&) const = default;  // NOLINT(*-use-nullptr): the 0 is the compiler's own
};

// A bucket is a power of two, and stands for the sizes above its half.
struct Key {
  PlanKey plan;
  bool is_v_in_k;
  Masked mask;
  bool is_causal;
  bool has_sinks;
  bool has_temperature;
  int64_t requests;  // these three are buckets, of whole batches
  int64_t queries;
  int64_t keys;

  static Key of(const core::CheckedBatch& batch, const core::Problem& problem, int workers);
  auto operator<=>(const Key&) const = default;  // NOLINT(*-use-nullptr): the 0 is the compiler's own
};

}  // namespace rapt::tuning
