"""Rapt's kernels, in the place of those methods of SGLang's `dsa` back end that launch one. That keeps its indexer."""

from typing import Any

import torch
from torch import Tensor

import rapt
from rapt.sglang._steps import is_invariant


def _attend(q: Tensor, k: Tensor, v: Tensor | None, lists: rapt.KeyLists, **options: Any) -> Any:
    """Entries are slots. Queries without a list are padding."""
    rows = min(len(tensor) for tensor in (q, lists.indices, lists.lengths) if tensor is not None)
    queries = rapt.Uniform(rows, 1)
    return rapt.attention(q, k, v, queries, rapt.Pool(), lists=lists, batch_invariant=is_invariant(), **options)


def _over_tails(
    _backend: Any,
    q_rope: Tensor | None,
    kv_cache: Tensor,
    v_head_dim: int,
    q_nope: Tensor,
    page_table: Tensor,
    cache_seqlens: Tensor,
    sm_scale: float,
    logit_cap: float,
    **_layout: object,
) -> Any:
    latents = kv_cache[..., :v_head_dim]
    tails = {"q_tail": q_rope, "k_tail": kv_cache[..., v_head_dim:]} if kv_cache.shape[-1] > v_head_dim else {}
    lists = rapt.KeyLists(page_table, cache_seqlens)
    return _attend(q_nope, latents, latents, lists, scale=sm_scale, soft_cap=logit_cap, **tails)


def _over_whole_rows(
    _backend: Any,
    q_all: Tensor,
    kv_cache: Tensor,
    v_head_dim: int,
    page_table_1: Tensor,
    sm_scale: float,
    topk_length: Tensor | None = None,
    attn_sink: Tensor | None = None,
    allow_small_heads: bool = False,
) -> Any:
    has_lengths = topk_length is not None and len(topk_length) == len(q_all)
    lists = rapt.KeyLists(page_table_1, topk_length if has_lengths else None)
    return _attend(q_all, kv_cache, kv_cache[..., :v_head_dim], lists, scale=sm_scale, sinks=attn_sink)


def _over_records(
    backend: Any,
    q_all: Tensor,
    kv_cache: Tensor,
    v_head_dim: int,
    sm_scale: float,
    layer: Any,
    page_table_1: Tensor,
    **_layout: object,
) -> Any:
    q, lists = q_all.view(-1, layer.tp_q_head_num, layer.head_dim), rapt.KeyLists(page_table_1)
    if not backend.dsa_kv_cache_store_fp8:
        return _attend(q, kv_cache, kv_cache[..., :v_head_dim], lists, scale=sm_scale)
    return _attend(q, kv_cache[:, None], None, lists, scale=sm_scale, kv_format=backend.flashmla_kv_format.lower())


def _unpadded_queries(_backend: Any, q_nope: Tensor, q_rope: Tensor) -> Tensor:
    return torch.cat([q_nope, q_rope], dim=-1)


def _over_expanded_keys(
    _backend: Any, q: Tensor, k: Tensor, v: Tensor, layer: Any, forward_batch: Any, metadata: Any
) -> Any:
    """For prompts too short for the indexer to leave a key out."""
    return rapt.attention(
        q.view(-1, layer.tp_q_head_num, layer.head_dim),
        k.view(-1, layer.tp_k_head_num, layer.head_dim),
        v.view(-1, layer.tp_v_head_num, layer.v_head_dim),
        metadata.cu_seqlens_q,
        rapt.Ragged(metadata.cu_seqlens_k),
        causal=True,
        scale=layer.scaling,
        max_q_len=metadata.max_seq_len_q,
        batch_invariant=is_invariant(),
    )


REPLACEMENTS = {
    "_forward_fa3": _over_tails,
    "_forward_flashmla_sparse": _over_whole_rows,
    "_forward_flashmla_kv": _over_records,
    "_flashmla_kv_q": _unpadded_queries,
    "_forward_standard_mha": _over_expanded_keys,
}
