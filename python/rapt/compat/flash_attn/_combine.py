"""Merging results over disjoint keys."""

import torch
from torch import Tensor

import rapt
from rapt.compat._refusals import require_axes, require_shape


def flash_attn_combine(
    out_partial: Tensor, lse_partial: Tensor, out: Tensor | None = None, out_dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    """Returns the output, in the parts' type by default, and the LSE [requests, tokens, heads]."""
    require_axes("out_partial", out_partial, "parts", "requests", "tokens", "heads", "dim")
    require_axes("lse_partial", lse_partial, "parts", "requests", "tokens", "heads")
    shape = out_partial.shape[1:]
    if out is None:
        out = out_partial.new_empty(shape, dtype=out_dtype)
    require_shape("lse_partial", lse_partial, out_partial.shape[:-1])
    require_shape("out", out, shape)
    stack = out_partial.flatten(1, 2).transpose(0, 1), lse_partial.flatten(1, 2).transpose(0, 1)
    _, lse = rapt.merge([stack], out=out.view(shape[0] * shape[1], *shape[2:]))
    return out, lse.view(shape[:-1])
