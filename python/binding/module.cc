// rapt._core. The signatures that users see, with their defaults, are in the Python package.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "arguments.h"
#include "latent_call.h"
#include "plan.h"
#include "rotation.h"
#include "tuner.h"

namespace rapt::binding {
namespace {

nb::object attend(nb::handle q, nb::handle k, nb::handle v, nb::handle queries, nb::handle keys,
                  const nb::dict& options, const nb::tuple& visibility, nb::handle scratch, nb::handle max_sms,
                  nb::handle batch_invariant) {
  RunArguments run(q, k, v);
  BatchArguments arguments;
  read_options(options, &arguments, &run);
  Batch& batch = arguments.batch;
  batch.queries =
      queries.is_none() ? Uniform{1, run.operands.q.shape[0]} : arguments.to_rows(queries, core::kQueryNames);
  if (keys.is_none() && run.operands.kv_format != KvFormat::kPlain) {
    batch.keys = Pool{};
  } else {
    batch.keys = keys.is_none() ? Uniform{1, api::count_keys(run.operands.cached)} : arguments.to_keys(keys);
  }
  run.allocate_results(result_shape(batch, run.operands));
  const Device device = run.operands.q.device;
  const Visibility bounds = to_visibility(visibility);
  Resources resources = to_resources(scratch, max_sms, batch_invariant);
  const Stream stream = current_stream(device);
  resources.allocate = allocator_for_call(device, stream);
  call_on(device, [&] { attention(batch, run.operands, bounds, resources, stream); });
  return run.finish();
}

void append_rows(nb::handle k, nb::handle v, nb::handle k_cache, nb::handle v_cache, nb::handle slots,
                 nb::handle k_scale, nb::handle v_scale, nb::handle layout) {
  AutogradNotes autograd;
  const Tensor keys = autograd.read(k, "k");
  const Tensor values = autograd.read(v, "v");
  const Cache cache = to_cache(k_cache, v_cache, k_scale, v_scale, layout, autograd);
  const Slots places = to_slots(slots);
  const Stream stream = current_stream(cache.k.device);
  call_on(cache.k.device, [&] { append(keys, values, cache, places, stream); });
  autograd.commit();
}

void append_records(nb::handle k, nb::handle k_tail, nb::handle k_cache, nb::handle slots, nb::handle format) {
  AutogradNotes autograd;
  const Tensor keys = autograd.read(k, "k");
  const Tensor tails = autograd.read(k_tail, "k_tail");
  const PackedCache cache{autograd.write(k_cache, "k_cache"), to_kv_format(format)};
  const Slots places = to_slots(slots);
  const Stream stream = current_stream(cache.records.device);
  call_on(cache.records.device, [&] { append_packed(keys, tails, cache, places, stream); });
  autograd.commit();
}

nb::object merge_pairs(nb::handle pairs, nb::object out, nb::object lse, nb::handle lse_factor, nb::handle rows) {
  AutogradNotes autograd;
  const nb::list held(pairs);
  std::vector<Partial> partials;
  for (const nb::handle pair : held) {
    const bool is_sequence = PyTuple_Check(pair.ptr()) || PyList_Check(pair.ptr());
    if (!is_sequence || nb::len(pair) != 2) fail_type("partials", "(output, LSE) pairs", pair);
    partials.push_back({autograd.read(pair[0], "partials: out"), autograd.read(pair[1], "partials: lse")});
  }
  const auto [row_count, heads, dim] = merged_shape(partials);
  const Device device = partials[0].out.device;
  // A new result's rows that `rows` leaves out are those of an empty part.
  const auto given_or_new = [&](nb::object& result, const char* name, Sizes shape, DType dtype, float if_left_out) {
    if (!result.is_none()) return autograd.write(result, name);
    result = new_tensor(shape, dtype, device);
    if (!rows.is_none()) result.attr("fill_")(if_left_out);
    autograd.add_new(result);
    return Tensor::contiguous(address_of(result), dtype, shape, device);
  };
  const Partial result{given_or_new(out, "out", {row_count, heads, dim}, partials[0].out.dtype, 0),
                       given_or_new(lse, "lse", {row_count, heads}, DType::kFloat32, -core::kInfinity)};
  const MergeOptions options{to_value<float>(lse_factor, "lse_factor", "a number"), to_tensor(rows, "rows")};
  const Stream stream = current_stream(device);
  call_on(device, [&] { merge(partials, result, options, stream); });
  autograd.commit();
  return nb::make_tuple(out, lse);
}

void translate(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    const bool is_type = error.kind() == Error::Kind::kType;
    PyObject* refusal = is_type ? PyExc_TypeError : PyExc_ValueError;
    PyErr_SetString(error.kind() == Error::Kind::kRuntime ? PyExc_RuntimeError : refusal, error.what());
  }
}

}  // namespace
}  // namespace rapt::binding

NB_MODULE(_core, module) {
  using namespace rapt::binding;
  constexpr auto any = nb::arg().none();
  nb::register_exception_translator(translate);
  // A server keeps its plans until the process ends.
  nb::set_leak_warnings(false);
  module.attr("__version__") = RAPT_VERSION;
  look_up_torch();
  look_up_batch_classes();
  bind_plan(module);
  module.def("attend_to_latents", attend_to_latents, any, any, any, any, any, any, any);
  module.def("attention", attend, any, any, any, any, any, any, any, any, any, any);
  module.def("append", append_rows, any, any, any, any, any, any, any, any);
  module.def("append_packed", append_records, any, any, any, any, any);
  bind_rotation(module);
  module.def("merge", merge_pairs, any, any, any, any, any);
  module.def("check", rapt::check, nb::call_guard<nb::gil_scoped_release>(),
             "Waits for the GPUs that Rapt has used, and raises the first bad index that a kernel met, if any.");
  module.def("defer_faults", rapt::defer_faults);
  module.def("take_fault", []() -> nb::object {
    const std::optional<rapt::Fault> fault = rapt::take_fault();
    if (!fault) return nb::none();
    return nb::make_tuple(fault->message, fault->device.cuda_index, fault->request, fault->row);
  });
  bind_tuner(module);
  module.def("cuda_kernels", [] { return rapt::build_info().gpu_kernels; });
  module.def("driver_problem", [] { return rapt::build_info().driver_problem; });
  module.def("cpu_description", [] { return rapt::build_info().cpu; });
  module.def(
      "force_kernel", [](std::optional<std::string_view> name) { rapt::api::force_kernel(name.value_or("")); }, any);
}
