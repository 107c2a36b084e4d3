"""Packing bool tensors eight entries to a byte. Masks need `bitorder="little"`."""

from torch import Tensor
from torch.nn.functional import pad

from rapt.compat.flashinfer._bits import byte_starts, pack_octets, pack_segments
from rapt.compat.flashinfer._refusals import missing_names

__all__ = ["packbits", "segment_packbits"]
__getattr__ = missing_names(__name__)


def packbits(x: Tensor, bitorder: str = "big") -> Tensor:
    return pack_octets(pad(x.bool().flatten(), (0, -x.numel() % 8)).view(-1, 8), bitorder)


def segment_packbits(x: Tensor, indptr: Tensor, bitorder: str = "big") -> tuple[Tensor, Tensor]:
    """Packs each segment from a fresh byte, and returns (bytes, their indptr).

    The size of the result depends on `indptr`, so the call waits for a GPU that holds it.
    """
    host_indptr = indptr.cpu()
    if host_indptr[0] < 0 or host_indptr[-1] > x.numel() or (host_indptr.diff() < 0).any():
        raise ValueError(f"indptr must not decrease or leave the {x.numel()} entries of x, but is {host_indptr}")
    starts = byte_starts(host_indptr)
    return pack_segments(x.flatten(), indptr.to(x.device), int(starts[-1]), bitorder), starts.int().to(x.device)
