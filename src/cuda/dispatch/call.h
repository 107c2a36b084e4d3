// A call, as far as the host can know it without reading lengths that are on the GPU.
#pragma once

#include <algorithm>

#include "core/capacity.h"
#include "core/chores.h"
#include "cuda/dispatch/features.h"

namespace rapt::gpu {

inline const core::Chores kNoChores;

struct Call {
  const core::CheckedBatch& batch;
  const core::Problem& problem;
  bool has_plan;
  bool is_captured;  // and so may have to serve other lengths
  const core::Chores& chores = kNoChores;
  CacheNumbering numbering = number_cache(batch, problem);
  Features features = features_of(batch, problem, numbering);

  int requests() const { return batch.view.requests; }

  // A graph whose hint allows a longer prompt than its present batch has room for. That batch is then a dummy.
  bool may_meet_any_mix() const {
    return is_captured && batch.view.queries.indptr &&
           batch.hinted_max_q_len > std::max(problem.q_rows - requests() + 1, 0) &&
           core::event_of_request(static_cast<int>(most_tokens()), problem.dims.group) == core::Event::kPrefill;
  }

  // Of one request.
  core::int64_t most_tokens() const {
    const core::int64_t bound = is_captured ? batch.hinted_max_q_len : batch.max_q_len;
    return bound > 0 ? std::min<core::int64_t>(bound, problem.q_rows) : problem.q_rows;
  }

  core::int64_t typical_tokens() const {
    const core::int64_t mean = core::ceil_div(problem.q_rows, std::max(requests(), 1));
    return batch.max_q_len > 0 ? std::min(mean, batch.max_q_len) : mean;
  }

  // Packed, per request and KV head.
  core::int64_t typical_rows() const { return typical_tokens() * problem.dims.group; }

  // Of all requests. An engine's block table is as wide as its longest context, so without a hint this is far too many,
  // and the call gets a kernel that is good at any length. With lists, of one query each.
  double most_keys() const {
    if (problem.dims.listed_keys > 0) return static_cast<double>(problem.dims.listed_keys) * requests();
    const double room = core::most_cached_and_fresh_keys(batch.view, problem);
    return batch.max_kv_len > 0 ? std::min(room, static_cast<double>(batch.max_kv_len) * requests()) : room;
  }
};

}  // namespace rapt::gpu
