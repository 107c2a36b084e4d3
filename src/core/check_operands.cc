#include "core/check_operands.h"

#include <algorithm>
#include <cmath>

#include "core/check_sparse.h"
#include "core/key_tensors.h"

namespace rapt::core {
namespace {

constexpr const char* kRowAxes = "[rows, query heads, dim]";

struct SourceNames {
  const char* k;
  const char* v;
  const char* k_tail;
  const char* k_scale;
  const char* v_scale;
};

// Within these, neither a cap nor its reciprocal makes a logit overflow or flush to zero. A larger cap changes no logit
// below 2^84, and under a smaller one all weights are equal anyway.
constexpr float kLeastSoftCap = 0x1p-96F, kLargestSoftCap = 0x1p96F;

float usable_soft_cap(float cap) { return cap == 0 || cap > kLargestSoftCap ? 0 : std::max(cap, kLeastSoftCap); }

int narrowed(const char* name, int64_t size, int64_t low, int64_t high) {
  require_range(name, size, low, high);
  return static_cast<int>(size);
}

void require_finite(const char* name, double value) {
  require(std::isfinite(value), name, ": expected a finite number, got ", value);
}

bool is_set(const Scale& scale) { return scale.value != 1 || scale.per_head; }

class OperandChecker {
 public:
  OperandChecker(const Dims& dims, const CheckedBatch& batch, Device device)
      : dims_(dims), batch_(batch), device_(device) {}

  Problem check(const Operands& operands) {
    const Tensor& q_scales = operands.q_scale.per_head;
    const bool has_scale_per_query_head = q_scales.rank > 0 && q_scales.shape[q_scales.rank - 1] == dims_.q_heads;
    Problem problem{
        .dims = dims_,
        .q_scale = scale("q_scale", operands.q_scale, has_scale_per_query_head ? dims_.q_heads : dims_.kv_heads),
        .q_scale_is_per_query_head = has_scale_per_query_head,
        .has_fresh = batch_.form.has_fresh};
    require(is_fp8(dims_.dtype) || !is_set(operands.q_scale), "q_scale: expected none, since q is ", dims_.dtype);
    if (operands.q_tail) {
      problem.q_tail = query_rows({"q_tail", operands.q_tail}, kAnySize, kAnySize);
      tail_dim_ = narrowed("q_tail: the number of channels", operands.q_tail.shape[2], 0, dims_.head_dim - 1);
    }
    problem.main_dim = dims_.head_dim - tail_dim_;
    problem.q = query_rows({"q", operands.q}, operands.q_tail ? operands.q_tail.shape[0] : kAnySize, problem.main_dim);
    problem.q_rows = static_cast<int>(result_shape(operands.q, dims_)[0]);

    const bool has_tail = static_cast<bool>(operands.q_tail);
    constexpr SourceNames kNames = {"k", "v", "k_tail", "k_scale", "v_scale"};
    const bool is_packed = dims_.sparsity == Sparsity::kPacked || operands.kv_format != KvFormat::kPlain;
    problem.cached = is_packed ? scales_of(operands.cached, kNames)
                               : source(operands.cached, kNames, dims_.kv_dtype, batch_.form, has_tail);
    const KeySource& fresh = operands.fresh;
    if (batch_.form.has_fresh) {
      problem.fresh = source(fresh, {"fresh_k", "fresh_v", "fresh_k_tail", "fresh_k_scale", "fresh_v_scale"},
                             dims_.dtype, {}, has_tail);
    } else {
      require(!fresh.k && !fresh.v && !fresh.k_tail && !is_set(fresh.k_scale) && !is_set(fresh.v_scale),
              "fresh_k, fresh_v, fresh_k_tail and their scales: expected none, since the batch has no fresh keys");
    }
    problem.score = score(operands.score, operands.q.shape[0]);
    for (const SourceView* keys : {&problem.cached, &problem.fresh}) {
      const double scale = double{problem.score.scale} * keys->k_scale.value * problem.q_scale.value;
      require(std::abs(scale) <= kMaxScale, "scale: expected at most 2^100, q_scale and k_scale included, got ", scale);
    }
    problem.out = output(operands);
    if (operands.trace) problem.trace = trace({"trace", operands.trace});
    check_sparse(operands, batch_, device_, problem);

    batch_.q_rows.check(problem.q_rows);
    batch_.cached_pages.check(problem.cached.pages);
    batch_.fresh_rows.check(problem.fresh.pages);
    return problem;
  }

