#include "latent_call.h"

#include <algorithm>

#include "autograd.h"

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
  AutogradNotes autograd;
  const Tensor queries = autograd.read(q, "q");
  const Tensor keys = autograd.read(k_cache, "k_cache");
  core::Named{"q", queries}.given().shaped("[requests, tokens, heads, dim]", {kAnySize, kAnySize, kAnySize, kAnySize});
  core::Named{"k_cache", keys}.given().shaped("[pages, slots, KV heads, dim]",
                                              {kAnySize, kAnySize, kAnySize, kAnySize});
  const auto [requests, tokens, heads, dim, unused] = queries.shape;
  // Before anything is allocated.
  core::Named{"q", queries}.typed(core::kWideTypes);
  core::require_range("q: the number of rows", requests * tokens, 0, core::kMaxRows);
  core::require_range("num_q_heads", heads, 1, core::kMaxHeads);
  core::require_range("head_dim", dim, 1, core::kMaxDim);
  const int v_dim =
      to_int(head_dim_v, "head_dim_v", 1, static_cast<int>(std::min<std::int64_t>(keys.shape[3], core::kMaxDim)));
  const nb::object copy = rows_can_merge(queries) ? nb::object() : q.attr("contiguous")();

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
  const Stream stream = current_stream(queries.device);
  const Resources resources{.allocate = allocator_for_call(queries.device, stream)};
  call_on(queries.device, [&] { attention(batch, operands, {.causal = causal}, resources, stream); });
  autograd.add_new(out);
  autograd.add_new(lse);
  autograd.commit();
  return nb::make_tuple(out, lse);
}

}  // namespace rapt::binding
