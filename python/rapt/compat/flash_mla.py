"""FlashMLA's calls, served by Rapt on CUDA and CPU tensors."""

import math
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor

from rapt import BlockTable, Ragged, Uniform, _core, attention
from rapt._tracing import is_traced
from rapt.compat._indices import as_hint
from rapt.compat._refusals import HINT, refuse_given, require_axes, require_flags, screen
from rapt.compat._sparse_mla import decode_sparse, flash_mla_sparse_fwd, require_wide_queries

__all__ = [
    "FlashMLASchedMeta",
    "flash_attn_varlen_func",
    "flash_mla_sparse_fwd",
    "flash_mla_with_kvcache",
    "flash_mla_with_kvcache_fp8",
    "get_mla_decoding_metadata",
    "get_mla_metadata",
    "get_mla_metadata_dense_fp8",
]

# What vLLM's and SGLang's forks add, with the values that leave it off.
_FORK_KEYWORDS = {"use_legacy": HINT, "heads_per_group": 0} | dict.fromkeys(
    ["kv_format", "descale_q", "descale_k", "out"]
)


def __getattr__(name: str) -> NoReturn:
    raise AttributeError(f"Rapt's FlashMLA door does not have flash_mla.{name}")


@dataclass
class FlashMLASchedMeta:
    """Stays blank. Every call divides its work by the lengths that it finds, so no schedule can go stale.

    A schedule of one partition, which is how vLLM asks for batch invariance, turns that on.
    """

    have_initialized: bool = False
    config: object = None
    tile_scheduler_metadata: Tensor | None = None
    num_splits: Tensor | None = None


def get_mla_metadata(*args: object, **kwargs: object) -> tuple[FlashMLASchedMeta, None]:
    """Ignores its arguments, so that callers who still pass lengths and head counts are served too."""
    return FlashMLASchedMeta(), None


def flash_mla_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    block_table: Any,  # both tensors, unless there are `indices`
    cache_seqlens: Any,
    head_dim_v: int,
    tile_scheduler_metadata: FlashMLASchedMeta,
    num_splits: None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    is_fp8_kvcache: bool = False,
    indices: Tensor | None = None,
    attn_sink: Tensor | None = None,
    extra_k_cache: Tensor | None = None,
    extra_indices_in_kvcache: Tensor | None = None,
    topk_length: Tensor | None = None,
    extra_topk_length: Tensor | None = None,
    *,
    enable_batch_invariant: bool = False,
    **fork: Any,
) -> tuple[Tensor, Tensor]:
    """Returns the output [requests, tokens, heads, head_dim_v] and the natural-log LSE [requests, heads, tokens].

    V is the first `head_dim_v` channels of `k_cache`. A row that sees no key gets 0, and an LSE of +inf. With `indices`
    the table and the lengths are unused, and the LSE is without the sinks.
    """
    schedule = getattr(tile_scheduler_metadata, "tile_scheduler_metadata", None)
    batch_invariant = enable_batch_invariant or (schedule is not None and len(schedule) == 1)
    if indices is not None:
        refuse_given("FlashMLA", num_splits=num_splits, **{"causal with indices": causal or None})
        lists = [(indices, topk_length), (extra_indices_in_kvcache, extra_topk_length)]
        return decode_sparse(
            q, (k_cache, extra_k_cache), lists, head_dim_v, softmax_scale, attn_sink, batch_invariant, **fork
        )
    is_all_fp8 = bool(is_fp8_kvcache) and q.element_size() == 1
    if (is_fp8_kvcache and not is_all_fp8) or not (
        num_splits is attn_sink is None
        and extra_k_cache is extra_indices_in_kvcache is topk_length is extra_topk_length is None
    ):
        refuse_given(
            "FlashMLA",
            is_fp8_kvcache=None if is_all_fp8 else is_fp8_kvcache or None,
            attn_sink=attn_sink,
            extra_k_cache=extra_k_cache,
            extra_indices_in_kvcache=extra_indices_in_kvcache,
            topk_length=topk_length,
            extra_topk_length=extra_topk_length,
            num_splits=num_splits,
        )
    scales = [fork.pop(name, None) for name in ("descale_q", "descale_k")] if is_all_fp8 else []
    if fork:
        screen("FlashMLA", fork, _FORK_KEYWORDS)
    arguments = (q, k_cache, block_table, cache_seqlens, head_dim_v, softmax_scale, bool(causal))
    if is_all_fp8:
        return _attend_through_views(*arguments, batch_invariant, *scales)
    if batch_invariant or is_traced():
        require_wide_queries(q)
        return _attend_through_views(*arguments, batch_invariant)
    return _core.attend_to_latents(*arguments)