 private:
  RowsView query_rows(const Named& named, int64_t rows, int64_t dim) const {
    named.on(device_).typed({dims_.dtype}).shaped(kRowAxes, {rows, dims_.q_heads, dim}).with_dense_rows();
    return view_rows(named.tensor, 1);
  }

  SourceView scales_of(const KeySource& keys, const SourceNames& names) const {
    return {.k_scale = scale(names.k_scale, keys.k_scale, dims_.kv_heads),
            .v_scale = scale(names.v_scale, keys.v_scale, dims_.kv_heads)};
  }

  SourceView source(const KeySource& keys, const SourceNames& names, DType dtype, const KeyForm& form,
                    bool has_tail) const {
    const auto [k, v] = as_pages({names.k, keys.k}, {names.v, keys.v}, keys.layout, form.is_paged);
    const int64_t page_size = form.is_pool ? k.shape[1] : form.page_size;
    const auto rows = [&, pages = k.shape[0]](const Named& named, int64_t dim) {
      named.on(device_).typed({dtype}).shaped(kKeyAxes, {pages, page_size, dims_.kv_heads, dim});
      return view_rows(named.with_dense_rows().tensor, 2);
    };
    SourceView view = scales_of(keys, names);
    view.k = rows({names.k, k}, dims_.head_dim - tail_dim_);
    view.v = rows({names.v, v}, dims_.v_dim);
    view.pages = k.shape[0];
    require(has_tail || !keys.k_tail, names.k_tail, ": expected none, since there is no q_tail");
    if (has_tail) {
      view.k_tail = rows({names.k_tail, as_pages({names.k_tail, keys.k_tail}, keys.layout, form.is_paged)}, tail_dim_);
    }
    return view;
  }

  ScaleView scale(const char* name, const Scale& scale, int heads) const {
    require_finite(name, scale.value);
    ScaleView view{.value = scale.value};
    if (!scale.per_head) return view;
    const Named named{name, scale.per_head};
    const Tensor& tensor = named.on(device_).typed({DType::kFloat32}).tensor;
    const auto fits = [&](int axis, int64_t size) { return tensor.shape[axis] == 1 || tensor.shape[axis] == size; };
    if (tensor.rank > 2 || (tensor.rank >= 1 && !fits(tensor.rank - 1, heads)) ||
        (tensor.rank == 2 && !fits(0, batch_.view.requests))) {
      named.fail_shape(text("[requests, KV heads] = [", batch_.view.requests, ", ", dims_.kv_heads,
                            "], or one that broadcasts to it",
                            std::string_view(name) == "q_scale" ? " or to the query heads" : ""));
    }
    view.per_head = static_cast<const float*>(tensor.data);
    if (tensor.rank >= 1) view.head_stride = named.narrow_stride(tensor.rank - 1);
    if (tensor.rank == 2 && tensor.shape[0] != 1) {
      view.requests = batch_.view.requests;
      view.request_stride = named.narrow_stride(0);
    }
    return view;
  }

  HeadValues head_values(const Named& named) const {
    if (!named.tensor) return {};
    named.on(device_).typed(kWideTypes);
    named.shaped("[query heads]", {dims_.q_heads});
    return {named.tensor.data, named.narrow_stride(0), named.tensor.dtype};
  }

