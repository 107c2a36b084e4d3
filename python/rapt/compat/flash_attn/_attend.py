"""What the three attention calls share: FlashAttention's options and layouts, as Rapt's."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

import rapt
from rapt._attention import AttentionOptions
from rapt._batch import Keys, Rows
from rapt._tracing import is_traced
from rapt.compat._indices import as_hint
from rapt.compat._refusals import require_shape
from rapt.compat.flash_attn._cache import can_merge_rows
from rapt.compat.flash_attn._keywords import Descales, ForkOptions, either, is_fp8

Window = Sequence[int | Tensor | None] | Tensor | None
Result = Tensor | tuple[Tensor, Tensor]


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    queries: Rows,
    keys: Keys,
    fork: ForkOptions,
    *,
    qv: Tensor | None,
    descales: Descales,
    scale: float | None,
    causal: bool,
    window: Window,
    attention_chunk: int | None,
    softcap: float,
    sm_margin: int,
    num_splits: int,
    return_lse: bool,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    first_keys: Tensor | None = None,
    new: rapt.Append | None = None,
) -> Result:
    """`q` is [requests, tokens, heads, dim] for uniform queries, and [rows, heads, dim] for ragged ones."""
    empty_lse = -math.inf if k.numel() else math.inf
    options: AttentionOptions = {
        "scale": q.shape[-1] ** -0.5 if scale is None and fork.get("q_v") is not None else scale,
        "soft_cap": softcap if softcap > 0 else None,
        "sinks": either("sinks", fork.get("sinks"), "s_aux", fork.get("s_aux")),
        "first_keys": first_keys,
        "max_q_len": as_hint(max_seqlen_q),
        "empty_lse": empty_lse,
    }
    # A graph meets longer requests than it was captured with, and a compiled one would be recorded for each length.
    if max_seqlen_k is not None and not is_traced() and q.is_cuda and not torch.cuda.is_current_stream_capturing():
        options["max_kv_len"] = as_hint(max_seqlen_k)
    if is_fp8(q):
        options["q_scale"], options["k_scale"], options["v_scale"] = descales
    elif is_fp8(k):
        q_descale, k_descale, options["v_scale"] = descales
        if q_descale is not None:
            k_descale = q_descale if k_descale is None else q_descale * k_descale
        options["k_scale"] = k_descale

    if (bias := fork.get("rel_bias")) is not None:
        options["distance_bias"] = bias.flatten(0, -3)

    shape = (*q.shape[:-1], v.shape[-1])
    qv = either("qv", qv, "q_v", fork.get("q_v"))
    if qv is not None:
        require_shape("qv", qv, shape)
        options["q_tail"], options["k_tail"] = q.flatten(0, -3), k
        q, k, new = qv, v, None if new is None else _with_keys_as_tails(new, v.shape[-1])
    options["append"] = new
    out = fork.get("out")
    if out is not None:
        require_shape("out", out, shape)
        options["out"] = out.flatten(0, -3)
    q_rows, lse = q.flatten(0, -3), None
    if return_lse:
        lse = q.new_empty((shape[-2], q_rows.shape[0]), dtype=torch.float32)
        if q.ndim == 3:  # ragged queries may leave rows out
            lse.fill_(empty_lse)
        options["lse"] = lse.t()

    left, right = _bounds(window)
    batch_invariant = False
    if num_splits == 1:  # a branch, since a trace would keep the comparison symbolic
        batch_invariant = True
    rows = rapt.attention(
        q_rows,
        k,
        v,
        queries,
        keys,
        causal=bool(causal),
        window_left=left,
        window_right=right,
        attention_chunk=max(attention_chunk or 0, 0),
        max_sms=_max_sms(q, sm_margin),
        batch_invariant=batch_invariant,
        **options,
    )
    if out is None:
        out = rows.view(shape) if q.ndim == 4 else rows
    elif out.ndim == 4 and not can_merge_rows(out):
        out.copy_(rows.view(shape))
    if lse is None:
        return out
    return out, lse.unflatten(1, shape[:2]).transpose(0, 1) if out.ndim == 4 else lse


def _with_keys_as_tails(new: rapt.Append, width: int) -> rapt.Append:
    """Under `qv`, the values are the leading channels of the keys."""
    assert new.v is not None
    old = new.rotary
    rotary = None if old is None else rapt.Rotary(old.cos, old.sin, old.positions, old.interleaved, width)
    return rapt.Append(new.v, None, new.slots, rotary, k_tail=new.k)


def has_window(window: Window) -> bool:
    return max(_bounds(window)) >= 0


def _bounds(window: Window) -> list[int]:
    if isinstance(window, Tensor):
        return window.tolist()
    bounds = [-1 if bound is None else bound for bound in window or (-1, -1)]
    return [int(bound) if isinstance(bound, Tensor) else bound for bound in bounds]


def _max_sms(q: Tensor, sm_margin: int) -> int | None:
    if sm_margin <= 0 or not q.is_cuda:
        return None
    count: int = torch.cuda.get_device_properties(q.device).multi_processor_count
    if sm_margin >= count:
        raise ValueError(f"sm_margin must be less than the GPU's {count} SMs, not {sm_margin}")
    return count - sm_margin
