// rapt._core. The signatures that users see, with their defaults, are in the Python package.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <mutex>
#include <shared_mutex>

#include "arguments.h"
#include "core/check_merge.h"
#include "core/check_operands.h"
#include "core/key_tensors.h"
#include "cpu/cpu.h"
#include "cuda/gpu.h"
#include "latent_call.h"
#include "tuner.h"

namespace rapt::binding {
namespace {

BatchArguments to_batch(nb::handle queries, nb::handle keys, const nb::dict& options) {
  BatchArguments arguments;
  arguments.batch.queries = arguments.to_rows(queries, core::kQueryNames);
  arguments.batch.keys = arguments.to_keys(keys);
  read_options(options, &arguments, nullptr);
  return arguments;
}

Shape to_shape(const nb::tuple& fields, Device default_device) {
  const auto integer = [&](int field, const char* name) { return to_value<int>(fields[field], name, "an integer"); };
  Shape shape{.num_q_heads = integer(0, "num_q_heads"),
              .num_kv_heads = integer(1, "num_kv_heads"),
              .head_dim = integer(2, "head_dim"),
              .dtype = to_dtype(fields[4], "dtype"),
              .device = fields[6].is_none() ? default_device : to_device(fields[6])};
  if (!fields[3].is_none()) shape.v_head_dim = integer(3, "v_head_dim");
  if (!fields[5].is_none()) shape.kv_dtype = to_dtype(fields[5], "kv_dtype");
  return shape;
}

Resources to_resources(nb::handle scratch, nb::handle max_sms, nb::handle batch_invariant, Allocator allocator) {
  Resources resources{to_tensor(scratch, "scratch"), std::move(allocator)};
  resources.batch_invariant = static_cast<bool>(nb::bool_(batch_invariant));
  if (max_sms.is_none()) return resources;
  resources.max_sms = to_value<int>(max_sms, "max_sms", "an integer");
  core::require_range("max_sms", resources.max_sms, 1, INT32_MAX);  // 0 means all in C++, and None does here
  return resources;
}

// A plan with the tensors that it refers to.
class OwningPlan {
 public:
  OwningPlan(nb::handle queries, nb::handle keys, const nb::dict& options, const nb::tuple& shape,
             const nb::tuple& visibility, nb::handle scratch, nb::handle max_sms, nb::handle batch_invariant)
      : scratch_(nb::borrow(scratch)),
        batch_(to_batch(queries, keys, options)),
        shape_(to_shape(shape, batch_.device)),
        plan_(batch_.batch, shape_, to_visibility(visibility),
              to_resources(scratch, max_sms, batch_invariant, allocate), current_stream(shape_.device)) {}

  void update(nb::handle queries, nb::handle keys, const nb::dict& options) {
    BatchArguments next = to_batch(queries, keys, options);
    call_on(shape_.device, [&](Stream stream) {
      const std::unique_lock lock(in_use_);
      plan_.update(next.batch, stream);
    });
    batch_ = std::move(next);
  }

  nb::object run(nb::handle q, nb::handle k, nb::handle v, const nb::dict& options) const {
    const RunArguments arguments = to_run(q, k, v, options);
    call_on(shape_.device, [&](Stream stream) {
      const std::shared_lock lock(in_use_);
      plan_.run(arguments.operands, stream);
    });
    return arguments.results();
  }

  std::string describe(nb::handle q, nb::handle k, nb::handle v, const nb::dict& options) const {
    return plan_.describe(to_run(q, k, v, options).operands, current_stream(shape_.device));
  }

 private:
  RunArguments to_run(nb::handle q, nb::handle k, nb::handle v, const nb::dict& options) const {
    RunArguments arguments(q, k, v);
    read_options(options, nullptr, &arguments);
    arguments.allocate_results(shape_.v_head_dim.value_or(shape_.head_dim));
    return arguments;
  }

