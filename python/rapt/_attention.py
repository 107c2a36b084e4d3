"""Attention: planned once for many layers, or in a single call."""

from typing import Any, TypedDict

import torch
from torch import Tensor
from typing_extensions import Unpack

from rapt import _core
from rapt._batch import Append, KeyLists, Keys, Mask, Rope, Rows, Spans
from rapt._plan_numbers import Lease
from rapt._tracing import is_traced


class BatchOptions(TypedDict, total=False):
    """What a batch may have besides queries and cached keys. `None` is the same as leaving an option out."""

    fresh: Rows | None  # keys in `fresh_k` and `fresh_v`, after the cached ones in the same softmax
    first_keys: Tensor | None  # keys before this one are hidden (left padding)
    end_keys: Tensor | None  # keys from this one on are hidden, but still count for positions
    causal_flags: Tensor | None  # a request whose flag is not 0 is causal, even without `causal`
    left_windows: Tensor | None  # each request's own `window_left`, which narrows the call's
    right_windows: Tensor | None
    mask: Mask | None
    spans: Spans | None
    max_q_len: int | None  # hints for the choice of kernel: no request has more queries
    max_kv_len: int | None  # or more keys


class RunOptions(TypedDict, total=False):
    """logit = temperature * cap(scale * q.k + slope * (j - p) + bias[p - j]). `None` leaves an option out."""

    out: Tensor | None  # [rows, query heads, V dim]
    out_dtype: torch.dtype | None  # of a new `out`; Q's by default, or bfloat16 for FP8 queries
    lse: Tensor | None  # [rows, query heads] float32, filled if given
    return_lse: bool | None  # return (out, lse)
    lse_factor: float | None  # multiplies the natural logarithm; log2(e) gives base 2
    empty_lse: float | None  # of a row with neither a key nor a sink; -inf by default
    fill_out_padding: bool | None  # rows of no request get 0 in a given `out`, as they do in a new one
    fill_lse_padding: bool | None  # and `empty_lse` in a given `lse`
    trace: Tensor | None  # 1-D, torch.uint64: receives the begin and end of each item
    kv_layout: str | None  # "NHD" (the default) or "HND"
    scale: float | None  # head_dim ** -0.5 by default
    soft_cap: float | None
    sinks: Tensor | None  # [query heads]
    alibi_slopes: Tensor | None  # [query heads]
    alibi_by_row: bool | None  # the bias is slope * (j - i), as in FlashInfer
    distance_bias: Tensor | None  # [rows, query heads, distances], and 0 at other distances
    temperature_length: int | None  # above this position, temperature = log(p) / log(temperature_length)
    rope: Rope | None
    k_scale: float | Tensor | None  # real = stored * scale; a tensor is [requests, KV heads], [KV heads] or one element
    v_scale: float | Tensor | None
    q_scale: float | Tensor | None  # only for FP8 queries. Its heads may be the query heads too
    q_tail: Tensor | None  # the channels that follow q's (MLA)
    k_tail: Tensor | None
    fresh_k: Tensor | None  # [rows, KV heads, dim], whatever `kv_layout` says
    fresh_v: Tensor | None
    fresh_k_tail: Tensor | None
    fresh_k_scale: float | Tensor | None
    fresh_v_scale: float | Tensor | None
    append: Append | None  # new rows, which are stored in `k` and `v` first
    prefetch: Tensor | None  # what the model reads next, whose first bytes a decode brings into L2
    lists: KeyLists | None  # for sparse attention, as is the rest
    kv_format: str | None  # of a packed cache, which is then `k` alone: see docs/sparse.md
    second_k: Tensor | None  # another cache like `k`, with V in K, in the same softmax
    second_lists: KeyLists | None  # of its slots
    max_logits: Tensor | None  # [rows, query heads] float32: receives the largest logit of a key, in the LSE's unit
    lse_without_sinks: bool | None


class AttentionOptions(BatchOptions, RunOptions):
    pass


def default_out_dtype(queries: torch.dtype) -> torch.dtype:
    return torch.bfloat16 if queries == torch.float8_e4m3fn else queries


