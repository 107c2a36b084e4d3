#include "arguments.h"

#include <nanobind/stl/string_view.h>

#include <algorithm>
#include <limits>
#include <string_view>
#include <unordered_map>

namespace rapt::binding {
namespace {

// The classes and field names of rapt._batch.
struct Vocabulary {
  nb::handle module = nb::module_::import_("rapt._batch").release();
  nb::handle ragged = member("Ragged");
  nb::handle uniform = member("Uniform");
  nb::handle page_list = member("PageList");
  nb::handle block_table = member("BlockTable");
  nb::handle pool = member("Pool");
  nb::handle key_lists = member("KeyLists");
  nb::handle mask = member("Mask");
  nb::handle spans = member("Spans");
  nb::handle rope = member("Rope");
  nb::handle rotary = member("Rotary");
  nb::handle norm = member("Norm");
  nb::handle positions = member("Positions");
  nb::handle append = member("Append");
  nb::handle indptr = interned("indptr");
  nb::handle indices = interned("indices");
  nb::handle lengths = interned("lengths");
  nb::handle last_page_lengths = interned("last_page_lengths");
  nb::handle page_size = interned("page_size");
  nb::handle table = interned("table");
  nb::handle rows = interned("rows");
  nb::handle requests = interned("requests");
  nb::handle length = interned("length");
  nb::handle block_size = interned("block_size");
  nb::handle skip_invalid = interned("skip_invalid");
  nb::handle k = interned("k");
  nb::handle v = interned("v");
  nb::handle slots = interned("slots");
  nb::handle rotary_field = interned("rotary");
  nb::handle q_norm = interned("q_norm");
  nb::handle k_norm = interned("k_norm");
  nb::handle v_norm = interned("v_norm");
  nb::handle k_tail = interned("k_tail");

  nb::handle member(const char* name) const { return nb::getattr(module, name).release(); }
};

const Vocabulary& words() {
  static const Vocabulary instance;
  return instance;
}

std::int64_t to_integer(nb::handle object, const char* name) {
  return to_value<std::int64_t>(object, name, "an integer");
}
float to_float(nb::handle object, const char* name) { return to_value<float>(object, name, "a number"); }
bool to_flag(nb::handle object) { return static_cast<bool>(nb::bool_(object)); }

// 0 means no cap, so one that is too small for a float must not become that.
float to_soft_cap(nb::handle object, const char* name) {
  const auto cap = to_value<double>(object, name, "a number");
  return static_cast<float>(cap > 0 ? std::max<double>(cap, std::numeric_limits<float>::min()) : cap);
}

Rope to_rope(nb::handle rope) {
  if (!is_a(rope, words().rope)) fail_type("rope", "a rapt.Rope", rope);
  return {to_value<double>(rope.attr("theta"), "rope.theta", "a number"),
          to_value<double>(rope.attr("scale"), "rope.scale", "a number")};
}

Append to_append(nb::handle append, AutogradNotes& autograd) {
  if (!is_a(append, words().append)) fail_type("append", "a rapt.Append", append);
  const auto field = [&](nb::handle name) { return nb::getattr(append, name); };
  const Vocabulary& w = words();
  return {autograd.read(field(w.k), "append.k"),
          autograd.read(field(w.v), "append.v"),
          to_slots(field(w.slots)),
          to_rotary(field(w.rotary_field), autograd),
          to_norm(field(w.q_norm), "append.q_norm", autograd),
          to_norm(field(w.k_norm), "append.k_norm", autograd),
          to_norm(field(w.v_norm), "append.v_norm", autograd),
          autograd.read(field(w.k_tail), "append.k_tail")};
}

struct Option {
  nb::handle value;
  const char* name;

  Tensor tensor(RunArguments& run) const { return run.autograd.read(value, name); }
  Scale scale(RunArguments& run) const { return to_scale(value, name, run.autograd); }
  float number() const { return to_float(value, name); }

