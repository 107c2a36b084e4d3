"""The arguments that SGLang's and aiter's calls share, as Rapt's. No value on the GPU is read here."""

import torch
from torch import Tensor

import rapt
from rapt._attention import AttentionOptions
from rapt._tracing import is_traced
from rapt.compat._indices import as_hint, leading
from rapt.compat._refusals import refuse_misplaced, require_flags, require_numbers

Scale = float | Tensor | None


def score_options(
    q: Tensor,
    sm_scale: float | None,
    k_scale: Scale,
    v_scale: Scale,
    logit_cap: float,
    sinks: Tensor | None,
    xai_temperature_len: int,
) -> AttentionOptions:
    require_numbers(sm_scale=sm_scale, logit_cap=logit_cap)
    return {
        "scale": sm_scale,
        "k_scale": _factor("k_scale", k_scale, q),
        "v_scale": _factor("v_scale", v_scale, q),
        "soft_cap": logit_cap if logit_cap > 0 else None,
        "sinks": sinks.float() if sinks is not None and sinks.dtype == torch.float64 else sinks,
        "temperature_length": xai_temperature_len if xai_temperature_len > 0 else None,
    }


def to_mask(
    custom_mask: Tensor | None,
    mask_indptr: Tensor | None,
    skip_prefix_custom_mask: bool,
    sliding_window_size: int,
    window_kv_offsets: Tensor | None,
) -> rapt.Mask | None:
    require_flags(skip_prefix_custom_mask=skip_prefix_custom_mask)
    if isinstance(mask_indptr, int):  # an order without `is_causal` has `max_len_extend` here
        refuse_misplaced("mask_indptr", "a tensor or None", mask_indptr)
    if custom_mask is None:
        return None
    column_offsets = window_kv_offsets if sliding_window_size > 0 else None
    return rapt.Mask(custom_mask, mask_indptr, column_offsets=column_offsets, fresh_only=skip_prefix_custom_mask)


def extend(
    tokens: tuple[Tensor, Tensor, Tensor, Tensor],
    buffers: tuple[Tensor | None, Tensor | None],
    indices: tuple[Tensor, Tensor, Tensor | None],
    mask: rapt.Mask | None,
    options: AttentionOptions,
    *,
    is_causal: bool,
    max_len_extend: int,
    window_left: int,
    window_right: int = -1,
) -> None:
    """Takes (q, k, v, o) of the new tokens, the prefix's (k, v), and (qo_indptr, kv_indptr, kv_indices).

    Without `kv_indices`, the prefixes lie back to back in the buffers. A window of 0 is off.
    """
    require_flags(is_causal=is_causal)
    q, options["fresh_k"], options["fresh_v"], options["out"] = tokens
    (k, v), (qo_indptr, kv_indptr, kv_indices) = buffers, indices
    requests = qo_indptr.shape[0] - 1
    if k is None or v is None or k.numel() == 0:
        # Placeholders come in any shape and type. These have no rows either, so a prefix is still reported.
        k, v, kv_indices = tokens[1][:0], tokens[2][:0], None
    kv_indptr = leading(kv_indptr, requests + 1)
    if mask is not None:
        mask.offsets = None if mask.offsets is None else leading(mask.offsets, requests + 1)
        mask.column_offsets = None if mask.column_offsets is None else leading(mask.column_offsets, requests)
    options["fresh"], options["mask"] = qo_indptr, mask
    options["max_q_len"] = as_hint(max_len_extend)
    rapt.attention(
        q,
        k,
        v,
        qo_indptr,
        rapt.Ragged(kv_indptr) if kv_indices is None else rapt.PageList(kv_indptr, kv_indices),
        causal=is_causal,
        window_left=window_left or -1,
        window_right=window_right or -1,
        **options,
    )


def _factor(name: str, scale: Scale, q: Tensor) -> Scale:
    if not isinstance(scale, Tensor):
        if scale == 0:  # an order without scales has `logit_cap` here
            refuse_misplaced(name, "a nonzero factor", scale)
        return scale
    if scale.is_cpu and scale.numel() == 1:  # whatever device the call is for
        return scale.to(q.device, torch.float32).view(1) if is_traced() else float(scale)
    return scale if scale.dtype == torch.float32 else scale.float()
