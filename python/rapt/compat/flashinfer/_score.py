"""FlashInfer's score options as Rapt's."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rapt import Rope
from rapt._attention import RunOptions
from rapt._tracing import is_traced
from rapt.compat.flashinfer._refusals import refuse

BASE_2 = math.log2(math.e)  # the `lse_factor` of FlashInfer's calls


class Score(NamedTuple):
    pos_encoding_mode: str = "NONE"
    sm_scale: float | None = None
    logits_soft_cap: float | None = None
    rope_scale: float | None = None
    rope_theta: float | None = None

    def run_options(self, num_qo_heads: int, device: torch.device) -> RunOptions:
        encoding, scale, cap, rope_scale, rope_theta = self
        options: RunOptions = {}
        if scale is not None:
            options["scale"] = scale
        if cap is not None and cap > 0:
            options["soft_cap"] = cap
        if encoding == "ROPE_LLAMA":
            options["rope"] = Rope(1e4 if rope_theta is None else rope_theta, 1.0 if rope_scale is None else rope_scale)
        elif encoding == "ALIBI":
            slopes_for = _alibi_slopes if is_traced() else _kept_alibi_slopes
            options["alibi_slopes"] = slopes_for(num_qo_heads, device)
            options["alibi_by_row"] = True
        elif encoding != "NONE":
            raise KeyError(f"pos_encoding_mode must be 'NONE', 'ROPE_LLAMA' or 'ALIBI', not {encoding!r}")
        return options


def fold_q_scale(options: RunOptions, q_scale: float, head_dim: int) -> None:
    scale = options.get("scale")
    options["scale"] = float(q_scale) * (head_dim**-0.5 if scale is None else scale)


def fold_head_scales(options: RunOptions, q: Tensor, scales: Sequence[Any]) -> None:
    """FlashInfer's `scale_q`, `scale_k` and `scale_v`, which multiply the call's other scales."""
    if len(scales) > 3:
        refuse("*args in run after the three scales of FP8 queries (JIT variants)")
    for side, scale in zip("qkv", scales, strict=False):
        if scale is None:
            continue
        if q.element_size() > 1:
            refuse(f"scale_{side}: it is for FP8 queries, as are *args in run, but q is {q.dtype}")
        other = options.get(f"{side}_scale")
        options[f"{side}_scale"] = scale if other is None else scale * other  # type: ignore[literal-required]


def _alibi_slopes(heads: int, device: torch.device) -> Tensor:
    power_of_two = 1 << (heads.bit_length() - 1)
    steps = [h + 1 if h < power_of_two else h - power_of_two + 0.5 for h in range(heads)]
    return torch.tensor([2 ** (-8 * step / power_of_two) for step in steps], dtype=torch.float32, device=device)


_kept_alibi_slopes = functools.cache(_alibi_slopes)  # never freed, since a CUDA graph may hold the address