  KeyLists lists() const {
    const Vocabulary& w = words();
    if (!is_a(value, w.key_lists)) fail_type(name, "a rapt.KeyLists", value);
    const Tensor indices = to_tensor(value.attr(w.indices), name);
    return {core::Named{name, indices}.given().tensor, to_tensor(value.attr(w.lengths), name),
            to_integer(value.attr(w.block_size), name), to_flag(value.attr(w.skip_invalid))};
  }
};

template <class Arguments>
using OptionTable = std::unordered_map<std::string_view, void (*)(Arguments&, Option)>;

const OptionTable<BatchArguments>& batch_options() {
  using To = BatchArguments&;
  static const OptionTable<BatchArguments> table = {
      {"fresh", [](To to, Option o) { to.batch.fresh = to.to_rows(o.value, core::kFreshNames); }},
      {"first_keys", [](To to, Option o) { to.batch.first_keys = to.hold(o.value, o.name); }},
      {"end_keys", [](To to, Option o) { to.batch.end_keys = to.hold(o.value, o.name); }},
      {"causal_flags", [](To to, Option o) { to.batch.causal_flags = to.hold(o.value, o.name); }},
      {"left_windows", [](To to, Option o) { to.batch.left_windows = to.hold(o.value, o.name); }},
      {"right_windows", [](To to, Option o) { to.batch.right_windows = to.hold(o.value, o.name); }},
      {"mask", [](To to, Option o) { to.batch.mask = to.to_mask(o.value); }},
      {"spans", [](To to, Option o) { to.batch.spans = to.to_spans(o.value); }},
      {"max_q_len", [](To to, Option o) { to.batch.max_q_len = to_integer(o.value, o.name); }},
      {"max_kv_len", [](To to, Option o) { to.batch.max_kv_len = to_integer(o.value, o.name); }},
  };
  return table;
}

const OptionTable<RunArguments>& run_options() {
  using To = RunArguments&;
  static const OptionTable<RunArguments> table = {
      {"out", [](To to, Option o) { to.out = nb::borrow(o.value); }},
      {"out_dtype", [](To to, Option o) { to.out_dtype = to_dtype(o.value, o.name); }},
      {"lse", [](To to, Option o) { to.lse = nb::borrow(o.value); }},
      {"return_lse", [](To to, Option o) { to.return_lse = to_flag(o.value); }},
      {"lse_factor", [](To to, Option o) { to.operands.lse_factor = o.number(); }},
      {"empty_lse", [](To to, Option o) { to.operands.empty_lse = o.number(); }},
      {"trace", [](To to, Option o) { to.operands.trace = to.autograd.write(o.value, o.name); }},
      {"fill_out_padding", [](To to, Option o) { to.operands.fill_out_padding = to_flag(o.value); }},
      {"fill_lse_padding", [](To to, Option o) { to.operands.fill_lse_padding = to_flag(o.value); }},
      {"kv_layout", [](To to, Option o) { to.operands.cached.layout = to_layout(o.value); }},
      {"scale", [](To to, Option o) { to.operands.score.scale = o.number(); }},
      {"soft_cap", [](To to, Option o) { to.operands.score.soft_cap = to_soft_cap(o.value, o.name); }},
      {"sinks", [](To to, Option o) { to.operands.score.sinks = o.tensor(to); }},
      {"alibi_slopes", [](To to, Option o) { to.operands.score.alibi_slopes = o.tensor(to); }},
      {"distance_bias", [](To to, Option o) { to.operands.score.distance_bias = o.tensor(to); }},
      {"alibi_by_row", [](To to, Option o) { to.operands.score.alibi_by_row = to_flag(o.value); }},
      {"temperature_length",
       [](To to, Option o) { to.operands.score.temperature_length = to_int(o.value, o.name, INT32_MIN, INT32_MAX); }},
      {"rope", [](To to, Option o) { to.operands.score.rope = to_rope(o.value); }},
      {"q_scale", [](To to, Option o) { to.operands.q_scale = o.scale(to); }},
      {"k_scale", [](To to, Option o) { to.operands.cached.k_scale = o.scale(to); }},
      {"v_scale", [](To to, Option o) { to.operands.cached.v_scale = o.scale(to); }},
      {"q_tail", [](To to, Option o) { to.operands.q_tail = o.tensor(to); }},
      {"k_tail", [](To to, Option o) { to.operands.cached.k_tail = o.tensor(to), to.caches[2] = o.value; }},
      {"fresh_k", [](To to, Option o) { to.operands.fresh.k = o.tensor(to); }},
      {"fresh_v", [](To to, Option o) { to.operands.fresh.v = o.tensor(to); }},
      {"fresh_k_tail", [](To to, Option o) { to.operands.fresh.k_tail = o.tensor(to); }},
      {"fresh_k_scale", [](To to, Option o) { to.operands.fresh.k_scale = o.scale(to); }},
      {"fresh_v_scale", [](To to, Option o) { to.operands.fresh.v_scale = o.scale(to); }},
      {"lists", [](To to, Option o) { to.operands.lists = o.lists(); }},
      {"kv_format", [](To to, Option o) { to.operands.kv_format = to_kv_format(o.value); }},
      {"second_k", [](To to, Option o) { to.operands.second_k = o.tensor(to); }},
      {"second_lists", [](To to, Option o) { to.operands.second_lists = o.lists(); }},
      {"max_logits", [](To to, Option o) { to.operands.max_logits = to.autograd.write(o.value, o.name); }},
      {"lse_without_sinks", [](To to, Option o) { to.operands.lse_without_sinks = to_flag(o.value); }},
      {"append", [](To to, Option o) { to.operands.append = to_append(o.value, to.autograd); }},
      {"prefetch", [](To to, Option o) { to.operands.prefetch = to_tensor(o.value, o.name); }},
  };
  return table;
}

template <class Arguments>
bool apply(const OptionTable<Arguments>& table, Arguments* arguments, std::string_view name, nb::handle value) {
  if (arguments == nullptr) return false;
  const auto found = table.find(name);
  if (found == table.end()) return false;
  if (!value.is_none()) found->second(*arguments, {value, found->first.data()});
  return true;
}

}  // namespace

Tensor BatchArguments::hold(nb::handle tensor, const char* name, nb::handle* also_as) {
  const Tensor view = to_tensor(tensor, name);
  if (view) tensors.push_back(nb::borrow(tensor));
  if (also_as != nullptr) *also_as = tensor;
  if (device.is_cpu()) device = view.device;
  return view;
}

Rows BatchArguments::to_rows(nb::handle rows, const core::RowNames& names) {
  const char* name = names.whole;
  const Vocabulary& w = words();
  if (is_a(rows, w.uniform)) {
    return Uniform{to_integer(rows.attr(w.requests), name), to_integer(rows.attr(w.length), name)};
  }
  if (is_a(rows, w.ragged))
    return Ragged{hold(rows.attr(w.indptr), names.indptr), hold(rows.attr(w.lengths), names.lengths)};
  if (!is_tensor(rows)) fail_type(name, "an indptr tensor, a rapt.Ragged or a rapt.Uniform", rows);
  return Ragged{hold(rows, name)};
}

Keys BatchArguments::to_keys(nb::handle keys) {
  const Vocabulary& w = words();
  const auto lengths = [&] { return hold(keys.attr(w.lengths), "keys.lengths"); };
  const auto page_size = [&] { return to_integer(keys.attr(w.page_size), "keys.page_size"); };
  if (is_a(keys, w.page_list)) {
    return PageList{hold(keys.attr(w.indptr), "keys.indptr"), hold(keys.attr(w.indices), "keys.indices", &page_ids),
                    lengths(), page_size(), hold(keys.attr(w.last_page_lengths), "keys.last_page_lengths")};
  }
  if (is_a(keys, w.block_table)) {
    return BlockTable{hold(keys.attr(w.table), "keys.table", &page_ids), lengths(), page_size(),
                      hold(keys.attr(w.rows), "keys.rows")};
  }
  if (is_a(keys, w.pool)) return Pool{};
  if (!is_a(keys, w.ragged) && !is_a(keys, w.uniform)) {
    fail_type("keys", "a rapt.PageList, BlockTable, Ragged, Uniform or Pool", keys);
  }
  return std::visit([](const auto& rows) { return Keys(rows); }, to_rows(keys, core::kKeyNames));
}

Mask BatchArguments::to_mask(nb::handle mask) {
  if (!is_a(mask, words().mask)) fail_type("mask", "a rapt.Mask", mask);
  return {hold(mask.attr("data"), "mask.data", &mask_data), hold(mask.attr("offsets"), "mask.offsets"),
          to_flag(mask.attr("packed")), hold(mask.attr("column_offsets"), "mask.column_offsets"),
          to_flag(mask.attr("fresh_only"))};
}

Spans BatchArguments::to_spans(nb::handle spans) {
  if (!is_a(spans, words().spans)) fail_type("spans", "a rapt.Spans", spans);
  return {hold(spans.attr("bounds"), "spans.bounds"), hold(spans.attr(words().indptr), "spans.indptr"),
          to_integer(spans.attr("window_left"), "spans.window_left")};
}

RunArguments::RunArguments(nb::handle q, nb::handle k, nb::handle v)
    : operands{.q = autograd.read(q, "q"), .cached = {.k = autograd.read(k, "k"), .v = autograd.read(v, "v")}},
      caches{k, v, nb::none()} {}

void RunArguments::allocate_results(const ResultShape& sizes) {
  const Tensor& q = operands.q;
  const auto [rows, heads, v_dim] = sizes;
  const auto allocate = [&](nb::object& result, Sizes shape, DType dtype) {
    result = new_tensor(shape, dtype, q.device);
    autograd.add_new(result);
    return Tensor::contiguous(address_of(result), dtype, shape, q.device);
  };
  if (out.is_valid()) {
    operands.out = autograd.write(out, "out");
    if (out_dtype) core::Named{"out", operands.out}.typed({*out_dtype});
  } else {
    operands.out = allocate(out, {rows, heads, v_dim}, out_dtype.value_or(api::default_out_dtype(q.dtype)));
    operands.fill_out_padding = true;
  }
  if (lse.is_valid()) {
    operands.lse = autograd.write(lse, "lse");
  } else if (return_lse) {
    operands.lse = allocate(lse, {rows, heads}, DType::kFloat32);
    operands.fill_lse_padding = true;
  }
}

nb::object RunArguments::finish() {
  for (const nb::handle cache : caches) {
    if (operands.append && !cache.is_none()) autograd.add_written(cache);
  }
  autograd.commit();
  return return_lse ? nb::make_tuple(out, lse) : out;
}

void read_options(const nb::dict& options, BatchArguments* batch, RunArguments* run) {
  for (const auto& [key, value] : options) {
    const auto name = nb::cast<std::string_view>(key);
    if (!apply(run_options(), run, name, value) && !apply(batch_options(), batch, name, value)) {
      core::fail<Error::Kind::kType>(name, ": not an option of this call");
    }
  }
}

void look_up_batch_classes() { words(); }

Resources to_resources(nb::handle scratch, nb::handle max_sms, nb::handle batch_invariant) {
  // For `max_sms`, 0 means all in C++, and None does here.
  return {.scratch = to_tensor(scratch, "scratch"),
          .max_sms = max_sms.is_none() ? 0 : to_int(max_sms, "max_sms", 1, INT32_MAX),
          .batch_invariant = to_flag(batch_invariant)};
}

Layout to_layout(nb::handle name) {
  const auto text = to_value<std::string_view>(name, "kv_layout", "'NHD' or 'HND'");
  core::require(text == "NHD" || text == "HND", "kv_layout: expected 'NHD' or 'HND', got '", text, "'");
  return text == "NHD" ? Layout::kNHD : Layout::kHND;
}

KvFormat to_kv_format(nb::handle name) {
  constexpr std::array<std::string_view, 5> kPacked = {"v32", "v32_no_rope", "v4", "v41", "v41_scales_last"};
  constexpr const char* kExpected = "'v32', 'v32_no_rope', 'v4', 'v41' or 'v41_scales_last'";
  const auto text = to_value<std::string_view>(name, "kv_format", kExpected);
  const auto* found = std::ranges::find(kPacked, text);
  core::require(found != kPacked.end(), "kv_format: expected ", kExpected, ", got '", text, "'");
  return static_cast<KvFormat>(found - kPacked.begin() + 1);
}

Visibility to_visibility(const nb::tuple& fields, const Visibility* present) {
  const auto stays = [&](int field) { return present != nullptr && fields[field].is_none(); };
  return {stays(0) ? present->causal : to_flag(fields[0]),
          stays(1) ? present->window_left : to_integer(fields[1], "window_left"),
          stays(2) ? present->window_right : to_integer(fields[2], "window_right"),
          stays(3) ? present->attention_chunk : to_integer(fields[3], "attention_chunk")};
}

Scale to_scale(nb::handle object, const char* name, AutogradNotes& autograd) {
  if (is_tensor(object)) return {.per_head = autograd.read(object, name)};
  return {.value = to_value<float>(object, name, "a number or a tensor")};
}

Cache to_cache(nb::handle k_cache, nb::handle v_cache, nb::handle k_scale, nb::handle v_scale, nb::handle layout,
               AutogradNotes& autograd) {
  const Scale of_k = to_scale(k_scale, "k_scale", autograd), of_v = to_scale(v_scale, "v_scale", autograd);
  return {autograd.write(k_cache, "k_cache"),
          autograd.write(v_cache, "v_cache"),
          of_k.value,
          of_v.value,
          to_layout(layout),
          of_k.per_head,
          of_v.per_head};
}

Slots to_slots(nb::handle slots) {
  if (!is_a(slots, words().positions)) return to_tensor(slots, "slots");
  return Positions{to_tensor(slots.attr("requests"), "slots.requests"),
                   to_tensor(slots.attr("positions"), "slots.positions"),
                   to_tensor(slots.attr("indptr"), "slots.indptr"), to_tensor(slots.attr("indices"), "slots.indices")};
}

std::optional<Rotary> to_rotary(nb::handle rotary, AutogradNotes& autograd) {
  if (rotary.is_none()) return std::nullopt;
  if (!is_a(rotary, words().rotary)) fail_type("rotary", "a rapt.Rotary", rotary);
  return Rotary{autograd.read(rotary.attr("cos"), "rotary.cos"), autograd.read(rotary.attr("sin"), "rotary.sin"),
                to_tensor(rotary.attr("positions"), "rotary.positions"), to_flag(rotary.attr("interleaved")),
                to_integer(rotary.attr("first_channel"), "rotary.first_channel")};
}

std::optional<Norm> to_norm(nb::handle norm, const char* name, AutogradNotes& autograd) {
  if (norm.is_none()) return std::nullopt;
  if (!is_a(norm, words().norm)) fail_type(name, "a rapt.Norm", norm);
  return Norm{autograd.read(norm.attr("weight"), name), to_float(norm.attr("epsilon"), name)};
}

}  // namespace rapt::binding
