#pragma once

#include <cstdint>
#include <limits>
#include <memory>
#include <optional>
#include <string>

#include "rapt/batch.h"
#include "rapt/context.h"
#include "rapt/fault.h"
#include "rapt/new_rows.h"
#include "rapt/sparse.h"
#include "rapt/tensor.h"

namespace rapt {

// What a plan must know of the tensors that it will run on.
struct Shape {
  int num_q_heads = 0;
  int num_kv_heads = 0;
  int head_dim = 0;                // of Q and K, a tail included
  std::optional<int> v_head_dim;   // head_dim if not given
  DType dtype = DType::kBFloat16;  // of Q. E4m3 needs a cache in e4m3, and lets Q K' run on the FP8 tensor cores
  std::optional<DType> kv_dtype;   // of the cache: dtype (the default), e4m3, e5m2, or bytes if it is packed
  Device device;
  int listed_keys = 0;  // for sparse attention: the most keys that a query's lists have room for, together
};

// Query i of a request with q queries and n keys stands at position p = i + n - q.
// It sees key j if p - window_left <= j <= p + window_right. A negative bound is no bound.
struct Visibility {
  bool causal = false;  // also j <= p
  std::int64_t window_left = -1;
  std::int64_t window_right = -1;
  // If not 0, positions go in chunks of so many from the request's first key on, and j must be in the chunk of p.
  std::int64_t attention_chunk = 0;
};

// The axes of K and V. Ragged tensors lack the first; pages of one key may lack the axis of slots.
enum class Layout : std::uint8_t {
  kNHD,  // [pages, slots, heads, dim]
  kHND,  // [pages, heads, slots, dim]
};

// real value = stored value * value * per_head[request, KV head]
struct Scale {
  float value = 1;
  Tensor per_head;  // float32, optional: [requests, KV heads], [KV heads] or a single element
};

struct KeySource {
  Tensor k;
  Tensor v;       // may be a view of k. If it is not given, axis 1 of k has size 2 and holds K, then V
  Tensor k_tail;  // the channels that follow k's, if and only if there is a q_tail
  Scale k_scale;
  Scale v_scale;
  Layout layout = Layout::kNHD;
};

// Rotates channel t with channel t + dim / 2, in Q and K, by position * theta^(-2t / dim) / scale.
struct Rope {
  double theta = 1e4;
  double scale = 1;
};

// logit = temperature * cap(scale * q.k + slope * (j - p) + distance_bias[p - j])
struct Score {
  std::optional<float> scale;  // head_dim^-0.5 if not given
  float soft_cap = 0;          // cap(x) = soft_cap * tanh(x / soft_cap); 0 for none
  Tensor alibi_slopes;         // [query heads]
  bool alibi_by_row = false;   // the bias is slope * (j - i), as in FlashInfer
  int temperature_length = 0;  // above this position, temperature = log(p) / log(temperature_length); 0 for none
  std::optional<Rope> rope;
  Tensor sinks;  // [query heads] one more logit, never scaled or capped, whose value is zero
  // [rows, query heads, distances], and 0 at other distances. In float16 or bfloat16, or on the CPU in float32 too.
  Tensor distance_bias;
};

// The last axis of Q, K, V and the output has stride 1. All other strides are free. What a call writes overlaps nothing
// else that it is given, except that `out` may lie row for row on `q`.
struct Operands {
  Tensor q;       // [rows, query heads, dim]. Rows that belong to no request are padding
  Tensor q_tail;  // the channels that follow q's (MLA), optional
  KeySource cached;
  KeySource fresh;  // ragged and in Q's type; given if and only if the batch has fresh keys
  Score score;
  Tensor out;            // [rows, query heads, V dim]: float16, bfloat16 or float32. A row that sees no key gets 0
  Tensor lse;            // [rows, query heads] float32, optional
  float lse_factor = 1;  // multiplies the natural logarithm; log2(e) gives base 2
  float empty_lse = -std::numeric_limits<float>::infinity();  // of a row with neither a key nor a sink
  Tensor trace;  // 64-bit words, optional: receives the begin and end of each item, as docs/tracing.md describes
  // Padding then gets 0, and an LSE of `empty_lse`. Otherwise its results stay untouched.
  bool fill_out_padding = false;
  bool fill_lse_padding = false;
  Scale q_scale;  // only for FP8 queries. Its heads may be the query heads too

  // The rest is for sparse attention. A query sees those of its listed keys that the visibility allows.
  KeyLists lists;
  KvFormat kv_format = KvFormat::kPlain;
  Tensor second_k;  // optional: another cache with k's format, layout and scales, and V in K. Its lists give slots
  KeyLists second_lists;
  Tensor max_logits;  // [rows, query heads] float32, optional: the largest logit of a key, in the LSE's unit
  bool lse_without_sinks = false;

  // These are for any call again.
  std::optional<Append> append;
  // What the caller reads next, such as the output projection's weights. A decode brings its first bytes into L2
  // while memory would be idle.
  Tensor prefetch;
};

// Tensors that one run uses in place of those that its plan keeps by reference, for callers whose tensors move. Each is
// optional, and has the type, device and strides of the plan's, and at least its sizes. A graph that captures such a
// run keeps to them whatever later updates say, so they must fit those batches too.
struct StandIns {
  Tensor page_ids;
  Tensor mask_data;
  Tensor scratch;
};

// A batch, divided over the device once and run for any number of layers, from any thread and on any
// stream. It copies lengths, offsets and spans. Page ids, the mask and scratch that are on its device are kept by
// reference. Its own memory lives as long as it does, or a CUDA graph that has captured it.
class Plan {
 public:
  Plan(const Batch& batch, const Shape& shape, const Visibility& visibility = {}, const Resources& resources = {},
       Stream stream = {});
  Plan(Plan&&) noexcept;
  Plan& operator=(Plan&&) noexcept;
  ~Plan();

  // Moves on to another batch with the same forms of keys and the same page size. CUDA graphs that hold `run`
  // follow it. It can be captured itself if the batch's tensors are on the GPU.
  void update(const Batch& batch, Stream stream = {});
  // And to another visibility, which then stays.
  void update(const Batch& batch, Stream stream, const Visibility& visibility);

  void run(const Operands& operands, Stream stream = {}) const;
  void run(const Operands& operands, Stream stream, const StandIns& stand_ins) const;

  ResultShape result_shape(const Tensor& q) const;

  // Whether a CUDA graph that has captured `run` or `update` may still be launched.
  bool is_captured() const;

  // The kernel that `run` would launch and its items, for people to read. It waits for the stream.
  std::string describe(const Operands& operands, Stream stream = {}) const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

// Plans and runs at once, on Q's device.
void attention(const Batch& batch, const Operands& operands, const Visibility& visibility = {},
               const Resources& resources = {}, Stream stream = {});

// Of the output that `attention` writes. `operands` need not have one yet.
ResultShape result_shape(const Batch& batch, const Operands& operands);

}  // namespace rapt
