"""Continuous batching. transformers lists each key's slot in its cache, which Rapt reads as pages of one key."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

import rapt
from rapt._attention import AttentionOptions
from rapt._batch import Keys

_ALLOCATORS = ("FullAttentionCacheAllocator", "SlidingAttentionCacheAllocator")


@dataclass
class _Layer:
    k_cache: Tensor  # [slots, KV heads, dim]
    v_cache: Tensor
    group: int  # layers of a group share their lists of slots
    ring_size: int | None  # a sliding layer keeps only this many keys of each request


def cached_layers(cache: Any) -> list[int]:
    layers = cache.layer_to_allocator if _has_allocators(cache) else cache.layer_index_to_group_indices
    return list(layers)


def holds_keys_and_values(cache: Any, layer_index: Any) -> bool:
    """Other caches hold latents, which the model expands before it attends."""
    return not _has_allocators(cache) or type(cache.layer_to_allocator[layer_index]).__name__ in _ALLOCATORS


def attend_paged(
    layer_index: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sliding_window: int | None,
    keywords: Mapping[str, Any],
    options: AttentionOptions,
) -> Tensor:
    """Attends to the cached and the new keys, and caches the new ones."""
    layer = _find_layer(keywords["cache"], layer_index)
    shapes, cache_shapes = [k.shape[1:], v.shape[1:]], [layer.k_cache.shape[1:], layer.v_cache.shape[1:]]
    if shapes != cache_shapes:
        keywords["rapt_step"].refuse(layer_index, f"has keys and values of {shapes}, but a cache for {cache_shapes}")
    read_slots, write_slots = keywords["read_index"][layer.group], keywords["write_index"][layer.group]
    q_starts, k_starts = keywords["cu_seq_lens_q"], keywords["cu_seq_lens_k"]
    if isinstance(k_starts, dict):
        k_starts = k_starts["full_attention" if layer.ring_size is None else "sliding_attention"]
    window = sliding_window or layer.ring_size
    options["max_q_len"] = keywords.get("max_length_q", keywords.get("max_seqlen_q"))

    def attend(k_source: Tensor, v_source: Tensor, keys: Keys) -> Tensor:
        window_left = -1 if window is None else window - 1
        out: Tensor = rapt.attention(
            q, k_source, v_source, q_starts, keys, causal=True, window_left=window_left, **options
        )
        return out

    if read_slots.numel() == 0:  # no request has a past
        out = attend(k, v, rapt.Ragged(q_starts))
    elif layer.ring_size is None:
        rapt.append(k, v, layer.k_cache, layer.v_cache, write_slots)
        return attend(layer.k_cache, layer.v_cache, rapt.PageList(k_starts, read_slots))
    else:
        # New keys overwrite ones that this step still needs, so they go in afterwards. Their slots to read are dummies.
        options["fresh"], options["fresh_k"], options["fresh_v"] = q_starts, k, v
        out = attend(layer.k_cache, layer.v_cache, rapt.PageList(k_starts, read_slots, (k_starts - q_starts).diff()))
    rapt.append(k, v, layer.k_cache, layer.v_cache, write_slots)
    return out


def _has_allocators(cache: Any) -> bool:
    return hasattr(cache, "layer_to_allocator")  # from 5.18


def _find_layer(cache: Any, index: int) -> _Layer:
    if not _has_allocators(cache):
        group, place = cache.layer_index_to_group_indices[index]
        window = cache.sliding_windows[index]
        return _Layer(cache.key_cache[place], cache.value_cache[place], group, None if window == 1 else window)
    allocator = cache.layer_to_allocator[index]
    # Its views run from different offsets to the pool's end. Taken anew, they are one input to a compiled step.
    pool = allocator.cache_tensor.flatten(0, 1)
    k_cache, v_cache = (pool[-view.shape[0] :] for view in allocator._kv_token_views[index])
    return _Layer(k_cache[: v_cache.shape[0]], v_cache, allocator.index, getattr(allocator, "sliding_window", None))