  BiasView bias(const Named& named, int64_t rows) const {
    if (!named.tensor) return {};
    named.on(device_).shaped("[rows, query heads, distances]", {rows, dims_.q_heads, kAnySize}).with_dense_rows();
    device_.is_cpu() ? named.typed(kWideTypes) : named.typed({DType::kFloat16, DType::kBFloat16});
    return {view_rows(named.tensor, 1), static_cast<int>(std::min<int64_t>(named.tensor.shape[2], kMaxKeys)),
            named.tensor.dtype};
  }

  ScoreView score(const Score& score, int64_t rows) const {
    ScoreView view{.scale = score.scale.value_or(static_cast<float>(1 / std::sqrt(dims_.head_dim))),
                   .soft_cap = usable_soft_cap(score.soft_cap),
                   .temperature_length = score.temperature_length,
                   .alibi_by_row = score.alibi_by_row,
                   .has_rope = score.rope.has_value(),
                   .alibi_slopes = head_values({"alibi_slopes", score.alibi_slopes}),
                   .sinks = head_values({"sinks", score.sinks}),
                   .bias = bias({"distance_bias", score.distance_bias}, rows)};
    require_finite("scale", view.scale);
    require_finite("soft_cap", score.soft_cap);
    require(score.soft_cap >= 0, "soft_cap: expected 0 or more, got ", score.soft_cap);
    require(view.temperature_length == 0 || view.temperature_length > 1,
            "temperature_length: expected 0, or 2 or more, got ", view.temperature_length);
    if (score.rope) {
      const auto [theta, scale] = *score.rope;
      require(std::isfinite(theta * scale) && theta > 0 && scale > 0,
              "rope: expected a positive, finite theta and scale, got ", theta, " and ", scale);
      require(dims_.head_dim % 2 == 0, "rope: expected an even head_dim, got ", dims_.head_dim);
      view.rope_log2_theta = std::log2(theta);
      view.rope_scale = scale;
    }
    return view;
  }

  TraceView trace(const Named& named) const {
    const Tensor& tensor =
        named.on(device_).typed({DType::kInt64}).shaped("[words]", {kAnySize}).with_dense_rows().tensor;
    require(tensor.shape[0] > 0, "trace: expected at least one word, got none");
    return {static_cast<uint64_t*>(tensor.data), tensor.shape[0]};
  }

  OutputView output(const Operands& operands) const {
    const int64_t rows = operands.q.shape[0];
    const Named out{"out", operands.out};
    out.on(device_).typed(kWideTypes);
    out.shaped(kRowAxes, {rows, dims_.q_heads, dims_.v_dim}).with_dense_rows();
    require_finite("lse_factor", operands.lse_factor);
    OutputView view{.rows = view_rows(operands.out, 1),
                    .lse_factor = operands.lse_factor * kLn2,
                    .empty_lse = operands.empty_lse,
                    .dtype = operands.out.dtype,
                    .fills_out_padding = operands.fill_out_padding,
                    .fills_lse_padding = operands.fill_lse_padding && operands.lse};
    if (const Named lse{"lse", operands.lse}; lse.tensor) {
      lse.on(device_).typed({DType::kFloat32}).shaped("[rows, query heads]", {rows, dims_.q_heads});
      view.lse = static_cast<float*>(lse.tensor.data);
      view.lse_row_stride = lse.tensor.strides[0];
      view.lse_head_stride = lse.tensor.strides[1];
    }
    return view;
  }

