"""Traces as Perfetto's own messages show them."""

import re
import tempfile
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import torch
from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import Trace, TrackEvent
from torch import Tensor

import rapt


class Slice(NamedTuple):
    name: str
    sm: int
    block: int
    begin: int
    end: int


def new_buffer(device: str, words: int = 1 << 18) -> Tensor:
    return torch.zeros(words, dtype=torch.int64, device=device).view(torch.uint64)


def blocks_of(buffer: Tensor) -> int:
    """All that were launched, with or without events."""
    return int(buffer.view(torch.int64)[0]) % 2**32


def read_slices(path: Path) -> list[Slice]:
    """Makes sure that on each track begins and ends take turns, and time never runs backwards."""
    tracks, events, slices = {}, {}, []
    for packet in Trace.FromString(path.read_bytes()).packet:
        if packet.HasField("track_descriptor"):
            tracks[packet.track_descriptor.uuid] = packet.track_descriptor
        else:
            events.setdefault(packet.track_event.track_uuid, []).append(packet)
    for uuid, packets in events.items():
        sm = int(re.fullmatch(r"SM_(\d{3})", tracks[tracks[uuid].parent_uuid].process.process_name)[1])
        block = int(re.fullmatch(r"blk(\d+)_g0", tracks[uuid].name)[1])
        times = [packet.timestamp for packet in packets]
        assert times == sorted(times)
        assert times[-1] - times[0] < 2**32, "a step back in time was taken for the timer's wrap"
        for begin, end in zip(packets[::2], packets[1::2], strict=True):
            assert begin.track_event.type == TrackEvent.TYPE_SLICE_BEGIN
            assert end.track_event.type == TrackEvent.TYPE_SLICE_END
            slices.append(Slice(begin.track_event.name, sm, block, begin.timestamp, end.timestamp))
    return slices


def slices_of(buffer: Tensor) -> list[Slice]:
    with tempfile.TemporaryDirectory() as folder:
        rapt.export_trace(buffer, Path(folder, "trace"))
        return read_slices(Path(folder, "trace"))


def counted(slices: list[Slice]) -> Counter:
    return Counter(piece.name for piece in slices)


def planned_items(description: str) -> Counter:
    found = re.search(r"; (\d+) prefill, (\d+) decode and (\d+) reduction items$", description, re.MULTILINE)
    return Counter(dict(zip(("prefill", "decode", "reduction"), map(int, found.groups()), strict=True)))
