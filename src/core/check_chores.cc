#include "core/check_chores.h"

#include <utility>

#include "core/check_append.h"
#include "core/check_rotation.h"
#include "core/key_tensors.h"

namespace rapt::core {
namespace {

Tensor sliced(Tensor tensor, int axis, int64_t first, int64_t end) {
  if (tensor.data != nullptr)
    tensor.data = static_cast<char*>(tensor.data) + first * tensor.strides[axis] * size_of(tensor.dtype);
  tensor.shape[axis] = end - first;
  return tensor;
}

// Some channels of a head, with what is done to them.
struct HeadPart {
  Tensor x;
  std::optional<Norm> norm;
  std::optional<Rotary> rotary;

  bool changes() const { return norm || rotary; }
};

// The rotary embedding goes to the one that has its first channel.
std::pair<HeadPart, HeadPart> main_and_tail(const Tensor& main, const Tensor& tail, const std::optional<Norm>& norm,
                                            std::optional<Rotary> rotary) {
  if (!tail || !rotary || rotary->first_channel < main.shape[2]) return {{main, norm, rotary}, {tail}};
  rotary->first_channel -= main.shape[2];
  return {{main, norm}, {tail, {}, rotary}};
}

class NewRowChecker {
 public:
  NewRowChecker(const Operands& operands, const Append& append, const Temporaries& temporaries, Problem& problem)
      : operands_(operands), append_(append), temporaries_(temporaries), problem_(problem) {}

  NewRows check() && {
    Named{"k", append_.k}.given().shaped("[rows, KV heads, dim]", {kAnySize, kAnySize, kAnySize});
    require(append_.v || !append_.v_norm, "v_norm: expected none, since there is no v");
    auto [q, q_tail] = main_and_tail(operands_.q, operands_.q_tail, append_.q_norm, append_.rotary);
    auto [k, k_tail] = main_and_tail(append_.k, append_.k_tail, append_.k_norm, append_.rotary);
    if (operands_.kv_format != KvFormat::kPlain) {
      require(!append_.v, "v: expected none, since there is a kv_format");
      require(operands_.cached.k_scale.value == 1 && !operands_.cached.k_scale.per_head,
              "k_scale: expected none, since records find their own scales");
      if (q.changes()) problem_.q = view_rows(rotated(q), 1);
      if (q_tail.changes()) problem_.q_tail = view_rows(rotated(q_tail), 1);
      const Tensor records = as_pages({"k", operands_.cached.k}, operands_.cached.layout, true);
      steps_.packing = check_packing(rotated(k), rotated(k_tail), {records, operands_.kv_format}, append_.slots);
      return std::move(steps_);
    }
    Cache cache = cache_of_parts();
    HeadPart other = append_.v ? HeadPart{append_.v, append_.v_norm} : k_tail;
    if (!other.x) other.x = sliced(k.x, 2, 0, 0);
    if (!q.changes() && !k.changes() && !other.changes()) {
      steps_.append = check_append(k.x, other.x, cache, append_.slots);
      return std::move(steps_);
    }
    // One launch takes the part of Q and the part of K that are rotated, and one more that is stored.
    if (other.rotary) std::swap(k, other), std::swap(cache.k, cache.v);
    if (q_tail.changes() && q.changes()) problem_.q = view_rows(rotated(q), 1);
    rotate_into(cache, q_tail.changes() ? q_tail : q, q_tail.changes() ? problem_.q_tail : problem_.q, k, other);
    return std::move(steps_);
  }

 private:
  Tensor temporary_like(const Tensor& x) const {
    const auto [rows, heads, dim] = std::array{x.shape[0], x.shape[1], x.shape[2]};
    return Tensor::contiguous(temporaries_(rows * heads * dim * size_of(x.dtype)), x.dtype, {rows, heads, dim},
                              x.device);
  }

  Tensor rotated(const HeadPart& part) {
    if (!part.changes()) return part.x;
    Named{"k", part.x}.on(operands_.q.device).shaped("[rows, heads, dim]", {operands_.q.shape[0], kAnySize, kAnySize});
    const Tensor out = temporary_like(part.x);
    steps_.rotations.push_back(check_rotation({part.x, out, part.norm}, part.rotary));
    return out;
  }

  void rotate_into(const Cache& cache, const HeadPart& q, RowsView& q_rows, const HeadPart& k, const HeadPart& other) {
    // Queries that stay as they are may be FP8.
    const Tensor queries = q.changes() ? q.x : sliced(k.x, 1, 0, 0);
    const Tensor out = q.changes() ? temporary_like(q.x) : queries;
    steps_.rotations.push_back(check_rotation({queries, out, q.norm}, {k.x, other.x, k.norm, other.norm}, q.rotary,
                                              cache, append_.slots, k.rotary ? k.rotary->first_channel : 0));
    if (q.changes()) q_rows = view_rows(out, 1);
  }

  // Where `k` goes, and in the place of V, where `v` or `k_tail` does.
  Cache cache_of_parts() const {
    const KeySource& cached = operands_.cached;
    const auto [k, v] = as_pages({"k", cached.k}, {"v", cached.v}, cached.layout, true);
    const Scale &of_k = cached.k_scale, &of_other = append_.v ? cached.v_scale : of_k;
    Cache cache{k, v, of_k.value, of_other.value, Layout::kNHD, of_k.per_head, of_other.per_head};
    if (append_.v) {
      require(!append_.k_tail && !cached.k_tail, "v: expected none, and V as a part of K, since there is a k_tail");
      return cache;
    }
    require(problem_.cached.v == problem_.cached.k && problem_.dims.v_dim <= problem_.main_dim,
            "v: expected a tensor, since the cache's V is no part of its K");
    if (cached.k_tail) {
      Named{"k_tail", append_.k_tail}.given();
      cache.v = as_pages({"k_tail", cached.k_tail}, cached.layout, true);
    } else {
      const int64_t dim = k.shape[3], border = append_.k_tail ? std::min(append_.k.shape[2], dim) : dim;
      cache.k = sliced(k, 3, 0, border), cache.v = sliced(k, 3, border, dim);
    }
    return cache;
  }

  const Operands& operands_;
  const Append& append_;
  const Temporaries& temporaries_;
  Problem& problem_;
  NewRows steps_;
};

}  // namespace

Chores check_chores(const Operands& operands, bool is_paged, const Temporaries& temporaries, Problem& problem) {
  Chores chores;
  if (operands.prefetch) chores.prefetch = range_of(Named{"prefetch", operands.prefetch}.on(operands.q.device).tensor);
  if (!operands.append) return chores;
  try {
    require(is_paged, "expected keys in pages, got ragged ones");
    chores.new_rows = NewRowChecker(operands, *operands.append, temporaries, problem).check();
  } catch (const Error& error) {  // the checks name things as `rotate_and_append` does
    throw Error(error.kind(), text("append: ", error.what()));
  }
  return chores;
}

}  // namespace rapt::core
