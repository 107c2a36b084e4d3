#include "core/check_sparse.h"

#include <algorithm>
#include <array>

#include "core/key_tensors.h"

namespace rapt::core {
namespace {

struct Packing {
  Record record;
  int bytes;
  int row_bytes;  // if less, a page has all its rows, and then all their scales
};

// By KvFormat, from the first packed one on.
constexpr std::array<Packing, 5> kPackings = {{{{512, 7, kRecordTailOffset, false}, 656, 656},
                                               {{512, 7, 0, false}, 528, 528},
                                               {{448, 6, 448, true}, 584, 576},
                                               {{512, 5, 0, true}, 528, 528},
                                               {{512, 5, 0, true}, 528, 512}}};

struct ListNames {
  const char* indices;
  const char* lengths;
  const char* block_size;
};

constexpr ListNames kFirstNames = {"lists.indices", "lists.lengths", "lists.block_size"};
constexpr ListNames kSecondNames = {"second_lists.indices", "second_lists.lengths", "second_lists.block_size"};

bool is_given(const KeyLists& lists) { return lists.indices || lists.lengths; }

int places_of(const KeyLists& lists, const ListNames& names) {
  if (!is_given(lists)) return 0;
  const Named indices{names.indices, lists.indices};
  const int rank = indices.given().tensor.rank;
  if (rank != 2 && rank != 3) indices.fail_shape("[rows, entries] or [rows, KV heads, entries]");
  require_range(names.block_size, lists.block_size, 1, kMaxKeys);
  const int64_t entries = lists.indices.shape[rank - 1];
  require(entries <= kMaxKeys / lists.block_size, names.indices, ": expected room for at most ", kMaxKeys,
          " keys, got ", entries, " entries of ", lists.block_size);
  return static_cast<int>(entries * lists.block_size);
}

class SparseChecker {
 public:
  SparseChecker(const Operands& operands, const CheckedBatch& batch, Device device, Problem& problem)
      : operands_(operands), form_(batch.form), device_(device), problem_(problem), dims_(problem.dims) {}

  void check() {
    SparseView& sparse = problem_.sparse;
    require(is_given(operands_.lists), "lists: expected some, since the plan has listed_keys");
    const int places = count_listed_keys(operands_);
    require(places <= dims_.listed_keys, "lists: expected room for at most listed_keys = ", dims_.listed_keys,
            " keys, got ", places);
    const ScoreView& score = problem_.score;
    require(!score.alibi_slopes && !score.has_rope && score.temperature_length == 0,
            "alibi_slopes, rope and temperature_length: expected none, since there are lists");
    require(!score.bias, "distance_bias: expected none, since there are lists");
    require((dims_.sparsity == Sparsity::kPacked) == (operands_.kv_format != KvFormat::kPlain),
            "kv_format: expected one if and only if the plan's kv_dtype is bytes");

    const int64_t page_size = dims_.sparsity == Sparsity::kPacked ? packed_cache() : plain_page_size();
    sparse.lists[0] = lists(operands_.lists, kFirstNames, form_.is_pool, problem_.cached.pages, page_size);
    sparse.first_places = places_of(operands_.lists, kFirstNames);
    sparse.lists[1].block_size = Divisor::of(1);
    require(is_given(operands_.second_lists) == static_cast<bool>(operands_.second_k),
            "second_k and second_lists: expected both or neither");
    if (operands_.second_k) second_cache();
    sparse.lse_is_without_sinks = operands_.lse_without_sinks;
    if (const Named maxima{"max_logits", operands_.max_logits}; maxima.tensor) {
      maxima.on(device_).typed({DType::kFloat32}).shaped("[rows, query heads]", {problem_.q_rows, dims_.q_heads});
      sparse.max_logits = static_cast<float*>(maxima.tensor.data);
      sparse.max_row_stride = maxima.tensor.strides[0];
      sparse.max_head_stride = maxima.tensor.strides[1];
    }
  }

 private:
  int64_t plain_page_size() const {
    const KeySource& cache = operands_.cached;
    return as_pages({"k", cache.k}, {"v", cache.v}, cache.layout, form_.is_paged).k.shape[1];
  }

  // Returns the page size.
  int64_t take_packed(const Named& named, SourceView& source) const {
    const PackedView view = check_packed(named.on(device_), operands_.kv_format, operands_.cached.layout);
    source.k = source.v = view.codes, source.k_tail = view.scales, source.pages = view.pages;
    problem_.sparse.record = view.record;
    return view.page_size;
  }

  int64_t packed_cache() const {
    const KeySource& cache = operands_.cached;
    require(!cache.v && !cache.k_tail, "v and k_tail: expected none, since a record has all channels of K and V");
    const int64_t page_size = take_packed({"k", cache.k}, problem_.cached);
    require(form_.is_pool || page_size == form_.page_size, "k: expected pages of ", form_.page_size, " slots, got ",
            page_size);
    const int channels = problem_.sparse.record.channels();
    require(dims_.head_dim == channels && dims_.v_dim == kRecordValueChannels && dims_.kv_heads == 1,
            "kv_format: its records are of one KV head, with head_dim ", channels, " and v_head_dim ",
            kRecordValueChannels, "; got ", dims_.kv_heads, ", ", dims_.head_dim, " and ", dims_.v_dim);
    require(problem_.main_dim >= kRecordValueChannels, "q_tail: expected only channels after the first ",
            kRecordValueChannels, ", since k is packed");
    return page_size;
  }

