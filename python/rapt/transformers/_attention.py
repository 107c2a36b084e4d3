"""The attention function that transformers calls in each layer."""

from typing import Any

import torch
from torch import Tensor

import rapt
from rapt._attention import AttentionOptions
from rapt._batch import Keys, Rows
from rapt.transformers._keywords import refuse, screen
from rapt.transformers._masks import RaptMask, from_tensor, unpadded
from rapt.transformers._paged import attend_paged, holds_keys_and_values
from rapt.transformers._patterns import Pattern
from rapt.transformers._steps import Step


def attention_forward(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: RaptMask | Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    **keywords: Any,
) -> tuple[Tensor, None]:
    """Takes [batch, heads, tokens, dim] and returns [batch, tokens, heads, dim], without the attention weights."""
    screen(keywords, dropout, query=query, key=key, value=value, s_aux=s_aux, position_bias=position_bias)
    step, layer_index = keywords.get("rapt_step"), None
    if step is not None:
        layer_index = _enter(step, module, key, value, attention_mask, keywords)
    query, key, value = _operand(query), _operand(key), _operand(value)
    if query.is_cuda and query.dtype == torch.float32:
        refuse("float32 on the GPU: load the model with dtype=torch.bfloat16 or torch.float16")

    options: AttentionOptions = {"scale": scaling, "soft_cap": softcap, "sinks": s_aux}
    causal = getattr(module, "is_causal", False) if is_causal is None else is_causal
    if step is not None and holds_keys_and_values(keywords["cache"], layer_index):
        if not causal or position_bias is not None:
            refuse("continuous batching with is_causal=False or a position_bias")
        out = attend_paged(layer_index, _rows(query), _rows(key), _rows(value), sliding_window, keywords, options)
    else:
        starts = keywords.get("cu_seq_lens_q"), keywords.get("cu_seq_lens_k")
        shape = (query.shape[0], 1, query.shape[2], key.shape[2])
        if attention_mask is None:
            if causal and starts[0] is None and shape[2] not in (1, shape[3]):
                refuse(f"is_causal without an attention_mask for {shape[2]} queries and {shape[3]} keys")
            reach = -1 if sliding_window is None else sliding_window - 1
            mask = unpadded(shape, Pattern(causal, reach, -1 if causal else reach), query.device)
        else:
            mask = _fit(attention_mask, shape, query.device)
        if position_bias is not None:
            if not mask.pattern.causal or mask.spans is not None or starts[0] is not None:
                refuse('a position_bias unless attention is causal: use attn_implementation="eager" for it')
            options["distance_bias"] = _by_distance(position_bias, mask).to(query.dtype).expand(-1, query.shape[1], -1)
        out = _attend(query, key, value, mask, starts, options)
    return out.unflatten(0, (query.shape[0], query.shape[2])), None


def _enter(step: Step, module: Any, key: Tensor, value: Tensor, mask: object, keywords: dict[str, Any]) -> Any:
    """The layer's index in the paged cache."""
    layer_index, cached_key, cached_value = keywords.get("rapt_update") or (module.layer_idx, key, value)
    step.enter(layer_index)
    if keywords.get("cache") is None:
        step.refuse(layer_index, "does not cache keys of its own")
    if holds_keys_and_values(keywords["cache"], layer_index) and (cached_key is not key or cached_value is not value):
        step.refuse(layer_index, "changes its keys or values after caching them")
    if isinstance(mask, Tensor) or (isinstance(mask, RaptMask) and mask.is_materialised):
        step.refuse(layer_index, "makes a mask of its own")
    return layer_index


def _fit(mask: RaptMask | Tensor, shape: tuple[int, int, int, int], device: torch.device) -> RaptMask:
    if isinstance(mask, RaptMask) and mask.is_materialised:
        mask = mask.as_tensor()
    if isinstance(mask, Tensor):
        return from_tensor(mask.to(device), shape)
    if mask.shape == shape:
        return mask
    pattern = mask.pattern
    # Models do not say how many keys there are if all are visible, as in cross attention without padding.
    if mask.hides_by_position_only and not pattern.causal and pattern.window_left < 0 and mask.sequence_starts is None:
        return unpadded(shape, pattern, device)
    refuse(f"an attention_mask made for the shape {mask.shape} in a layer that needs {shape}")


def _attend(
    query: Tensor, key: Tensor, value: Tensor, mask: RaptMask, starts: tuple[Any, Any], options: AttentionOptions
) -> Tensor:
    batch, _, q_length, kv_length = mask.shape
    queries: Rows = rapt.Uniform(batch, q_length)
    keys: Keys = mask.keys
    if starts[0] is not None or starts[1] is not None:
        if not (isinstance(starts[0], Tensor) and isinstance(starts[1], Tensor)):
            refuse("cu_seq_lens_q and cu_seq_lens_k unless both are tensors")
        if not mask.hides_by_position_only:
            refuse("cu_seq_lens_q together with padding, a static cache or a custom attention_mask")
        queries, keys = starts[0], rapt.Ragged(starts[1])
    elif mask.sequence_starts is not None:
        queries, keys = mask.sequence_starts, rapt.Ragged(mask.sequence_starts)
    elif mask.uses_whole_pages and _rows_are_a_view(key) and _rows_are_a_view(value):
        keys = rapt.Uniform(batch, kv_length)  # these load by TMA whatever their number, unlike pages

    if isinstance(keys, rapt.BlockTable):
        options["kv_layout"] = "HND"
    else:
        key, value = _rows(key), _rows(value)
    options["first_keys"], options["end_keys"], options["mask"] = mask.first_keys, mask.end_keys, mask.entries
    options["spans"] = mask.spans
    out: Tensor = rapt.attention(
        _rows(query),
        key,
        value,
        queries,
        keys,
        causal=mask.pattern.causal,
        window_left=mask.pattern.window_left,
        window_right=mask.pattern.window_right,
        attention_chunk=mask.pattern.attention_chunk,
        **options,
    )
    return out


def _by_distance(bias: Tensor, mask: RaptMask) -> Tensor:
    """From [batch, heads, queries, keys] to [rows, heads, distances], for all the keys that a query may see."""
    batch, _, queries, keys = mask.shape
    count = keys if mask.pattern.window_left < 0 else min(keys, mask.pattern.window_left + 1)
    positions = mask.keys.lengths.view(-1, 1, 1, 1) + torch.arange(-queries, 0, device=bias.device).view(-1, 1, 1)
    columns = (positions - torch.arange(count, device=bias.device)).clamp(min=0)
    bias = bias.expand(batch, -1, queries, keys).transpose(1, 2)
    return bias.gather(3, columns.expand(-1, -1, bias.shape[2], -1)).flatten(0, 1)


def _operand(states: Tensor) -> Tensor:
    device_type = "cuda" if states.is_cuda else "cpu"
    if torch.is_autocast_enabled(device_type):
        states = states.to(torch.get_autocast_dtype(device_type))
    return states if states.stride(3) == 1 else states.contiguous()


def _rows(states: Tensor) -> Tensor:
    """[batch * tokens, heads, dim]"""
    return states.transpose(1, 2).flatten(0, 1)


def _rows_are_a_view(states: Tensor) -> bool:
    return states.shape[0] == 1 or states.stride(0) == states.shape[2] * states.stride(2)
