"""Copies of what `plan` is given, which its caller may overwrite as soon as it returns."""

import torch
from torch import Tensor

from rapt import Mask, PageList, Ragged, Uniform

Batch = tuple[Tensor | Uniform, PageList | Ragged, Mask | None]


def copy_batch(batch: Batch, device: torch.device) -> Batch:
    """As in FlashInfer, page ids and a packed mask that are already on `device` stay the caller's."""
    queries, keys, mask = batch
    if isinstance(keys, Ragged):
        keys = Ragged(keys.indptr.clone())
    else:
        page_ids = keys.indices if keys.indices.device == device else keys.indices.clone()
        keys = PageList(
            keys.indptr.clone(), page_ids, copy_of(keys.lengths), keys.page_size, copy_of(keys.last_page_lengths)
        )
    if mask is not None and not (mask.packed and mask.data.device == device):
        mask = Mask(mask.data.clone(), mask.offsets, mask.packed)
    return queries.clone() if isinstance(queries, Tensor) else queries, keys, mask


def copy_of(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.clone()


def staged(tensor: Tensor, device: torch.device) -> Tensor:
    """The source for a copy to `device` with `non_blocking=True`.

    The GPU would read the caller's pinned memory after `plan` has returned, and pageable memory can make the host wait.
    """
    if not tensor.is_cpu or device.type != "cuda":
        return tensor
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True).copy_(tensor)
