#include "latent_call.h"

#include "core/limits.h"
#include "core/require.h"

namespace rapt::binding {
namespace {

using core::kAnySize;

bool rows_can_merge(const Tensor& q) {
  return q.shape[0] <= 1 || q.shape[1] <= 1 || q.strides[0] == q.shape[1] * q.strides[1];
}

// [requests, tokens, ...] as [rows, ...].
Tensor with_merged_rows(const Tensor& q) {
  const auto [requests, tokens, heads, dim, unused] = q.shape;
  Tensor rows = q;
  rows.rank = 3;
  rows.shape = {requests * tokens, heads, dim};
  rows.strides = {q.strides[tokens > 1 ? 1 : 0], q.strides[2], q.strides[3]};
  return rows;
}

}  // namespace

nb::tuple attend_to_latents(nb::handle q, nb::handle k_cache, nb::handle block_table, nb::handle cache_seqlens,
                            nb::handle head_dim_v, nb::handle scale, bool causal) {
  const Tensor queries = to_tensor(q, "q");
  const Tensor keys = to_tensor(k_cache, "k_cache");
  core::Named{"q", queries}.given().shaped("[requests, tokens, heads, dim]", {kAnySize, kAnySize, kAnySize, kAnySize});
  core::Named{"k_cache", keys}.given().shaped("[pages, slots, KV heads, dim]",
                                              {kAnySize, kAnySize, kAnySize, kAnySize});
  const auto v_dim = to_value<std::int64_t>(head_dim_v, "head_dim_v", "an integer");
  core::require_range("head_dim_v", v_dim, 1, keys.shape[3]);
  const nb::object copy = rows_can_merge(queries) ? nb::object() : q.attr("contiguous")();

  const auto [requests, tokens, heads, dim, unused] = queries.shape;
  const Batch batch{Uniform{requests, tokens}, BlockTable{to_tensor(block_table, "block_table"),
                                                          to_tensor(cache_seqlens, "cache_seqlens"), keys.shape[1]}};
  Operands operands{.q = with_merged_rows(copy.is_valid() ? to_tensor(copy, "q") : queries),
                    .cached = {.k = keys, .v = keys},
                    .empty_lse = core::kInfinity};
  operands.cached.v.shape[3] = v_dim;
  if (!scale.is_none()) operands.score.scale = to_value<float>(scale, "softmax_scale", "a number");

  const nb::object out = new_tensor_beside(q, {requests, tokens, heads, v_dim});
  const nb::object lse = new_tensor_beside(q, {requests, heads, tokens}, {tokens * heads, 1, heads}, DType::kFloat32);
  const std::int64_t row_count = requests * tokens;
  operands.out = {address_of(out),          queries.dtype, queries.device, 3, {row_count, heads, v_dim},
                  {heads * v_dim, v_dim, 1}};
  operands.lse = {address_of(lse), DType::kFloat32, queries.device, 2, {row_count, heads}, {heads, 1}};
  call_on(queries.device, [&](Stream stream) {
    attention(batch, operands, {.causal = causal}, {.allocate = allocator_for_call(stream)}, stream);
  });
  return nb::make_tuple(out, lse);
}

}  // namespace rapt::binding
