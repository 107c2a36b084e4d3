#include "plan.h"

#include <nanobind/stl/string.h>

#include <mutex>
#include <shared_mutex>

#include "holdings.h"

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
  Shape shape{.num_q_heads = to_int(fields[0], "num_q_heads", 1, core::kMaxHeads),
              .num_kv_heads = to_int(fields[1], "num_kv_heads", 1, core::kMaxHeads),
              .head_dim = to_int(fields[2], "head_dim", 1, core::kMaxDim),
              .dtype = to_dtype(fields[4], "dtype"),
              .device = fields[7].is_none() ? default_device : to_device(fields[7])};
  if (!fields[6].is_none()) shape.listed_keys = to_int(fields[6], "listed_keys", 1, core::kMaxKeys);
  if (!fields[3].is_none()) shape.v_head_dim = to_int(fields[3], "v_head_dim", 1, core::kMaxDim);
  if (!fields[5].is_none()) shape.kv_dtype = to_dtype(fields[5], "kv_dtype");
  return shape;
}

// A plan with the tensors that it refers to, for any number of threads.
class OwningPlan {
 public:
  OwningPlan(nb::handle queries, nb::handle keys, const nb::dict& options, const nb::tuple& shape,
             const nb::tuple& visibility, nb::handle scratch, nb::handle max_sms, nb::handle batch_invariant) {
    BatchArguments batch = to_batch(queries, keys, options);
    const Shape sizes = to_shape(shape, batch.device);
    Resources resources = to_resources(scratch, max_sms, batch_invariant);
    device_ = sizes.device;
    const Stream stream = current_stream(device_);
    holdings_ = Holdings::make(device_, stream, scratch);
    resources.allocate = holdings_->allocator();
    resources.allocate_temporary = [](Device device, std::size_t bytes) {
      return allocator_for_call(device, current_stream(device))(device, bytes);
    };
    visibility_ = to_visibility(visibility);
    plan_.emplace(batch.batch, sizes, visibility_, resources, stream);
    std::ignore = holdings_->replace_batch(std::move(batch));
  }

  void update(nb::handle queries, nb::handle keys, const nb::dict& options, const nb::tuple& visibility) {
    BatchArguments batch = to_batch(queries, keys, options);
    const auto lock = acquire<std::unique_lock>(in_use_);
    const Stream stream = use_current_stream();
    const Visibility bounds = to_visibility(visibility, &visibility_);
    call_on(device_, [&] { plan_->update(batch.batch, stream, bounds); });
    visibility_ = bounds;
    batch = holdings_->replace_batch(std::move(batch));
  }

  nb::tuple kept_tensors() const { return holdings_->kept_tensors(); }

  bool is_captured() const { return plan_->is_captured(); }

  nb::object run(nb::handle q, nb::handle k, nb::handle v, const nb::dict& options) const {
    return run_on(q, k, v, options, nb::none(), nb::none());
  }

  nb::object run_on(nb::handle q, nb::handle k, nb::handle v, const nb::dict& options, nb::handle page_ids,
                    nb::handle mask_data) const {
    RunArguments arguments(q, k, v);
    complete(arguments, options);
    {
      const auto lock = acquire<std::shared_lock>(in_use_);
      const Stream stream = use_current_stream();
      const StandIns stand_ins = holdings_->stand_ins(page_ids, mask_data);
      call_on(device_, [&] { plan_->run(arguments.operands, stream, stand_ins); });
    }
    return arguments.finish();
  }

  std::string describe(nb::handle q, nb::handle k, nb::handle v, const nb::dict& options) const {
    RunArguments arguments(q, k, v);
    complete(arguments, options);
    const auto lock = acquire<std::shared_lock>(in_use_);
    const Stream stream = current_stream(device_);
    const nb::gil_scoped_release unlocked;  // it waits for the stream
    return plan_->describe(arguments.operands, stream);
  }

 private:
  void complete(RunArguments& arguments, const nb::dict& options) const {
    read_options(options, nullptr, &arguments);
    arguments.allocate_results(plan_->result_shape(arguments.operands.q));
  }

  Stream use_current_stream() const {
    const Stream stream = current_stream(device_);
    holdings_->use_on(stream);
    return stream;
  }

  Device device_;
  Visibility visibility_;
  std::shared_ptr<Holdings> holdings_;
  std::optional<Plan> plan_;
  mutable std::shared_mutex in_use_;  // covers the holdings too, and spares a wait for the plan's own lock
};

}  // namespace

void bind_plan(nb::module_& module) {
  constexpr auto any = nb::arg().none();
  nb::class_<OwningPlan>(module, "Plan", nb::is_weak_referenceable())
      .def(nb::init<nb::handle, nb::handle, const nb::dict&, const nb::tuple&, const nb::tuple&, nb::handle, nb::handle,
                    nb::handle>(),
           any, any, any, any, any, any, any, any)
      .def("update", &OwningPlan::update, any, any, any, any)
      .def("kept_tensors", &OwningPlan::kept_tensors)
      .def("is_captured", &OwningPlan::is_captured)
      .def("run", &OwningPlan::run, any, any, any, any)
      .def("run_on", &OwningPlan::run_on, any, any, any, any, any, any)
      .def("describe", &OwningPlan::describe, any, any, any, any);
}

}  // namespace rapt::binding