class Plan:
    """A batch, divided over the device once and run for any number of layers.

    Query i of a request with q queries and n keys stands at position p = i + n - q. It sees key j if
    p - window_left <= j <= p + window_right, where a negative bound is no bound; `causal` also asks for j <= p. With an
    `attention_chunk`, positions go in chunks of so many from the first key on, and j must be in the chunk of p.

    The plan copies lengths and offsets, and keeps page ids and the mask by reference. It lives on `device`, by default
    the GPU that holds any of the batch's tensors, or else the CPU. `scratch` may hold garbage and may be shared by
    calls that do not overlap; without it the plan allocates its own. `max_sms` leaves the other SMs, or on the CPU
    the other threads, free for other work. With `batch_invariant`, a token's bits depend neither on the batch nor on
    how its prompt is cut.

    With `listed_keys`, every run has `lists` with room for up to so many keys per query. A packed cache's `kv_dtype` is
    `torch.uint8`.
    """

    def __init__(
        self,
        queries: Rows,
        keys: Keys,
        *,
        num_q_heads: int,
        num_kv_heads: int,
        head_dim: int,
        dtype: torch.dtype,
        v_head_dim: int | None = None,
        kv_dtype: torch.dtype | None = None,
        causal: bool = False,
        window_left: int = -1,
        window_right: int = -1,
        attention_chunk: int = 0,
        device: torch.device | str | None = None,
        scratch: Tensor | None = None,
        max_sms: int | None = None,
        batch_invariant: bool = False,
        listed_keys: int | None = None,
        **options: Unpack[BatchOptions],
    ) -> None:
        shape = (num_q_heads, num_kv_heads, head_dim, v_head_dim, dtype, kv_dtype, listed_keys, device)
        visibility = (causal, window_left, window_right, attention_chunk)
        arguments = (queries, keys, options, shape, visibility, scratch, max_sms, batch_invariant)
        if is_traced():
            from rapt import _compile

            _compile.plan_eagerly(self._create, *arguments)
        else:
            self._create(*arguments)

    def _create(self, *arguments: Any) -> None:
        self._lease = Lease(*arguments)
        self._plan = self._lease.plan

    def update(
        self,
        queries: Rows,
        keys: Keys,
        *,
        causal: bool | None = None,
        window_left: int | None = None,
        window_right: int | None = None,
        attention_chunk: int | None = None,
        **options: Unpack[BatchOptions],
    ) -> None:
        """Moves on to another batch with the same forms of keys and the same page size.

        `causal`, the windows and `attention_chunk` stay as they were, unless given. CUDA graphs that hold `run` follow
        it. It can be captured itself if the batch's tensors are on the GPU.
        """
        visibility = (causal, window_left, window_right, attention_chunk)
        if is_traced():
            from rapt import _compile

            _compile.plan_eagerly(self._update, queries, keys, options, visibility)
        else:
            self._update(queries, keys, options, visibility)

    def _update(self, *arguments: Any) -> None:
        if self._plan.is_reusable:
            self._plan.note_use()
        self._plan.native.update(*arguments)

    def run(self, q: Tensor, k: Tensor, v: Tensor | None = None, **options: Unpack[RunOptions]) -> Any:
        """Returns the output, or (output, LSE) with `return_lse`.

        `q` is [rows, heads, dim]. `k` and `v` are [pages, page size, heads, dim], or [rows, heads, dim] for ragged keys
        and pages of one key. Without `v`, axis 1 of `k` has size 2 and holds K, then V.
        """
        if is_traced():
            from rapt import _compile

            return _compile.run(self._plan, q, k, v, options)
        plan = self._plan
        if plan.is_reusable:
            plan.note_use()
        return plan.native.run(q, k, v, options)

    @property
    def is_captured(self) -> bool:
        """Whether a CUDA graph that has captured `run` or `update` may still be replayed."""
        return self._plan.native.is_captured()

    def describe(self, q: Tensor, k: Tensor, v: Tensor | None = None, **options: Unpack[RunOptions]) -> str:
        """The kernel that `run` would launch and its items, for people to read. It waits for the stream."""
        return self._plan.native.describe(q, k, v, options)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor | None = None,
    queries: Rows | None = None,
    keys: Keys | None = None,
    *,
    causal: bool = False,
    window_left: int = -1,
    window_right: int = -1,
    attention_chunk: int = 0,
    scratch: Tensor | None = None,
    max_sms: int | None = None,
    batch_invariant: bool = False,
    **options: Unpack[AttentionOptions],
) -> Any:
    """Plans and runs at once, on `q`'s device; see `Plan`. Without `queries` and `keys`, all rows are one request."""
    visibility = (causal, window_left, window_right, attention_chunk)
    if is_traced():
        from rapt import _compile

        return _compile.attention(q, k, v, (queries, keys), options, visibility, scratch, max_sms, batch_invariant)
    return _core.attention(q, k, v, queries, keys, options, visibility, scratch, max_sms, batch_invariant)