  nb::object scratch_;
  BatchArguments batch_;
  Shape shape_;
  Plan plan_;
  mutable std::shared_mutex in_use_;  // a CPU run reads the plan without the interpreter's lock
};

nb::object attend(nb::handle q, nb::handle k, nb::handle v, nb::handle queries, nb::handle keys,
                  const nb::dict& options, const nb::tuple& visibility, nb::handle scratch, nb::handle max_sms,
                  nb::handle batch_invariant) {
  RunArguments run(q, k, v);
  BatchArguments arguments;
  read_options(options, &arguments, &run);
  Batch& batch = arguments.batch;
  const KeySource& cached = run.operands.cached;
  batch.queries =
      queries.is_none() ? Uniform{1, run.operands.q.shape[0]} : arguments.to_rows(queries, core::kQueryNames);
  batch.keys = keys.is_none()
                   ? Uniform{1, core::as_pages({"k", cached.k}, {"v", cached.v}, cached.layout, false).k.shape[0]}
                   : arguments.to_keys(keys);
  const Shape shape = core::shape_of(run.operands, core::form_of(batch));
  run.allocate_results(core::check_shape(shape).v_dim);
  const Visibility bounds = to_visibility(visibility);
  Resources resources = to_resources(scratch, max_sms, batch_invariant, nullptr);
  call_on(shape.device, [&](Stream stream) {
    resources.allocate = allocator_for_call(stream);
    attention(batch, run.operands, bounds, resources, stream);
  });
  return run.results();
}

void append_rows(nb::handle k, nb::handle v, nb::handle k_cache, nb::handle v_cache, nb::handle slots,
                 nb::handle k_scale, nb::handle v_scale, nb::handle layout) {
  const Tensor keys = to_tensor(k, "k");
  const Tensor values = to_tensor(v, "v");
  const Cache cache{to_tensor(k_cache, "k_cache"), to_tensor(v_cache, "v_cache"),
                    to_value<float>(k_scale, "k_scale", "a number"), to_value<float>(v_scale, "v_scale", "a number"),
                    to_layout(layout)};
  const Slots places = to_slots(slots);
  call_on(cache.k.device, [&](Stream stream) { append(keys, values, cache, places, stream); });
}

nb::object merge_pairs(nb::handle pairs, nb::object out, nb::object lse, nb::handle lse_factor, nb::handle rows) {
  const nb::list held(pairs);
  std::vector<Partial> partials;
  for (const nb::handle pair : held) {
    const bool is_sequence = PyTuple_Check(pair.ptr()) || PyList_Check(pair.ptr());
    if (!is_sequence || nb::len(pair) != 2) fail_type("partials", "(output, LSE) pairs", pair);
    partials.push_back({to_tensor(pair[0], "partials: out"), to_tensor(pair[1], "partials: lse")});
  }
  const auto [row_count, heads, dim] = core::merged_shape(partials);
  const Device device = partials[0].out.device;
  if (out.is_none()) out = new_tensor({row_count, heads, dim}, partials[0].out.dtype, device);
  if (lse.is_none()) lse = new_tensor({row_count, heads}, DType::kFloat32, device);
  const Partial result{to_tensor(out, "out"), to_tensor(lse, "lse")};
  const MergeOptions options{to_value<float>(lse_factor, "lse_factor", "a number"), to_tensor(rows, "rows")};
  call_on(device, [&](Stream stream) { merge(partials, result, options, stream); });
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
  nb::class_<OwningPlan>(module, "Plan")
      .def(nb::init<nb::handle, nb::handle, const nb::dict&, const nb::tuple&, const nb::tuple&, nb::handle, nb::handle,
                    nb::handle>(),
           any, any, any, any, any, any, any, any)
      .def("update", &OwningPlan::update, any, any, any)
      .def("run", &OwningPlan::run, any, any, any, any)
      .def("describe", &OwningPlan::describe, any, any, any, any);
  module.def("attend_to_latents", attend_to_latents, any, any, any, any, any, any, any);
  module.def("attention", attend, any, any, any, any, any, any, any, any, any, any);
  module.def("append", append_rows, any, any, any, any, any, any, any, any);
  module.def("merge", merge_pairs, any, any, any, any, any);
  module.def("check", rapt::check, nb::call_guard<nb::gil_scoped_release>(),
             "Waits for the GPUs that Rapt has used, and raises the first bad index that a kernel met, if any.");
  bind_tuner(module);
  module.def("cuda_kernels", rapt::gpu::kernel_names);
  module.def("cpu_description", rapt::cpu::description);
  module.def(
      "force_kernel", [](std::optional<std::string_view> name) { rapt::gpu::force_kernel(name.value_or("")); }, any);
}