  int64_t plain_second_cache(const Named& named) const {
    require(!has_own_values(problem_) && !operands_.q_tail,
            "second_k: expected none, unless v is the leading channels of k, and there are no tails");
    const Tensor pages = as_pages(named, operands_.cached.layout, true);
    Named{named.name, pages}
        .on(device_)
        .typed({dims_.kv_dtype})
        .shaped(kKeyAxes, {kAnySize, kAnySize, dims_.kv_heads, dims_.head_dim})
        .with_dense_rows();
    problem_.fresh.k = problem_.fresh.v = view_rows(pages, 2), problem_.fresh.pages = pages.shape[0];
    return pages.shape[1];
  }

  void second_cache() const {
    const Named named{"second_k", operands_.second_k};
    const int64_t page_size = problem_.sparse.record ? take_packed(named, problem_.fresh) : plain_second_cache(named);
    problem_.sparse.lists[1] = lists(operands_.second_lists, kSecondNames, true, problem_.fresh.pages, page_size);
  }

  ListView lists(const KeyLists& lists, const ListNames& names, bool gives_slots, int64_t pages,
                 int64_t page_size) const {
    const auto per_row = [&](const Named& named) -> const Named& {
      require(named.on(device_).tensor.rank > 0 && named.tensor.shape[0] >= problem_.q_rows, named.name,
              ": expected at least ", problem_.q_rows, " rows, as q has, got ", named.tensor.shape[0]);
      return named;
    };
    require_range("the cache's page size", page_size, 1, kMaxKeys);
    require(pages <= kMaxRows / page_size, names.indices, ": expected a pool of at most ", kMaxRows, " slots, got ",
            pages, " pages of ", page_size);
    const Named indices{names.indices, lists.indices};
    const bool has_heads = lists.indices.rank == 3 && lists.indices.shape[1] != 1;
    if (has_heads) indices.shaped("[rows, KV heads, entries]", {kAnySize, dims_.kv_heads, kAnySize});
    return {.indices = view_last_axis(per_row(indices)),
            .lengths = lists.lengths ? check_indices(per_row({names.lengths, lists.lengths})) : IndexArray{},
            .row_stride = lists.indices.strides[0],
            .head_stride = has_heads ? indices.narrow_stride(1) : 0,
            .slots = gives_slots ? static_cast<int>(pages * page_size) : -1,
            .block_size = Divisor::of(static_cast<int>(lists.block_size)),
            .page_size = Divisor::of(static_cast<int>(page_size)),
            .skips_invalid = lists.skip_invalid};
  }

  const Operands& operands_;
  const KeyForm& form_;
  Device device_;
  Problem& problem_;
  const Dims& dims_;
};

}  // namespace

PackedView check_packed(const Named& named, KvFormat format, Layout layout) {
  const size_t index = static_cast<size_t>(format) - 1;
  require(index < kPackings.size(), "kv_format: expected that of a packed cache");
  const auto [record, bytes, row_bytes] = kPackings.at(index);
  const Tensor tensor = as_pages(named, layout, true);
  const Named pages{named.name, tensor};
  pages.typed({DType::kByte, DType::kE4M3});
  pages.shaped("[pages, slots, 1, bytes of a record]", {kAnySize, kAnySize, 1, bytes}).with_dense_rows();
  PackedView view{record, view_rows(tensor, 2), view_rows(tensor, 2), tensor.shape[0], tensor.shape[1]};
  int64_t scales_offset = record.codes;
  if (row_bytes < bytes) {
    require(view.page_size <= 1 || tensor.strides[1] == bytes, named.name,
            ": expected contiguous pages, since those have their scales last");
    require_range("the page size of a cache with its scales last", view.page_size, 0, 1 << 20);
    view.codes.slot_stride = row_bytes, view.scales.slot_stride = bytes - row_bytes;
    scales_offset = view.page_size * row_bytes;
  }
  if (tensor.data != nullptr) view.scales.data += scales_offset;
  require(view.codes.is_aligned_to(16), named.name, ": expected an address and strides that are multiples of 16");
  return view;
}

int count_listed_keys(const Operands& operands) {
  if (!is_given(operands.lists)) return 0;
  return std::max(places_of(operands.lists, kFirstNames) + places_of(operands.second_lists, kSecondNames), 1);
}

void require_fit(const Dims& dims, const CheckedBatch& batch) {
  if (dims.listed_keys == 0) return require(!batch.form.is_pool, "keys: a Pool needs lists, or in a plan listed_keys");
  require(!batch.form.has_fresh && batch.view.lookup.mask == nullptr,
          "fresh and mask: expected none, since there are lists");
  require(!batch.view.spans.begins && batch.view.attention_chunk == 0,
          "spans and attention_chunk: expected none, since there are lists");
}

void check_sparse(const Operands& operands, const CheckedBatch& batch, Device device, Problem& problem) {
  require_fit(problem.dims, batch);
  if (problem.dims.listed_keys > 0) return SparseChecker(operands, batch, device, problem).check();
  require(!is_given(operands.lists), "lists: expected none, since the plan has no listed_keys");
  require(
      !is_given(operands.second_lists) && !operands.second_k && !operands.max_logits && !operands.lse_without_sinks &&
          operands.kv_format == KvFormat::kPlain,
      "kv_format, second_k, second_lists, max_logits and lse_without_sinks: expected none, since there are no lists");
}

}  // namespace rapt::core
