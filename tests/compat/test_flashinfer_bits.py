"""Bit packing, against numpy's."""

import numpy as np
import pytest
import torch

from cases import offsets_of
from rapt.compat import flashinfer

each_order = pytest.mark.parametrize("order", [(), ("big",), ("little",)], ids=["default", "big", "little"])


def packed(entries, order):
    return np.packbits(entries.cpu().numpy(), bitorder=order[0] if order else "big").tolist()


@each_order
@pytest.mark.parametrize("size", [0, 1, 8, 101])
def test_packbits(order, size, device):
    entries = torch.rand(size, device=device) < 0.5
    result = flashinfer.packbits(entries, *order)
    assert (result.tolist(), result.dtype, result.device.type) == (packed(entries, order), torch.uint8, device)


@each_order
@pytest.mark.parametrize("sizes", [[], [0], [3, 0, 0, 8, 21, 1, 0]])
def test_segment_packbits(order, sizes, device):
    entries = torch.rand(sum(sizes), device=device) < 0.7
    segments = [packed(segment, order) for segment in (entries.split(sizes) if sizes else [])]
    indptr = torch.tensor(offsets_of(sizes), dtype=torch.int32, device=device)
    result, starts = flashinfer.segment_packbits(entries, indptr, *order)
    assert (result.tolist(), result.dtype) == ([byte for segment in segments for byte in segment], torch.uint8)
    assert (starts.tolist(), starts.dtype) == (offsets_of(list(map(len, segments))), torch.int32)


def test_bad_arguments():
    entries = torch.ones(10, dtype=torch.bool)
    with pytest.raises(ValueError, match="bitorder"):
        flashinfer.packbits(entries, "middle")
    for indptr in ([0, 11], [0, 5, 4], [-1, 3]):
        with pytest.raises(ValueError, match="indptr"):
            flashinfer.segment_packbits(entries, torch.tensor(indptr))
