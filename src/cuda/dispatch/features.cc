#include "cuda/dispatch/features.h"

#include <numeric>

#include "cuda/runtime/tensor_map.h"

namespace rapt::gpu {
namespace {

using enum Feature;

// Structures are taken apart by binding, so that a new member does not compile until it has been given a feature here.

void add_lookup(Features& features, const core::Lookup& lookup) {
  const auto& [page_ids, page_size, mask, mask_is_packed, mask_is_fresh_only] = lookup;
  features.add_if(mask != nullptr, kMask);
}

void add_score(Features& features, const core::ScoreView& score) {
  const auto& [scale, soft_cap, temperature_length, alibi_by_row, has_rope, alibi_slopes, sinks, rope_log2_theta,
               rope_scale, bias] = score;
  features.add_if(soft_cap > 0, kSoftCap);
  features.add_if(temperature_length > 0, kTemperature);
  features.add_if(has_rope, kRope);
  features.add_if(static_cast<bool>(bias), kBias);
  features.add_if(static_cast<bool>(alibi_slopes), kAlibi);
  features.add_if(static_cast<bool>(sinks), kSinks);
}

void add_source(Features& features, const core::SourceView& source, bool is_packed) {
  const auto& [k, k_tail, v, pages, k_scale, v_scale] = source;
  features.add_if(!k.is_aligned_to(16) || !(is_packed || k_tail.is_aligned_to(16)) || !v.is_aligned_to(16),
                  kUnalignedRows);
  features.add_if(k_scale.per_head != nullptr || v_scale.per_head != nullptr, kScalesPerHead);
}

// Lists and records decide the instantiation.
void add_sparse(Features& features, const core::Problem& problem) {
  const core::SparseView& sparse = problem.sparse;
  const auto& [lists, first_places, record, lse_is_without_sinks, max_logits, max_row_stride, max_head_stride] = sparse;
  features.add_if(sparse.has_second_cache(), kSecondCache);
  features.add_if((lse_is_without_sinks && problem.out.lse != nullptr) || max_logits != nullptr, kStatistics);
}

void add_output(Features& features, const core::Problem& problem) {
  const auto& [rows, lse, lse_row_stride, lse_head_stride, lse_factor, empty_lse, dtype, fills_out_padding,
               fills_lse_padding] = problem.out;
  const bool has_usual_type = core::is_fp8(problem.dims.dtype) ? core::is_16_bit(dtype) : dtype == problem.dims.dtype;
  features.add_if(!has_usual_type || !rows.is_aligned_to(16), kUnusualOutput);
  features.add_if(!can_map_packed(problem, rows), kOutputNotForTma);
}

RowNumbering number_rows(const core::RowsView& rows, int64_t pages, int page_size) {
  const int64_t page_stride = pages > 1 ? rows.page_stride : 0, slot_stride = page_size > 1 ? rows.slot_stride : 0;
  // A copy of no bytes from no row needs an aligned address too.
  const int64_t divisor = std::gcd(page_stride, slot_stride), unit = divisor == 0 ? 16 : divisor;
  const int64_t per_page = page_stride / unit, per_slot = slot_stride / unit;
  const int64_t last = (pages - 1) * per_page + (page_size - 1) * per_slot;
  if (std::min(per_page, per_slot) < 0 || std::max(unit, last) >= UINT32_MAX || pages > INT32_MAX) return {};
  return {static_cast<uint32_t>(unit), static_cast<uint32_t>(per_page), static_cast<uint32_t>(per_slot)};
}

}  // namespace

CacheNumbering number_cache(const core::CheckedBatch& batch, const core::Problem& problem) {
  const core::SourceView& cache = problem.cached;
  const int page_size = batch.form.is_pool ? problem.sparse.lists[0].page_size.value : batch.form.page_size;
  return {number_rows(cache.k, cache.pages, page_size), number_rows(cache.v, cache.pages, page_size)};
}

Features features_of(const core::CheckedBatch& batch, const core::Problem& problem, const CacheNumbering& numbering) {
  constexpr int kMlaMainDim = 512, kMlaTailDim = 64;
  const auto& [dims, main_dim, q_rows, q, q_tail, cached, fresh, score, out, trace, stand_ins, q_scale,
               q_scale_is_per_query_head, has_fresh, sparse] = problem;
  Features features;
  add_lookup(features, batch.view.lookup);
  add_score(features, score);
  for (const core::SourceView* source : {&cached, &fresh})
    add_source(features, *source, static_cast<bool>(sparse.record));
  add_sparse(features, problem);
  add_output(features, problem);
  features.add_if(static_cast<bool>(trace), kTrace);
  features.add_if(q_scale.per_head != nullptr, kScalesPerHead);
  features.add_if(!q.is_aligned_to(16), kUnalignedRows);
  features.add_if(!can_map_packed(problem, q), kQueriesNotForTma);
  features.add_if(core::has_own_values(problem), kOwnValues);
  features.add_if(!numbering.fits(), kLargePool);
  if (has_fresh) {
    features.add_if(true, kFreshKeys);
    features.add_if(dims.kv_dtype != dims.dtype || !core::has_like_sources(problem), kUnlikeSources);
  }
  if (main_dim < dims.head_dim) {
    features.add_if(true, kTail);
    features.add_if(main_dim < kMlaMainDim, kEarlyTail);
    features.add_if(main_dim > kMlaMainDim || dims.head_dim - main_dim > kMlaTailDim, kUnusualTail);
    features.add_if(main_dim * core::size_of(dims.kv_dtype) % 16 != 0, kTailInsideChunk);
    features.add_if(main_dim * core::size_of(dims.dtype) % 16 != 0 || !q_tail.is_aligned_to(16), kUnalignedRows);
    features.add_if(!can_map_packed(problem, q_tail), kQueriesNotForTma);
  }
  return features;
}

}  // namespace rapt::gpu
