"""Naive float64 attention: the oracle of the tests and of `rapt bench`. It shares no logic with the engine."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from rapt._batch import Rope

# The largest relative L2 error that an output row may have.
TOLERANCES = {torch.bfloat16: 1e-2, torch.float16: 2e-3, torch.float32: 1e-5, torch.float8_e4m3fn: 1e-2}


def _rotate(x: Tensor, positions: Tensor, rope: Rope) -> Tensor:
    half = x.shape[-1] // 2
    exponents = torch.arange(half, dtype=torch.float64, device=x.device) / -half
    angles = positions[:, None, None] * rope.theta**exponents / rope.scale
    low, high, cos, sin = x[..., :half], x[..., half:], angles.cos(), angles.sin()
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    window_left: int = -1,
    window_right: int = -1,
    attention_chunk: int = 0,
    spans: Sequence[tuple[int, int]] = (),
    span_window_left: int = -1,
    first_key: int = 0,
    end_key: int | None = None,
    mask: Tensor | None = None,
    scale: float | None = None,
    soft_cap: float | None = None,
    sinks: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    alibi_by_row: bool = False,
    distance_bias: Tensor | None = None,
    temperature_length: int | None = None,
    rope: Rope | None = None,
    rows: Tensor | Sequence[int] | None = None,
) -> tuple[Tensor, Tensor]:
    """The output [queries, heads, V dim] and natural-log LSE [queries, heads] of one request, on `q`'s device.

    `q` is [queries, heads, dim]; `k` and `v` are [keys, KV heads, dim], gathered and dequantised; `mask` is
    [queries, keys]. With `rows`, the results are those of these queries only. The rest is as for `rapt.Plan`.
    """
    q_count, heads, dim = q.shape
    key_count, kv_heads, v_dim = v.shape
    group = heads // kv_heads
    queries = torch.arange(q_count, device=q.device) if rows is None else torch.as_tensor(rows, device=q.device).long()
    keys = torch.arange(key_count, device=q.device)
    positions = queries + (key_count - q_count)
    ahead = keys - positions[:, None]

    visible = torch.ones_like(ahead, dtype=torch.bool)
    if mask is not None:
        visible = visible & mask.to(q.device)[queries].bool()
    elif causal:
        visible = visible & (ahead <= 0)
    if window_left >= 0:
        visible = visible & (ahead >= -window_left)
    if window_right >= 0:
        visible = visible & (ahead <= window_right)
    if attention_chunk:
        visible = visible & (
            (keys - first_key) // attention_chunk == (positions[:, None] - first_key) // attention_chunk
        )
    for begin, end in spans:
        shared = ((begin <= positions) & (positions < end))[:, None] & (begin <= keys) & (keys < end)
        visible = visible | (shared & (ahead >= -span_window_left) if span_window_left >= 0 else shared)
    visible = visible & (keys >= first_key) & (keys < (key_count if end_key is None else end_key))

    q, k, v = q[queries].double(), k.double(), v.double()
    if rope is not None:
        q, k = _rotate(q, positions, rope), _rotate(k, keys, rope)
    logits = torch.einsum("ihgd,jhd->ihgj", q.unflatten(1, (kv_heads, group)), k).flatten(1, 2)
    logits = logits * (dim**-0.5 if scale is None else scale)
    if alibi_slopes is not None:
        distances = keys - queries[:, None] if alibi_by_row else ahead
        logits = logits + alibi_slopes.to(logits)[:, None] * distances[:, None]
    if distance_bias is not None:
        beyond = distance_bias.shape[2]
        columns = torch.where((ahead <= 0) & (-ahead < beyond), -ahead, beyond)[:, None].expand_as(logits)
        logits = logits + torch.nn.functional.pad(distance_bias.to(logits)[queries], (0, 1)).gather(2, columns)
    if soft_cap:
        logits = soft_cap * torch.tanh(logits / soft_cap)
    if temperature_length:
        temperatures = positions.clamp(min=temperature_length).double().log() / math.log(temperature_length)
        logits = logits * temperatures[:, None, None]
    logits = logits.masked_fill(~visible[:, None], -math.inf)

    lse = logits.logsumexp(dim=-1)
    if sinks is not None:
        lse = torch.logaddexp(lse, sinks.to(lse))
    weights = (logits - lse[..., None]).exp().masked_fill(~visible[:, None], 0)
    out = torch.einsum("ihgj,jhd->ihgd", weights.unflatten(1, (kv_heads, group)), v)
    return out.reshape(len(queries), heads, v_dim), lse


def row_errors(got: Tensor, want: Tensor) -> Tensor:
    """The relative L2 error over the last axis. It is infinite for NaN, and for nonzeros in place of a zero row."""
    if got.shape != want.shape:
        raise ValueError(f"got: expected shape {list(want.shape)}, got {list(got.shape)}")
    want = want.double()
    distances = torch.linalg.vector_norm(got.to(want) - want, dim=-1)
    errors: Tensor = torch.where(distances == 0, 0, distances / torch.linalg.vector_norm(want, dim=-1))
    return errors.nan_to_num(nan=math.inf, posinf=math.inf)
