#include "core/overlap.h"

#include <algorithm>
#include <cstdlib>
#include <numeric>
#include <span>
#include <vector>

#include "core/number.h"

namespace rapt::core {
namespace {

constexpr int kMostSearchSteps = 1 << 20;

int64_t address_of(const Tensor& tensor) { return reinterpret_cast<std::intptr_t>(tensor.data); }

// Stands for 0 to `most` times `stride`.
struct Term {
  int64_t stride;
  int64_t most;
};

// Sorts by stride, and joins terms whose sums leave no holes, as those of a dense tensor or of equal strides do.
std::vector<Term> simplified(std::vector<Term> terms) {
  std::ranges::sort(terms, {}, &Term::stride);
  std::vector<Term> joined = {terms.front()};
  for (const Term& term : std::span(terms).subspan(1)) {
    Term& last = joined.back();
    if (term.stride % last.stride == 0 && term.stride / last.stride <= last.most + 1) {
      last.most += term.stride / last.stride * term.most;
    } else {
      joined.push_back(term);
    }
  }
  return joined;
}

// Whether the terms can add up to `target`. The first has stride 1.
bool can_reach(std::span<const Term> terms, int64_t target, int& steps_left) {  // NOLINT(misc-no-recursion)
  if (terms.size() == 1) return 0 <= target && target <= terms[0].most;
  const std::span rest = terms.first(terms.size() - 1);
  const auto [stride, most] = terms.back();
  int64_t divisor = stride, reach_of_rest = terms[0].most;
  for (const Term& term : rest.subspan(1)) {
    divisor = std::gcd(divisor, term.stride);
    reach_of_rest += term.stride * term.most;
  }
  if (target % divisor > terms[0].most) return false;
  const int64_t least = ceil_div(std::max<int64_t>(target - reach_of_rest, 0), stride);
  for (int64_t times = least; times <= std::min(most, target / stride); ++times) {
    if (--steps_left < 0 || can_reach(rest, target - times * stride, steps_left)) return true;
  }
  return false;
}

Tensor rows_as_bytes(const Tensor& tensor) {
  Tensor bytes = tensor;
  bytes.dtype = DType::kByte;
  const int last = tensor.rank - 1;
  for (int axis = 0; axis < last; ++axis) {
    bytes.strides[axis] = tensor.shape[axis] > 1 ? tensor.strides[axis] * size_of(tensor.dtype) : 0;
  }
  bytes.shape[last] *= size_of(tensor.dtype);
  bytes.strides[last] = 1;
  return bytes;
}

// The usual case: each axis steps over all that those with smaller strides cover.
bool has_nested_axes(const Tensor& tensor) {
  for (int axis = 0; axis < tensor.rank; ++axis) {
    const int64_t stride = std::abs(tensor.strides[axis]);
    int64_t covered = 1;
    for (int other = 0; other < tensor.rank; ++other) {
      const int64_t other_stride = std::abs(tensor.strides[other]);
      if (other != axis && other_stride <= stride) covered += (tensor.shape[other] - 1) * other_stride;
    }
    if (tensor.shape[axis] > 1 && stride < covered) return false;
  }
  return true;
}

}  // namespace

ByteRange range_of(const Tensor& tensor) {
  int64_t below = 0, above = 1;
  for (int axis = 0; axis < tensor.rank; ++axis) {
    if (tensor.shape[axis] == 0) return {};
    const int64_t reach = (tensor.shape[axis] - 1) * tensor.strides[axis];
    (reach < 0 ? below : above) += reach;
  }
  const int size = size_of(tensor.dtype);
  return {address_of(tensor) + below * size, address_of(tensor) + above * size};
}

// A byte of `a`, counted up from its lowest, is one of `b`, counted down from its highest, if the two counts add up to
// the distance between those ends.
bool overlap(const Tensor& a, const Tensor& b) {
  const ByteRange of_a = range_of(a), of_b = range_of(b);
  if (a.device != b.device || !of_a.meets(of_b)) return false;
  std::vector<Term> terms = {{1, size_of(a.dtype) + size_of(b.dtype) - 2}};
  for (const Tensor* tensor : {&a, &b}) {
    for (int axis = 0; axis < tensor->rank; ++axis) {
      const Term term{std::abs(tensor->strides[axis]) * size_of(tensor->dtype), tensor->shape[axis] - 1};
      if (term.stride > 0 && term.most > 0) terms.push_back(term);
    }
  }
  int steps_left = kMostSearchSteps;
  return can_reach(simplified(std::move(terms)), of_b.end - 1 - of_a.begin, steps_left);
}

// Two elements differ first on some axis, and may be moved until one has index 0 there and on all axes before.
bool overlaps_itself(const Tensor& tensor) {
  if (has_nested_axes(tensor) || range_of(tensor).end == 0) return false;
  Tensor first = tensor;
  for (int axis = 0; axis < tensor.rank; ++axis) {
    Tensor others = first;
    others.data = static_cast<char*>(tensor.data) + tensor.strides[axis] * size_of(tensor.dtype);
    --others.shape[axis];
    first.shape[axis] = 1;
    if (overlap(first, others)) return true;
  }
  return false;
}

bool lie_row_for_row(const Tensor& a, const Tensor& b) {
  Tensor both = rows_as_bytes(a);
  const Tensor other = rows_as_bytes(b);
  const int last = a.rank - 1;
  if (!std::ranges::equal(std::span(both.strides).first(last), std::span(other.strides).first(last))) return false;
  const int64_t end = std::max(address_of(a) + both.shape[last], address_of(b) + other.shape[last]);
  both.data = address_of(a) < address_of(b) ? a.data : b.data;
  both.shape[last] = end - address_of(both);
  return !overlaps_itself(both);
}

void Writes::add(const Named& written) {
  if (!written.tensor) return;
  require(!overlaps_itself(written.tensor), written.name,
          ": cannot be written, since some of its elements share memory");
  require_apart_from(written);
  add_unchecked(written);
}

void Writes::add_unchecked(const Named& written) {
  if (!written.tensor) return;
  entries_.at(count_++) = {written.name, &written.tensor, range_of(written.tensor)};
}

void Writes::require_apart_from_slots(const char* name, const Slots& slots) const {
  if (const auto* places = std::get_if<Positions>(&slots))
    return require_apart_from_each(name, places->requests, places->positions, places->indptr, places->indices);
  require_apart_from({name, std::get<Tensor>(slots)});
}

void Writes::require_apart_from_present(const Named& other, const Tensor* except) const {
  const ByteRange range = range_of(other.tensor);
  for (const Entry& entry : std::span(entries_).first(count_)) {
    if (entry.tensor != except && range.meets(entry.range) && overlap(*entry.tensor, other.tensor)) {
      fail(entry.name, ": cannot be written, since it shares memory with ", other.name);
    }
  }
}

}  // namespace rapt::core
