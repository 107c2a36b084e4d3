"""Packing entries eight to a byte, with no value read on the host."""

import torch
from torch import Tensor
from torch.nn.functional import pad


def starts_of(sizes: Tensor) -> Tensor:
    """The int64 running sums from 0 on, the total included."""
    return pad(sizes.cumsum(0), (1, 0))


def byte_starts(indptr: Tensor) -> Tensor:
    """Where each segment begins once it is packed from a fresh byte."""
    return starts_of((indptr.diff() + 7) // 8)


def pack_octets(octets: Tensor, bitorder: str) -> Tensor:
    """[n, 8] bool to [n] uint8."""
    if bitorder not in ("big", "little"):
        raise ValueError(f"bitorder must be 'big' or 'little', not {bitorder!r}")
    shifts = torch.arange(8, dtype=torch.uint8, device=octets.device)
    return (octets.byte() << (shifts if bitorder == "little" else 7 - shifts)).sum(1, dtype=torch.uint8)


def pack_segments(entries: Tensor, indptr: Tensor, size: int, bitorder: str) -> Tensor:
    """The first `size` bytes of the packed segments; any beyond the last segment are 0."""
    starts = byte_starts(indptr)
    byte = torch.arange(size, device=entries.device)
    segment = torch.searchsorted(starts[1:], byte, right=True)
    sources = (indptr[segment] + 8 * (byte - starts[segment]))[:, None] + torch.arange(8, device=entries.device)
    ends = pad(indptr[1:], (0, 1))[segment, None]
    # Clamped because a stray index in torch would end the CUDA context.
    octets = pad(entries.bool(), (0, 1))[sources.clamp(0, len(entries))]
    return pack_octets(octets & (sources < ends), bitorder)
