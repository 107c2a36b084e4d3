"""FlashMLA's sparse calls. Their lists give slots of the cache, so all rows are one request."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from rapt import KeyLists, Pool, attention
from rapt.compat._refusals import HINT, refuse, require_axes, require_shape, screen

_FORMATS = {656: "v32", 584: "v4", 528: "v41"}  # by the bytes of a record
_FORK_FORMATS = {"V32": "v32", "V32_NO_ROPE": "v32_no_rope", "V4": "v4", "V41": "v41"}


def flash_mla_sparse_fwd(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float,
    d_v: int = 512,
    attn_sink: Tensor | None = None,
    topk_length: Tensor | None = None,
    out: Tensor | None = None,
    *,
    return_log2_lse: bool | None = None,
    **fork: object,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Returns the output, the largest logits and the LSE. Both of those are [rows, heads], and without the sinks.

    They are natural logarithms, or with `return_log2_lse` of base 2, or if that is False left out. Entries outside `kv`
    are skipped. A row without keys gets 0, -inf and +inf.
    """
    screen("FlashMLA", fork, {"use_legacy": HINT})
    require_axes("q", q, "rows", "heads", "dim")
    require_axes("kv", kv, "keys", "KV heads", "dim")
    _require_value_dim("d_v", d_v, kv)
    has_statistics = return_log2_lse is not False
    maxima, lse = (q.new_empty(q.shape[:2], dtype=torch.float32) if has_statistics else None for _ in range(2))
    out = attention(
        q,
        kv,
        kv.narrow(2, 0, d_v),
        keys=Pool(),
        lists=KeyLists(indices, topk_length, skip_invalid=True),
        scale=sm_scale,
        sinks=attn_sink,
        out=out,
        lse=lse,
        max_logits=maxima,
        lse_factor=math.log2(math.e) if return_log2_lse else None,
        empty_lse=math.inf,
        lse_without_sinks=True,
    )
    assert out is not None
    return out, maxima, lse


def decode_sparse(
    q: Tensor,
    caches: tuple[Tensor, Tensor | None],
    lists: Sequence[tuple[Tensor | None, Tensor | None]],
    head_dim_v: int,
    scale: float | None,
    sinks: Tensor | None,
    batch_invariant: bool,
    *,
    out: Tensor | None = None,
    kv_format: str | None = None,
    use_legacy: bool = False,
    **fork: object,
) -> tuple[Tensor, Tensor]:
    screen("FlashMLA", fork, {"heads_per_group": 0, "descale_q": None, "descale_k": None})
    k, second_k = caches
    require_axes("q", q, "requests", "tokens", "heads", "dim")
    require_axes("k_cache", k, "pages", "slots", "KV heads", "dim")
    requests, tokens, heads, dim = q.shape
    require_wide_queries(q)
    is_packed = kv_format is not None or (k.element_size() == 1 and k.shape[3] != dim)
    if is_packed and head_dim_v != 512:
        raise ValueError(f"head_dim_v must be 512 with a packed cache, not {head_dim_v}")
    if not is_packed:
        _require_value_dim("head_dim_v", head_dim_v, k)
    if out is not None and (out.shape != (requests, tokens, heads, head_dim_v) or not out.is_contiguous()):
        raise ValueError(f"out must be contiguous, with the shape {[requests, tokens, heads, head_dim_v]}")
    first, second = (_as_lists(names, *pair, requests, tokens) for names, pair in zip(_NAMES, lists, strict=True))
    rows, lse = attention(
        q.flatten(0, 1),
        k,
        None if is_packed else k.narrow(3, 0, head_dim_v),
        keys=Pool(),
        batch_invariant=batch_invariant,
        lists=first,
        kv_format=_format_of(k.shape[3], kv_format, use_legacy) if is_packed else None,
        second_k=second_k,
        second_lists=second,
        scale=scale,
        sinks=sinks,
        out=None if out is None else out.flatten(0, 1),
        return_lse=True,
        empty_lse=math.inf,
        lse_without_sinks=True,
    )
    return rows.view(requests, tokens, heads, head_dim_v) if out is None else out, lse.view(
        requests, tokens, heads
    ).transpose(1, 2)


_NAMES = [("indices", "topk_length"), ("extra_indices_in_kvcache", "extra_topk_length")]


def _as_lists(
    names: tuple[str, str], indices: Tensor | None, lengths: Tensor | None, requests: int, tokens: int
) -> KeyLists | None:
    if indices is None:
        if lengths is not None:
            raise ValueError(f"{names[1]} needs {names[0]}")
        return None
    if indices.ndim != 3 or indices.shape[:2] != (requests, tokens):
        raise ValueError(f"{names[0]} must have the shape [{requests}, {tokens}, topk], not {list(indices.shape)}")
    if lengths is not None:
        require_shape(names[1], lengths, (requests,))
        lengths = lengths[:, None].expand(requests, tokens).flatten()
    return KeyLists(indices.flatten(0, 1), lengths)


def _format_of(record_bytes: int, fork_name: str | None, use_legacy: bool) -> str:
    name = _FORMATS.get(record_bytes) if fork_name is None else _FORK_FORMATS.get(fork_name)
    if name is None:
        what = f"records of {record_bytes} bytes" if fork_name is None else f"kv_format={fork_name!r}"
        refuse("FlashMLA", what)
    return "v41_scales_last" if name == "v41" and use_legacy else name  # as SGLang's legacy kernels have them


def require_wide_queries(q: Tensor) -> None:
    if q.element_size() == 1:  # `attention` would take them, without their scale
        raise TypeError(f"q: expected float16, bfloat16 or float32, got {q.dtype}")


def _require_value_dim(name: str, dim: int, cache: Tensor) -> None:
    if not 0 < dim <= cache.shape[-1]:
        raise ValueError(f"{name} must be from 1 to the cache's {cache.shape[-1]} channels, not {dim}")
