"""What a layer does to Q, K and V between their projection and attention: norms, the rotary embedding, the cache."""

import torch
from torch import Tensor

from rapt import _core
from rapt._batch import Norm, Positions, Rotary
from rapt._tracing import is_traced


def rotate(
    x: Tensor,
    rotary: Rotary | None,
    *,
    norm: Norm | None = None,
    out: Tensor | None = None,
    scale: float | Tensor = 1.0,
) -> Tensor:
    """Applies any `norm`, and then any `rotary`, to each head of `x`, which is [rows, heads, dim].

    The result is rounded to the type of `x`, and stored in `out` as by `append`: divided by `scale`, and saturated for
    FP8. `out` may be `x`.
    """
    out = _new_like(x) if out is None else out
    if is_traced():
        from rapt import _compile

        _compile.rotate(out, x, norm, scale, rotary)
    else:
        _core.rotate(out, x, norm, scale, rotary)
    return out


def rotate_and_append(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor | None,
    slots: Tensor | Positions,
    rotary: Rotary | None,
    *,
    q_norm: Norm | None = None,
    k_norm: Norm | None = None,
    v_norm: Norm | None = None,
    q_out: Tensor | None = None,
    k_out: Tensor | None = None,
    q_scale: float | Tensor = 1.0,
    k_scale: float | Tensor = 1.0,
    v_scale: float | Tensor = 1.0,
    kv_layout: str = "NHD",
) -> Tensor:
    """In one launch, the bits of `rotate` on `q` and on `k`, of V's norm, and of `append`. Returns the rotated `q`.

    `k_out` takes the rotated keys too, in their own type. It may be `k`, as `q_out` may be `q`.
    """
    q_out = _new_like(q) if q_out is None else q_out
    written = (q_out, k_out, k_cache, v_cache)
    read = (q, k, v, q_norm, k_norm, v_norm, q_scale, k_scale, v_scale, rotary, slots, kv_layout)
    if is_traced():
        from rapt import _compile

        _compile.rotate_and_append(written, read)
    else:
        _core.rotate_and_append(*written, *read)
    return q_out


def _new_like(x: Tensor) -> Tensor:
    return torch.empty_like(x, memory_format=torch.contiguous_format)
