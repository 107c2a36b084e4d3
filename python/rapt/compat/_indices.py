"""The forms in which callers give index tensors."""

import torch
from torch import Tensor


def leading(entries: Tensor, count: int) -> Tensor:
    """Servers pass graph buffers whole, and those are sized for the largest batch."""
    return entries[:count] if entries.shape[0] > count else entries


def signed(lengths: Tensor) -> Tensor:
    """Neither Rapt nor torch computes in uint32. A length beyond int32 turns negative, and is refused as that."""
    return lengths.view(torch.int32) if lengths.dtype is torch.uint32 else lengths


def as_hint(length: object) -> int | None:
    """Callers also pass tensors, which would need reading, and -1 for unknown."""
    return length if isinstance(length, int) and length > 0 else None
