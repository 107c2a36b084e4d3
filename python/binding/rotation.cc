#include "rotation.h"

#include "arguments.h"

namespace rapt::binding {
namespace {

void rotate_rows(nb::handle out, nb::handle x, nb::handle norm, nb::handle scale, nb::handle rotary) {
  AutogradNotes autograd;
  const Scale of_x = to_scale(scale, "scale", autograd);
  const Rotation rotation{autograd.read(x, "x"), autograd.write(out, "out"), to_norm(norm, "norm", autograd),
                          of_x.value, of_x.per_head};
  const std::optional<Rotary> table = to_rotary(rotary, autograd);
  const Stream stream = current_stream(rotation.x.device);
  call_on(rotation.x.device, [&] { rotate(rotation, table, stream); });
  autograd.commit();
}

void rotate_into_cache(nb::handle q_out, nb::handle k_out, nb::handle k_cache, nb::handle v_cache, nb::handle q,
                       nb::handle k, nb::handle v, nb::handle q_norm, nb::handle k_norm, nb::handle v_norm,
                       nb::handle q_scale, nb::handle k_scale, nb::handle v_scale, nb::handle rotary, nb::handle slots,
                       nb::handle layout) {
  AutogradNotes autograd;
  const Scale of_q = to_scale(q_scale, "q_scale", autograd);
  const Rotation queries{autograd.read(q, "q"), autograd.write(q_out, "q_out"), to_norm(q_norm, "q_norm", autograd),
                         of_q.value, of_q.per_head};
  const NewKeys keys{autograd.read(k, "k"), autograd.read(v, "v"), to_norm(k_norm, "k_norm", autograd),
                     to_norm(v_norm, "v_norm", autograd), autograd.write(k_out, "k_out")};
  const Cache cache = to_cache(k_cache, v_cache, k_scale, v_scale, layout, autograd);
  const std::optional<Rotary> table = to_rotary(rotary, autograd);
  const Slots places = to_slots(slots);
  const Stream stream = current_stream(queries.x.device);
  call_on(queries.x.device, [&] { rotate_and_append(queries, keys, table, cache, places, stream); });
  autograd.commit();
}

}  // namespace

void bind_rotation(nb::module_& module) {
  constexpr auto any = nb::arg().none();
  module.def("rotate", rotate_rows, any, any, any, any, any);
  module.def("rotate_and_append", rotate_into_cache, any, any, any, any, any, any, any, any, any, any, any, any, any,
             any, any, any);
}

}  // namespace rapt::binding