  const Dims& dims_;
  const CheckedBatch& batch_;
  Device device_;
  int tail_dim_ = 0;
};

}  // namespace

Dims check_shape(const Shape& shape) {
  require_range("num_q_heads", shape.num_q_heads, 1, kMaxHeads);
  require_range("num_kv_heads", shape.num_kv_heads, 1, kMaxHeads);
  require(shape.num_q_heads % shape.num_kv_heads == 0,
          "num_q_heads (the heads of q): expected a multiple of num_kv_heads (those of k), ", shape.num_kv_heads,
          ", got ", shape.num_q_heads);
  require_range("listed_keys", shape.listed_keys, 0, kMaxKeys);
  const bool is_packed = shape.listed_keys > 0 && shape.kv_dtype == DType::kByte;
  const Sparsity unless_packed = shape.listed_keys > 0 ? Sparsity::kListed : Sparsity::kDense;
  const Dims dims{.q_heads = shape.num_q_heads,
                  .kv_heads = shape.num_kv_heads,
                  .group = shape.num_q_heads / shape.num_kv_heads,
                  .head_dim = shape.head_dim,
                  .v_dim = shape.v_head_dim.value_or(shape.head_dim),
                  .dtype = shape.dtype,
                  .kv_dtype = shape.kv_dtype.value_or(shape.dtype),
                  .sparsity = is_packed ? Sparsity::kPacked : unless_packed,
                  .listed_keys = shape.listed_keys};
  require_range("head_dim", dims.head_dim, 1, kMaxDim);
  require_range("v_head_dim", dims.v_dim, 1, kMaxDim);
  if (!is_16_bit(dims.dtype) && dims.dtype != DType::kE4M3 &&
      !(dims.dtype == DType::kFloat32 && shape.device.is_cpu())) {
    fail<Error::Kind::kType>("q: expected a dtype of float16, bfloat16 or ", DType::kE4M3,
                             ", or on the CPU float32, got ", dims.dtype);
  }
  if (is_packed && dims.dtype != DType::kBFloat16 && dims.dtype != DType::kFloat32)
    fail<Error::Kind::kType>("q: expected bfloat16, since k is packed, got ", dims.dtype);
  if (is_fp8(dims.dtype) && dims.kv_dtype != dims.dtype)
    fail<Error::Kind::kType>("k: expected kv_dtype ", dims.dtype, ", since q is FP8, got ", dims.kv_dtype);
  if (dims.kv_dtype != dims.dtype && !is_fp8(dims.kv_dtype) && !is_packed) {
    fail<Error::Kind::kType>("k: expected kv_dtype ", dims.dtype, ", as q has, or ", DType::kE4M3, " or ", DType::kE5M2,
                             ", got ", dims.kv_dtype);
  }
  return dims;
}

Shape shape_of(const Operands& operands, const KeyForm& form) {
  const auto dim_of = [](const Named& named) {
    return named.given().shaped(kRowAxes, {kAnySize, kAnySize, kAnySize}).tensor.shape[2];
  };
  const int64_t head_dim = dim_of({"q", operands.q}) + (operands.q_tail ? dim_of({"q_tail", operands.q_tail}) : 0);
  const KeySource& cached = operands.cached;
  Shape shape{.num_q_heads = narrowed("num_q_heads", operands.q.shape[1], 1, kMaxHeads),
              .num_kv_heads = 1,
              .head_dim = narrowed("head_dim", head_dim, 1, kMaxDim),
              .v_head_dim = kRecordValueChannels,
              .dtype = operands.q.dtype,
              .kv_dtype = DType::kByte,
              .device = operands.q.device,
              .listed_keys = count_listed_keys(operands)};
  if (operands.kv_format != KvFormat::kPlain) {
    require(shape.listed_keys > 0, "kv_format: expected none, since there are no lists");
    return shape;
  }
  const auto [k, v] = as_pages({"k", cached.k}, {"v", cached.v}, cached.layout, form.is_paged);
  shape.num_kv_heads = narrowed("num_kv_heads", k.shape[2], 1, kMaxHeads);
  shape.v_head_dim = narrowed("v_head_dim", v.shape[3], 1, kMaxDim);
  shape.kv_dtype = k.dtype;
  return shape;
}

ResultShape result_shape(const Tensor& q, const Dims& dims) {
  Named{"q", q}.given().shaped(kRowAxes, {kAnySize, dims.q_heads, kAnySize});
  require_range("q: the number of rows", q.shape[0], 0, kMaxRows);
  return {q.shape[0], dims.q_heads, dims.v_dim};
}

Problem check_operands(const Operands& operands, const Dims& dims, const CheckedBatch& batch, Device device) {
  return OperandChecker(dims, batch, device).check(operands);
}

}  // namespace rapt::core
