"""Attention for one request, behind single prefill and single decode."""

from typing import Any

import torch
from torch import Tensor

import rapt
from rapt.compat.flashinfer._arguments import checked_layout
from rapt.compat.flashinfer._score import BASE_2, Score, fold_head_scales, fold_q_scale


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    score: Score,
    *,
    kv_layout: str,
    window_left: int,
    k_scale: float | Tensor | None,
    v_scale: float | Tensor | None,
    return_lse: bool,
    q_scale: float | None = None,
    head_scales: tuple[Tensor | None, ...] = (),
    causal: bool = False,
    mask: rapt.Mask | None = None,
    out_dtype: torch.dtype | None = None,
) -> Any:
    options = score.run_options(q.shape[1], q.device)
    if q_scale is not None:
        fold_q_scale(options, q_scale, q.shape[-1])
    options["kv_layout"] = checked_layout(kv_layout)
    options["k_scale"] = k_scale
    options["v_scale"] = v_scale
    if any(scale is not None for scale in head_scales):
        fold_head_scales(options, q, head_scales)
    options["out_dtype"] = out_dtype
    options["return_lse"] = return_lse
    options["lse_factor"] = BASE_2
    return rapt.attention(q, k, v, causal=causal, window_left=window_left, mask=mask, **options)
