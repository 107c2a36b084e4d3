"""FlashInfer's custom masks as Rapt's, with no value read on the host."""

import torch
from torch import Tensor

from rapt import Mask, PageList, Ragged
from rapt.compat.flashinfer._bits import byte_starts, pack_segments, starts_of
from rapt.compat.flashinfer._copies import staged


def single_mask(custom_mask: Tensor | None, packed_custom_mask: Tensor | None, queries: int, keys: int) -> Mask | None:
    if packed_custom_mask is not None:
        return Mask(packed_custom_mask, packed=True)
    if custom_mask is None:
        return None
    if custom_mask.shape not in ((queries, keys), (queries * keys,)):
        raise ValueError(f"custom_mask must have the shape [{queries}, {keys}], not {list(custom_mask.shape)}")
    return Mask(custom_mask.contiguous().view(-1))


def batch_mask(
    custom_mask: Tensor | None, packed_custom_mask: Tensor | None, qo_indptr: Tensor, keys: PageList | Ragged
) -> Mask | None:
    """Its `offsets` end with the total, like an indptr."""
    if packed_custom_mask is not None:
        return Mask(packed_custom_mask, byte_starts(_entry_starts(qo_indptr, keys)), packed=True)
    if custom_mask is None:
        return None
    return Mask(custom_mask.contiguous().view(-1), _entry_starts(qo_indptr, keys))


def store_mask(mask: Mask, custom_mask_buf: Tensor, mask_indptr_buf: Tensor, non_blocking: bool) -> None:
    """Writes the result of `batch_mask` into the buffers of graph mode, packed."""
    assert mask.offsets is not None
    least_bytes = len(mask.data) if mask.packed else (len(mask.data) + 7) // 8
    if least_bytes > len(custom_mask_buf):
        raise ValueError(f"custom_mask_buf has {len(custom_mask_buf)} bytes, but the mask needs {least_bytes} or more")
    device = custom_mask_buf.device
    data, given_starts = (staged(x, device).to(device, non_blocking=non_blocking) for x in (mask.data, mask.offsets))
    starts = given_starts
    if not mask.packed:
        most_bytes = min(least_bytes + len(starts), len(custom_mask_buf))
        data, starts = pack_segments(data, starts, most_bytes, "little"), byte_starts(starts)
    custom_mask_buf[: len(data)].copy_(data)
    mask_indptr_buf.copy_(starts)
    # The buffer would hide a mask that is too short. Rapt reports the requests that start at -1.
    mask_indptr_buf[:-1].masked_fill_(given_starts[1:] > len(mask.data), -1)


def _entry_starts(qo_indptr: Tensor, keys: PageList | Ragged) -> Tensor:
    if qo_indptr.shape != keys.indptr.shape:
        raise ValueError(f"qo_indptr has the shape {list(qo_indptr.shape)}, the keys' indptr {list(keys.indptr.shape)}")
    if isinstance(keys, Ragged):
        key_counts = keys.indptr.diff()
    elif keys.lengths is not None:
        key_counts = keys.lengths
    else:
        assert keys.last_page_lengths is not None
        pages, last_page_lengths = _side_by_side(keys.indptr.diff(), keys.last_page_lengths)
        key_counts = ((pages - 1) * keys.page_size + last_page_lengths) * (pages > 0)
    return starts_of(torch.mul(*_side_by_side(qo_indptr.diff(), key_counts)))


def _side_by_side(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Both as int64, on the GPU if either is there."""
    device = b.device if a.is_cpu else a.device
    a, b = (staged(x.long(), device).to(device, non_blocking=True) for x in (a, b))
    return a, b
