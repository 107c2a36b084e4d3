"""Decode through a block table, without a plan."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

import rapt
from rapt.compat._indices import signed
from rapt.compat.flashinfer._arguments import PagedCache, checked_layout
from rapt.compat.flashinfer._refusals import refuse_given


def xqa_batch_decode_with_kv_cache(
    query: Tensor,
    kv_cache: PagedCache,
    workspace_buffer: Tensor,
    block_tables: Tensor,
    seq_lens: Tensor,
    max_seq_len: int,
    bmm1_scale: float | Tensor = 1.0,
    bmm2_scale: float | Tensor = 1.0,
    window_left: int = -1,
    out: Tensor | None = None,
    sinks: Tensor | None = None,
    kv_layout: str = "NHD",
    enable_pdl: bool | None = None,
    q_len_per_req: int | None = 1,
    o_scale: float | None = 1.0,
    mask: Tensor | None = None,
    kv_cache_sf: object = None,
    q_cu_seq_lens: Tensor | None = None,
) -> Any:
    """`bmm1_scale` is the scores' whole scale, and `bmm2_scale` the values'. Drafts without a `mask` are causal."""
    refuse_given(o_scale=None if o_scale == 1 else o_scale, kv_cache_sf=kv_cache_sf)
    k, v = kv_cache if isinstance(kv_cache, (tuple, list)) else (kv_cache[:, 0], kv_cache[:, -1])
    requests, tokens, lengths = len(seq_lens), q_len_per_req or 1, signed(seq_lens)
    offsets = None if q_cu_seq_lens is None else signed(q_cu_seq_lens)
    if offsets is not None and tokens == 1:
        raise ValueError("q_cu_seq_lens needs q_len_per_req, the most drafts of a request")
    result = rapt.attention(
        query,
        k,
        v,
        rapt.Uniform(requests, tokens) if offsets is None else offsets,
        rapt.BlockTable(block_tables, lengths, k.shape[1 if checked_layout(kv_layout) == "NHD" else 2]),
        causal=True,
        window_left=window_left,
        mask=None if mask is None or tokens == 1 else _spread(mask, offsets, lengths, tokens, max_seq_len),
        max_q_len=tokens,
        max_kv_len=max_seq_len,
        scratch=workspace_buffer,
        kv_layout=kv_layout,
        scale=1.0,
        k_scale=bmm1_scale,
        v_scale=bmm2_scale,
        sinks=None if sinks is None else sinks.flatten(),
        out=None if out is None else out.view(-1, *out.shape[-2:]),
    )
    if out is not None:
        return out
    return result if offsets is not None or tokens == 1 else result.unflatten(0, (requests, tokens))


def _spread(bits: Tensor, offsets: Tensor | None, lengths: Tensor, tokens: int, width: int) -> rapt.Mask:
    """From each draft's bits for its request's drafts, to rows of one width that end with those."""
    data = bits.flatten(0, -2).view(torch.uint8)
    if offsets is None:
        offsets = torch.arange(len(lengths) + 1, device=data.device) * tokens
    owners = torch.bucketize(torch.arange(len(data), device=data.device), offsets[1:-1], right=True)
    drafts = torch.arange(-tokens, 0, device=data.device) + offsets.diff()[owners, None]
    is_set = data.gather(1, drafts.clamp(min=0) // 8) >> drafts % 8 & 1
    rows = pad((is_set != 0) | (drafts < 0), (width - tokens, 0), value=True)
    return rapt.Mask(rows.flatten(), offsets.long() * width, column_offsets=width - lengths)
