#include "core/check_rotation.h"

#include <cmath>

#include "core/check_append.h"
#include "core/check_batch.h"
#include "core/key_tensors.h"
#include "core/overlap.h"

namespace rapt::core {
namespace {

struct SideNames {
  const char* x;
  const char* out;
  const char* scale;
  const char* weight;
  const char* epsilon;
};

constexpr SideNames kAlone = {"x", "out", "scale", "norm.weight", "norm.epsilon"};
constexpr SideNames kQ = {"q", "q_out", "q_scale", "q_norm.weight", "q_norm.epsilon"};
constexpr SideNames kK = {"k", "k_out", "k_scale", "k_norm.weight", "k_norm.epsilon"};
constexpr SideNames kV = {"v", "", "v_scale", "v_norm.weight", "v_norm.epsilon"};

class Checker {
 public:
  // Everything that the call writes must be in `writes`.
  Checker(const Writes& writes, const Rotation& first, const SideNames& names, const std::optional<Rotary>& rotary)
      : writes_(writes), device_(first.x.device) {
    const Tensor& x = first.x;
    problem_.dtype = x.dtype, problem_.rows = static_cast<int>(x.shape[0]);
    if (rotary) check_table(*rotary);
    const int64_t heads = x.shape[1];
    const AppendSide rows{view_rows(x, 1), view_rows(first.out, 1), static_cast<int>(x.shape[2]),
                          check_scale({names.scale, first.head_scales}, first.scale, device_, heads)};
    writes_.require_apart_from({names.scale, first.head_scales});
    problem_.sides[RotationProblem::kQueries] = side(rows, heads, first.out.dtype, names, first.norm, pairing_);
    read(x, names, first.out);
  }

  void add_keys(const NewKeys& keys, const AppendProblem& stored, std::optional<int64_t> first_channel) {
    if (first_channel) pairing_.first_channel = static_cast<int>(*first_channel);
    const auto cached = [&](const AppendSide& rows, const SideNames& names, const auto& norm, Pairing pairing) {
      RotationSide checked = side(rows, stored.heads, stored.to_dtype, names, norm, pairing);
      checked.is_cached = true;
      return checked;
    };
    problem_.sides[RotationProblem::kKeys] = cached(stored.k, kK, keys.k_norm, pairing_);
    problem_.sides[RotationProblem::kValues] = cached(stored.v, kV, keys.v_norm, {});
    if (keys.k_out) problem_.sides[RotationProblem::kKeys].copy = view_rows(keys.k_out, 1);
    problem_.placing = stored.placing;
    read(keys.k, kK, keys.k_out);
    writes_.require_apart_from({kV.x, keys.v});
  }

  const RotationProblem& problem() const { return problem_; }

 private:
  // A thread writes the channels that it has read, so `out` may be the very same elements.
  void read(const Tensor& x, const SideNames& names, const Tensor& out) const {
    const bool is_in_place = out && out.dtype == x.dtype && view_rows(out, 1) == view_rows(x, 1);
    writes_.require_apart_from({names.x, x}, is_in_place ? &out : nullptr);
  }

  void check_table(const Rotary& rotary) {
    const Named cos{"rotary.cos", rotary.cos}, sin{"rotary.sin", rotary.sin};
    const Named positions{"rotary.positions", rotary.positions};
    cos.on(device_).typed(kWideTypes).shaped("[positions, pairs]", {kAnySize, kAnySize}).with_dense_rows();
    const int64_t size = rotary.cos.shape[0], pairs = rotary.cos.shape[1];
    sin.on(device_).typed({rotary.cos.dtype}).shaped("[positions, pairs]", {size, pairs}).with_dense_rows();
    require_range("rotary.cos: the number of pairs", pairs, 1, kMaxDim / 2);
    require_range("rotary.first_channel", rotary.first_channel, 0, kMaxDim);
    const auto rows_of = [](const Tensor& table) {
      return RowsView{.data = static_cast<char*>(table.data), .page_stride = table.strides[0] * size_of(table.dtype)};
    };
    problem_.table = {rows_of(rotary.cos), rows_of(rotary.sin), size,
                      check_indices(positions.on(device_), problem_.rows), rotary.cos.dtype};
    pairing_ = {static_cast<int>(rotary.first_channel), static_cast<int>(pairs), rotary.interleaved};
    for (const Named& named : {cos, sin, positions}) writes_.require_apart_from(named);
  }

