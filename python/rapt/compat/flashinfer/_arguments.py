"""FlashInfer's ways of giving types, layouts, caches and batch invariance."""

import torch
from torch import Tensor

DataType = torch.dtype | str
PagedCache = Tensor | tuple[Tensor, Tensor]


def as_dtype(name: str, value: DataType) -> torch.dtype:
    dtype = getattr(torch, value, None) if isinstance(value, str) else value
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"{name} must be a torch.dtype or the name of one, not {value!r}")
    return dtype


def checked_layout(kv_layout: str) -> str:
    if kv_layout not in ("NHD", "HND"):
        raise KeyError(f"kv_layout must be 'NHD' or 'HND', not {kv_layout!r}")
    return kv_layout


def split_cache(cache: PagedCache) -> tuple[Tensor, Tensor | None]:
    """Rapt's `k` and `v`. A single tensor goes whole, since two views would cost more than the rest of the call."""
    return cache if isinstance(cache, (tuple, list)) else (cache, None)


def asks_for_invariance(fixed_split_size: int | None, disable_split_kv: bool) -> bool:
    """FlashInfer's planner, and so vLLM, spells "no fixed size" as -1."""
    return bool(disable_split_kv) or (fixed_split_size is not None and fixed_split_size > 0)
