"""The calls, with upstream's positional order. What only the forks have is given by keyword.

`num_splits=1` is how both engines ask for batch invariance. So it is no call's default, unlike upstream.
"""

import torch
from torch import Tensor
from typing_extensions import Unpack

import rapt
from rapt._batch import Keys, Rows
from rapt.compat._refusals import require_axes
from rapt.compat.flash_attn._attend import Result, Window, attend, has_window
from rapt.compat.flash_attn._cache import (
    Tokens,
    append_descaled,
    block_table_of,
    can_merge_rows,
    check_new_keys,
    places_after,
)
from rapt.compat.flash_attn._keywords import (
    ForkOptions,
    check_bias,
    either,
    is_fp8,
    require_upstream_order,
    screen,
)
from rapt.compat.flash_attn._rotary import RotaryTables


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
    *,
    return_softmax_lse: bool = False,
    **fork: Unpack[ForkOptions],
) -> Result:
    """All tensors are [requests, tokens, heads, dim]. Either flag adds the LSE, [requests, heads, tokens]."""
    descales = (q_descale, k_descale, v_descale)
    require_upstream_order(causal, qv, attention_chunk, sm_margin)
    check_bias(fork.get("rel_bias"), q, causal, softcap)
    screen(fork, descales, q=q, k=k, v=v, qv=qv)
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        require_axes(name, tensor, "requests", "tokens", "heads", "dim")
    if len(k) != len(q) or v.shape[:2] != k.shape[:2]:
        raise ValueError(f"k and v must have q's {len(q)} requests and one length, not {k.shape} and {v.shape}")
    keys: Keys
    if can_merge_rows(k) and can_merge_rows(v):
        keys, k, v = rapt.Uniform(*k.shape[:2]), k.flatten(0, 1), v.flatten(0, 1)
    else:
        keys = block_table_of(k, len(k), None, None)
    return attend(
        q,
        k,
        v,
        rapt.Uniform(*q.shape[:2]),
        keys,
        fork,
        qv=qv,
        descales=descales,
        scale=softmax_scale,
        causal=causal,
        window=window_size,
        attention_chunk=attention_chunk,
        softcap=softcap,
        sm_margin=sm_margin,
        num_splits=num_splits,
        return_lse=return_attn_probs or return_softmax_lse,
    )


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
    *,
    block_table: Tensor | None = None,
    page_table: Tensor | None = None,
    scheduler_metadata: Tensor | None = None,
    return_softmax_lse: bool = False,
    **fork: Unpack[ForkOptions],
) -> Result:
    """Ragged queries over ragged keys, or over pages with a table and `seqused_k`. The LSE is [heads, rows]."""
    descales = (q_descale, k_descale, v_descale)
    require_upstream_order(causal, qv, attention_chunk, sm_margin)
    check_bias(fork.get("rel_bias"), q, causal, softcap)
    screen(fork, descales, q=q, k=k, v=v, qv=qv)
    if not isinstance(cu_seqlens_q, Tensor):
        raise TypeError("cu_seqlens_q must be a tensor: the positional order is upstream's, so give vLLM's by keyword")
    require_axes("q", q, "rows", "heads", "dim")
    table = either("page_table", page_table, "block_table", block_table)
    keys: Keys
    if table is None and cu_seqlens_k is not None:
        keys = rapt.Ragged(cu_seqlens_k, seqused_k)
    elif table is not None and cu_seqlens_k is None and seqused_k is not None:
        require_axes("k", k, "pages", "slots", "heads", "dim")
        keys = rapt.BlockTable(table, seqused_k, k.shape[1])
    else:
        raise ValueError("give either cu_seqlens_k, or block_table and seqused_k")
    return attend(
        q,
        k,
        v,
        rapt.Ragged(cu_seqlens_q, seqused_q),
        keys,
        fork,
        qv=qv,
        descales=descales,
        scale=softmax_scale,
        causal=causal,
        window=window_size,
        attention_chunk=attention_chunk,
        softcap=softcap,
        sm_margin=sm_margin,
        num_splits=num_splits,
        return_lse=return_attn_probs or return_softmax_lse,
        max_seqlen_q=max_seqlen_q,
        max_seqlen_k=max_seqlen_k,
    )


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: Tensor | int | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
    *,
    block_table: Tensor | None = None,
    max_seqlen_k: int | None = None,
    **fork: Unpack[ForkOptions],
) -> Result:
    """Stores any `k` and `v` from `cache_seqlens` on, which stays as it is, and attends to the cache with them.

    Rotary tables apply to `k` and `q` first, from `rotary_seqlens` or else `cache_seqlens` on. Without a causal rule, a
    window or chunks, all of a request's queries stand at that first position.

    The LSE is [heads, rows] with `cu_seqlens_q`, and [requests, heads, tokens] without.
    """
    descales = (q_descale, k_descale, v_descale)
    require_upstream_order(causal, qv, attention_chunk, sm_margin)
    check_bias(fork.get("rel_bias"), q, causal, softcap)
    tables = {"rotary_cos": rotary_cos, "rotary_sin": rotary_sin}
    screen(fork, descales, q=q, k_cache=k_cache, v_cache=v_cache, k=k, v=v, qv=qv, **tables)
    require_axes("k_cache", k_cache, "pages or requests", "slots", "heads", "dim")
    queries: Rows
    if cu_seqlens_q is None:
        require_axes("q", q, "requests", "tokens", "heads", "dim")
        queries, requests = rapt.Uniform(*q.shape[:2]), q.shape[0]
    else:
        require_axes("q", q, "rows", "heads", "dim")
        queries, requests = cu_seqlens_q, cu_seqlens_q.shape[0] - 1
    table = either("page_table", page_table, "block_table", block_table)
    keys = block_table_of(k_cache, requests, cache_seqlens, table, cache_batch_idx)
    rotary = new = None
    if rotary_cos is not None or rotary_sin is not None:
        if k is None or is_fp8(q) or is_fp8(k):
            raise ValueError("rotary_cos and rotary_sin need new keys in k, and neither those nor q in FP8")
        starts = keys.lengths if rotary_seqlens is None else rotary_seqlens
        rotary = RotaryTables(rotary_cos, rotary_sin, bool(rotary_interleaved), starts, requests)
    if k is not None or v is not None:
        if k is None or v is None or cache_seqlens is None:
            raise ValueError("appending needs all of k, v and cache_seqlens")
        if is_fp8(q) and not q.dtype == k_cache.dtype == torch.float8_e4m3fn:  # before anything is stored
            raise ValueError(f"an FP8 q and its k_cache must both be in e4m3, not {q.dtype} and {k_cache.dtype}")
        check_new_keys(k, v, cu_seqlens_k_new, keys, requests)
        if requests > 0:
            advances = bool(causal) or (attention_chunk or 0) > 0 or has_window(window_size)
            is_descaled = is_fp8(k_cache) and any(descale is not None for descale in descales)
            has_same_rows = cu_seqlens_q is cu_seqlens_k_new and q.shape[:-2] == k.shape[:-2]
            has_same_positions = has_same_rows and (advances or (q.ndim == 4 and q.shape[1] == 1))
            tokens = Tokens.of(k, cu_seqlens_k_new)
            k, v, angles = k.flatten(0, -3), v.flatten(0, -3), None if rotary is None else rotary.at(tokens)
            if rotary is not None and (is_descaled or not has_same_positions):
                of_queries = rotary.at(Tokens.of(q, cu_seqlens_q), advances=advances)
                q, k, angles = rapt.rotate(q.flatten(0, -3), of_queries).view(q.shape), rapt.rotate(k, angles), None
            places, keys = places_after(keys, tokens)
            if is_descaled:
                append_descaled((k, v), tokens, (k_cache, v_cache), (k_descale, v_descale), places)
            else:
                new = rapt.Append(k, v, places, angles)
    return attend(
        q,
        k_cache,
        v_cache,
        queries,
        keys,
        fork,
        qv=qv,
        descales=descales,
        scale=softmax_scale,
        causal=causal,
        window=window_size,
        attention_chunk=attention_chunk,
        softcap=softcap,
        sm_margin=sm_margin,
        num_splits=num_splits,
        return_lse=return_softmax_lse,
        max_seqlen_q=max_seqlen_q,
        max_seqlen_k=max_seqlen_k,
        first_keys=cache_leftpad,
        new=new,
    )


def get_scheduler_metadata(
    batch_size: int,
    max_seqlen_q: int,
    max_seqlen_k: int,
    num_heads_q: int | None = None,  # SGLang has other names for these two
    num_heads_kv: int | None = None,
    headdim: int | None = None,
    cache_seqlens: Tensor | None = None,
    *hints: object,
    **named_hints: object,
) -> Tensor:
    """Every call divides its own work, so this is empty. It is a tensor since servers copy it into graph buffers."""
    return torch.empty(0, dtype=torch.int32, device=None if cache_seqlens is None else cache_seqlens.device)