  RotationSide side(const AppendSide& rows, int64_t heads, DType to_dtype, const SideNames& names,
                    const std::optional<Norm>& norm, Pairing pairing) const {
    const RotationSide checked{rows,    {},       norm ? check_norm(*norm, names, rows.dim) : NormView{},
                               pairing, to_dtype, static_cast<int>(heads)};
    require(checked.end_of_pairs() <= rows.dim, names.x, ": expected at least ", checked.end_of_pairs(),
            " channels, for rotary's ", pairing.pairs, " pairs from channel ", pairing.first_channel, " on, got ",
            rows.dim);
    return checked;
  }

  NormView check_norm(const Norm& norm, const SideNames& names, int dim) const {
    require(std::isfinite(norm.epsilon) && norm.epsilon >= 0, names.epsilon,
            ": expected a finite number from 0 on, got ", norm.epsilon);
    if (!norm.weight) return {nullptr, problem_.dtype, norm.epsilon, true};
    const Named weight{names.weight, norm.weight};
    writes_.require_apart_from(weight.on(device_).typed(kWideTypes).shaped("[dim]", {dim}).with_dense_rows());
    return {static_cast<const char*>(norm.weight.data), norm.weight.dtype, norm.epsilon, true};
  }

  const Writes& writes_;
  Device device_;
  RotationProblem problem_{};
  Pairing pairing_{};
};

constexpr const char* kAxes = "[rows, heads, dim]";

Named checked_like(const Named& out, const Tensor& x, std::initializer_list<DType> types) {
  return out.on(x.device).typed(types).shaped(kAxes, {x.shape[0], x.shape[1], x.shape[2]}).with_dense_rows();
}

Named checked_out(const Rotation& rotation, const SideNames& names) {
  const Tensor& x = rotation.x;
  Named{names.x, x}.given().typed(kWideTypes).shaped(kAxes, {kAnySize, kAnySize, kAnySize}).with_dense_rows();
  require(x.shape[0] <= kMaxRows && x.shape[1] <= kMaxHeads && x.shape[2] <= kMaxDim, names.x, ": expected at most ",
          kMaxRows, " rows, ", kMaxHeads, " heads and ", kMaxDim, " channels, got ", x.shape[0], ", ", x.shape[1],
          " and ", x.shape[2]);
  return checked_like({names.out, rotation.out}, x, kFloatTypes);
}

}  // namespace

RotationProblem check_rotation(const Rotation& rotation, const std::optional<Rotary>& rotary) {
  Writes writes;
  writes.add(checked_out(rotation, kAlone));
  return Checker(writes, rotation, kAlone, rotary).problem();
}

RotationProblem check_rotation(const Rotation& queries, const NewKeys& keys, const std::optional<Rotary>& rotary,
                               const Cache& cache, const Slots& slots, std::optional<int64_t> k_first_channel) {
  Writes writes;
  writes.add(checked_out(queries, kQ));
  const AppendProblem stored = check_append(keys.k, keys.v, cache, slots);
  const Tensor& q = queries.x;
  Named{kK.x, keys.k}.on(q.device).typed({q.dtype}).shaped(kAxes, {q.shape[0], kAnySize, kAnySize});
  if (keys.k_out) writes.add(checked_like({kK.out, keys.k_out}, keys.k, {q.dtype}));
  // Unlike in `append`, V cannot repeat channels of K, which change.
  const KeyTensors pages = as_pages({"k_cache", cache.k}, {"v_cache", cache.v}, cache.layout, true);
  writes.add({"k_cache", pages.k});
  writes.add({"v_cache", pages.v});
  writes.require_apart_from({kK.scale, cache.k_head_scales});
  writes.require_apart_from({kV.scale, cache.v_head_scales});
  writes.require_apart_from_slots("slots", slots);
  Checker checker(writes, queries, kQ, rotary);
  checker.add_keys(keys, stored, k_first_channel);
  return checker.problem();
}

}  // namespace rapt::core
