"""Reading a buffer of in-kernel events, and writing it for Perfetto. docs/tracing.md has the buffer's format."""

import os
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rapt._files import replacing

EVENT_NAMES = ("prefill", "decode", "reduction")
BEGIN, END, INSTANT, _LATE = range(4)

_TIMER_PERIOD = 1 << 32
_TICK = 1 << 30  # in which a late record counts its gap


class Record(NamedTuple):
    nanoseconds: int
    kind: int  # BEGIN, END or INSTANT
    event: int
    sm: int
    writer: int  # block * groups + group


class Recording(NamedTuple):
    blocks: int
    groups: int
    has_lost_events: bool
    records: list[Record]  # each writer's are in order


def export_trace(buffer: Tensor, path: str | os.PathLike[str]) -> None:
    """Writes what a call with `trace=buffer` has recorded as a Perfetto trace. Warns if the buffer was too small."""
    export(buffer, "buffer", EVENT_NAMES, path)


def export(buffer: Tensor, argument: str, event_names: Sequence[str], path: str | os.PathLike[str]) -> None:
    """For a public function, whose caller knows the buffer as `argument`."""
    recording = read(buffer, argument)
    for record in recording.records:
        if record.event >= len(event_names):
            raise ValueError(f"{argument} holds {record}, whose event event_names lacks")
    write_perfetto(recording, event_names, path)
    if recording.has_lost_events:
        words_per_round = 2 * recording.blocks * recording.groups
        events = (len(buffer) - 1) // words_per_round + 1
        warnings.warn(
            f"events were lost because {argument} is too small: its size is {len(buffer)}, and should be 1 + "
            f"{words_per_round} x the most events of one block, so at least {1 + words_per_round * events} and "
            "perhaps far more",
            stacklevel=3,
        )


def read(buffer: Tensor, argument: str = "buffer") -> Recording:
    if not isinstance(buffer, Tensor) or buffer.dtype not in (torch.uint64, torch.int64):
        raise TypeError(f"{argument}: expected a uint64 or int64 tensor, got {getattr(buffer, 'dtype', type(buffer))}")
    if buffer.dim() != 1 or len(buffer) == 0:
        raise ValueError(f"{argument}: expected one axis with at least one word, got the shape {list(buffer.shape)}")
    header, body = int(buffer.view(torch.int64)[0]), buffer.view(torch.int64)[1:]  # torch has few operations on uint64
    groups, blocks = divmod(header % (1 << 63), 1 << 32)
    places = body.nonzero().flatten()
    if blocks * groups == 0 and (header or len(places)):
        raise ValueError(f"{argument} is not blank, but its first word counts no blocks or no groups")
    # A word's place names its writer. Its bits 12 to 23 should too, but FlashInfer leaves the group out.
    words = zip((places % max(blocks * groups, 1)).tolist(), body[places].tolist(), strict=True)
    return Recording(blocks, groups, header < 0, _decode(list(words)))


def write_perfetto(recording: Recording, event_names: Sequence[str], path: str | os.PathLike[str]) -> None:
    """Writes a process per SM, and in it a track per group of each block."""
    from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import Trace, TrackEvent

    event_types = (TrackEvent.TYPE_SLICE_BEGIN, TrackEvent.TYPE_SLICE_END, TrackEvent.TYPE_INSTANT)
    trace, records = Trace(), recording.records
    processes = {sm: uuid for uuid, sm in enumerate(sorted({record.sm for record in records}), 1)}
    for sm, uuid in processes.items():
        trace.packet.add(track_descriptor={"uuid": uuid, "process": {"pid": uuid, "process_name": f"SM_{sm:03}"}})
    writers = dict.fromkeys((record.sm, record.writer) for record in records)
    tracks = {writer: uuid for uuid, writer in enumerate(writers, len(processes) + 1)}
    for (sm, writer), uuid in tracks.items():
        block, group = divmod(writer, recording.groups)
        trace.packet.add(track_descriptor={"uuid": uuid, "parent_uuid": processes[sm], "name": f"blk{block}_g{group}"})
    for record in records:
        packet = trace.packet.add(timestamp=record.nanoseconds, trusted_packet_sequence_id=1)
        packet.track_event.type = event_types[record.kind]
        packet.track_event.track_uuid = tracks[record.sm, record.writer]
        if record.kind != END:
            packet.track_event.name = event_names[record.event]
    with replacing(path) as draft:
        draft.write_bytes(trace.SerializeToString())


def _decode(words: list[tuple[int, int]]) -> list[Record]:
    """Takes (writer, word) pairs. A word has the timer's low half, which starts over every 4.3 s.

    Writers start at about the same time, and each one's time only moves forwards. A late record says roughly how far.
    """
    first_words = dict(reversed(words)).values()
    start = max(((word >> 32) % _TIMER_PERIOD for word in first_words if word & 3 != _LATE), default=0)
    last: dict[int, Record] = {}
    records = []
    for writer, word in words:
        kind, event, before = word & 3, word >> 2 & 0x3FF, last.get(writer)
        earliest = before.nanoseconds if before else start - _TIMER_PERIOD // 2
        if kind == _LATE:
            kind, event = END if before and before.kind == BEGIN else BEGIN, event & 3
            earliest = (before.nanoseconds if before else start) + ((word >> 4 & 0xFFFFF) - 1) * _TICK
        nanoseconds = earliest + ((word >> 32) - earliest) % _TIMER_PERIOD
        last[writer] = Record(nanoseconds, kind, event, word >> 24 & 0xFF, writer)
        records.append(last[writer])
    return records