def get_mla_metadata_dense_fp8(
    cache_seqlens: Tensor, num_q_tokens_per_head_k: int, num_heads_k: int
) -> tuple[Tensor, Tensor]:
    """Blank tensors of the shapes that vLLM copies. There are two partitions, since one asks for batch invariance."""
    return cache_seqlens.new_zeros(2, 8), cache_seqlens.new_zeros(len(cache_seqlens) + 1)


def get_mla_decoding_metadata(seqlens_k: Tensor, *args: object, **kwargs: object) -> tuple[Tensor, Tensor]:
    """The same blanks, which SGLang puts into a `FlashMLASchedMeta`."""
    return get_mla_metadata_dense_fp8(seqlens_k, 0, 0)


def flash_mla_with_kvcache_fp8(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor,
    cache_seqlens: Tensor,
    head_dim_v: int,
    tile_scheduler_metadata: Tensor,
    num_splits: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    descale_q: Tensor | None = None,
    descale_k: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """vLLM's form of `flash_mla_with_kvcache` for `q` and `k_cache` in e4m3. The output is in bfloat16."""
    for name, tensor in (("q", q), ("k_cache", k_cache)):
        if tensor.dtype != torch.float8_e4m3fn:
            raise TypeError(f"{name} must be {torch.float8_e4m3fn}, not {tensor.dtype}")
    arguments = (q, k_cache, block_table, cache_seqlens, head_dim_v, softmax_scale, bool(causal))
    return _attend_through_views(*arguments, len(tile_scheduler_metadata) == 1, descale_q, descale_k)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_qo: Tensor,
    cu_seqlens_kv: Tensor,
    max_seqlen_qo: int,
    max_seqlen_kv: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    deterministic: bool = False,
    is_varlen: bool = True,
) -> tuple[Tensor, Tensor]:
    """Returns the output and the natural-log LSE [rows, heads], which is stored heads first and is -inf without keys.

    The offsets alone give the lengths: the maxima and `is_varlen` are hints. Rapt is always deterministic.
    """
    require_flags(causal=causal)
    if dropout_p:
        refuse_given("FlashMLA", dropout_p=dropout_p)
    require_axes("q", q, "rows", "heads", "dim")
    rows, heads, _ = q.shape
    lse = q.new_full((heads, rows), -math.inf, dtype=torch.float32).t()  # rows of no request are not written
    keys = Ragged(cu_seqlens_kv)
    hint = as_hint(max_seqlen_qo)
    return attention(q, k, v, cu_seqlens_qo, keys, causal=causal, scale=softmax_scale, lse=lse, max_q_len=hint), lse


def _attend_through_views(
    q: Tensor,
    k_cache: Tensor,
    table: Tensor,
    lengths: Tensor,
    head_dim_v: int,
    scale: float | None,
    causal: bool,
    batch_invariant: bool,
    q_scale: Tensor | None = None,
    kv_scale: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`_core.attend_to_latents` as a call of `attention`, which can be traced and has more options, but costs views."""
    requests, tokens, heads, _ = q.shape
    out, lse = attention(
        q.flatten(0, 1),
        k_cache,
        k_cache.narrow(3, 0, head_dim_v),
        Uniform(requests, tokens),
        BlockTable(table, lengths, k_cache.shape[1]),
        causal=causal,
        batch_invariant=batch_invariant,
        scale=scale,
        empty_lse=math.inf,
        return_lse=True,
        q_scale=q_scale,
        k_scale=kv_scale,
        v_scale=kv_scale,
    )
    return out.view(requests, tokens, heads, head_dim_v), lse.view(requests, tokens, heads).transpose(1, 2)
