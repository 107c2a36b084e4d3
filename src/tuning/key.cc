#include "tuning/key.h"

#include <algorithm>
#include <bit>

#include "core/capacity.h"

namespace rapt::tuning {
namespace {

int64_t bucket_of(double size) {
  constexpr double kLargest = 0x1p62;
  return static_cast<int64_t>(std::bit_ceil(static_cast<std::uint64_t>(std::min(size, kLargest))));
}

Masked masked_by(const core::Lookup& lookup) {
  if (lookup.mask == nullptr) return Masked::kNone;
  return lookup.mask_is_fresh_only ? Masked::kFreshKeys : Masked::kAllKeys;
}

}  // namespace

PlanKey PlanKey::of(const core::Dims& dims, const core::CheckedBatch& batch, int workers) {
  const int left = batch.view.left;
  return {.workers = workers,
          .dtype = dims.dtype,
          .kv_dtype = dims.kv_dtype,
          .kv_heads = dims.kv_heads,
          .group = dims.group,
          .head_dim = dims.head_dim,
          .v_head_dim = dims.v_dim,
          .page_size = batch.form.is_paged ? batch.form.page_size : 0,
          .has_fresh = batch.form.has_fresh,
          .window = left == core::kUnbounded ? 0 : bucket_of(left)};
}

Key Key::of(const core::CheckedBatch& batch, const core::Problem& problem, int workers) {
  const core::BatchView& view = batch.view;
  return {.plan = PlanKey::of(problem.dims, batch, workers),
          .is_v_in_k = problem.cached.k.data != nullptr && problem.cached.v == problem.cached.k,
          .mask = masked_by(view.lookup),
          // A lone query sees the same keys either way, and callers differ in which they say.
          .is_causal = view.right != core::kUnbounded || view.causal_flags || view.right_windows ||
                       problem.q_rows <= view.requests,
          .has_sinks = static_cast<bool>(problem.score.sinks),
          .has_temperature = problem.score.temperature_length > 0,
          .requests = bucket_of(view.requests),
          .queries = bucket_of(problem.q_rows),
          .keys = bucket_of(core::most_cached_and_fresh_keys(view, problem))};
}

}  // namespace rapt::tuning
