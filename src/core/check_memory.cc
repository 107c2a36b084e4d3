#include "core/check_memory.h"

namespace rapt::core {
namespace {

void* check_stand_in(const Named& stand_in, const Tensor& planned) {
  const Tensor& tensor = stand_in.tensor;
  if (!tensor) return nullptr;
  require(static_cast<bool>(planned), stand_in.name,
          ": the plan keeps none by reference, so nothing can stand in for it");
  stand_in.on(planned.device).typed({planned.dtype});
  bool fits = tensor.rank == planned.rank;
  for (int axis = 0; fits && axis < planned.rank; ++axis) {
    fits = tensor.shape[axis] >= planned.shape[axis] &&
           (planned.shape[axis] <= 1 || tensor.strides[axis] == planned.strides[axis]);
  }
  require(fits, stand_in.name, ": has shrunk or changed its strides since it was planned");
  return tensor.data;
}

void require_apart(const Writes& writes, const Append& append) {
  writes.require_apart_from_each("append.k", append.k);
  writes.require_apart_from_each("append.v", append.v);
  writes.require_apart_from_each("append.k_tail", append.k_tail);
  writes.require_apart_from_slots("append.slots", append.slots);
  if (append.rotary)
    writes.require_apart_from_each("append.rotary", append.rotary->cos, append.rotary->sin, append.rotary->positions);
  for (const auto* norm : {&append.q_norm, &append.k_norm, &append.v_norm}) {
    if (norm->has_value()) writes.require_apart_from_each("a norm of append", (*norm)->weight);
  }
}

}  // namespace

void check_scratch(const Tensor& scratch, Device device) {
  if (!scratch) return;
  Named{"scratch", scratch}.on(device);
  int64_t elements = 1;
  for (int axis = scratch.rank - 1; axis >= 0; --axis) {
    require(scratch.shape[axis] <= 1 || scratch.strides[axis] == elements, "scratch: expected a contiguous tensor");
    elements *= scratch.shape[axis];
  }
  require(reinterpret_cast<std::uintptr_t>(scratch.data) % 16 == 0,
          "scratch: expected an address that is a multiple of 16");
}

Writes check_writes(const Operands& operands, const Tensor& scratch) {
  Writes writes;
  writes.add({"out", operands.out});
  writes.add({"lse", operands.lse});
  writes.add({"max_logits", operands.max_logits});
  writes.add({"trace", operands.trace});
  writes.add({"scratch", scratch});
  const KeySource &cached = operands.cached, &fresh = operands.fresh;
  const std::array<Named, 3> caches = {{{"k", cached.k}, {"v", cached.v}, {"k_tail", cached.k_tail}}};
  for (const Named& cache : caches) writes.require_apart_from(cache);
  if (operands.append) {
    for (const Named& cache : caches) writes.add_unchecked(cache);  // V may be a part of K
    require_apart(writes, *operands.append);
  }
  // Whoever writes a row has read that row's query before.
  for (const Named& query : {Named{"q", operands.q}, Named{"q_tail", operands.q_tail}}) {
    const bool is_in_place =
        query.tensor && overlap(operands.out, query.tensor) && lie_row_for_row(operands.out, query.tensor);
    writes.require_apart_from(query, is_in_place ? &operands.out : nullptr);
  }
  for (const Named& read : std::initializer_list<Named>{{"q_scale", operands.q_scale.per_head},
                                                        {"k_scale", cached.k_scale.per_head},
                                                        {"v_scale", cached.v_scale.per_head},
                                                        {"fresh_k", fresh.k},
                                                        {"fresh_v", fresh.v},
                                                        {"fresh_k_tail", fresh.k_tail},
                                                        {"fresh_k_scale", fresh.k_scale.per_head},
                                                        {"fresh_v_scale", fresh.v_scale.per_head},
                                                        {"lists.indices", operands.lists.indices},
                                                        {"lists.lengths", operands.lists.lengths},
                                                        {"second_k", operands.second_k},
                                                        {"second_lists.indices", operands.second_lists.indices},
                                                        {"second_lists.lengths", operands.second_lists.lengths},
                                                        {"sinks", operands.score.sinks},
                                                        {"distance_bias", operands.score.distance_bias},
                                                        {"alibi_slopes", operands.score.alibi_slopes}}) {
    writes.require_apart_from(read);
  }
  return writes;
}

void require_apart(const Writes& writes, const Batch& batch) {
  const auto check_rows = [&](const char* name, const auto& rows) {
    if (const auto* ragged = std::get_if<Ragged>(&rows))
      writes.require_apart_from_each(name, ragged->indptr, ragged->lengths);
  };
  check_rows("queries", batch.queries);
  check_rows("keys", batch.keys);
  if (batch.fresh) check_rows("fresh", *batch.fresh);
  if (const auto* list = std::get_if<PageList>(&batch.keys))
    writes.require_apart_from_each("keys", list->indptr, list->indices, list->lengths, list->last_page_lengths);
  if (const auto* blocks = std::get_if<BlockTable>(&batch.keys))
    writes.require_apart_from_each("keys", blocks->table, blocks->lengths, blocks->rows);
  writes.require_apart_from_each("first_keys", batch.first_keys);
  writes.require_apart_from_each("end_keys", batch.end_keys);
  writes.require_apart_from_each("causal_flags", batch.causal_flags);
  writes.require_apart_from_each("left_windows", batch.left_windows);
  writes.require_apart_from_each("right_windows", batch.right_windows);
  if (batch.mask)
    writes.require_apart_from_each("mask", batch.mask->data, batch.mask->offsets, batch.mask->column_offsets);
  if (batch.spans) writes.require_apart_from_each("spans", batch.spans->bounds, batch.spans->indptr);
}

StandInView check_stand_ins(const StandIns& stand_ins, const CheckedBatch& batch, const Tensor& scratch) {
  check_scratch(stand_ins.scratch, scratch.device);
  return {check_stand_in({"keys: the page ids", stand_ins.page_ids}, batch.page_ids),
          static_cast<const uint8_t*>(check_stand_in({"mask.data", stand_ins.mask_data}, batch.mask_data)),
          check_stand_in({"scratch", stand_ins.scratch}, scratch)};
}

}  // namespace rapt::core
