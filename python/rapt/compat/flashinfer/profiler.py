"""Turning a buffer of in-kernel events into a Perfetto trace."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from rapt.compat.flashinfer._refusals import missing_names

__all__ = ["export_to_perfetto_trace"]
__getattr__ = missing_names(__name__)

_TIMER_PERIOD = 1 << 32


class _Record(NamedTuple):
    nanoseconds: int
    kind: int  # 0 begin, 1 end, 2 instant
    event: int
    sm: int
    writer: str


def export_to_perfetto_trace(
    profiler_buffer: Tensor, event_names: Sequence[str], file_name: str | os.PathLike[str]
) -> None:
    """Writes a process per SM, and in it a track per group of each block."""
    from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import Trace, TrackEvent  # type: ignore[import-untyped]

    event_types = (TrackEvent.TYPE_SLICE_BEGIN, TrackEvent.TYPE_SLICE_END, TrackEvent.TYPE_INSTANT)
    records = _read_records(profiler_buffer)
    trace = Trace()
    processes = {sm: uuid for uuid, sm in enumerate(sorted({record.sm for record in records}), 1)}
    for sm, uuid in processes.items():
        trace.packet.add(track_descriptor={"uuid": uuid, "process": {"pid": uuid, "process_name": f"SM_{sm:03}"}})
    writers = dict.fromkeys((record.sm, record.writer) for record in records)
    tracks = {writer: uuid for uuid, writer in enumerate(writers, len(processes) + 1)}
    for (sm, name), uuid in tracks.items():
        trace.packet.add(track_descriptor={"uuid": uuid, "parent_uuid": processes[sm], "name": name})
    for record in records:
        if record.kind >= len(event_types) or record.event >= len(event_names):
            raise ValueError(f"profiler_buffer holds {record}, whose kind is unknown or which event_names lacks")
        packet = trace.packet.add(timestamp=record.nanoseconds, trusted_packet_sequence_id=1)
        packet.track_event.type = event_types[record.kind]
        packet.track_event.track_uuid = tracks[record.sm, record.writer]
        if packet.track_event.type != TrackEvent.TYPE_SLICE_END:
            packet.track_event.name = event_names[record.event]
    Path(file_name).write_bytes(trace.SerializeToString())


def _read_records(buffer: Tensor) -> list[_Record]:
    if buffer.dtype != torch.uint64 or buffer.dim() != 1:
        raise ValueError(f"profiler_buffer must be 1-D and torch.uint64, not {buffer.dim()}-D and {buffer.dtype}")
    header, *words = buffer.tolist()
    groups, blocks = divmod(header, 1 << 32)
    if blocks * groups == 0 and any(words):
        raise ValueError("profiler_buffer has records, but its first word counts no blocks or no groups")
    records = []
    for index, word in enumerate(words):
        if word:
            # A word's place names its writer. Its bits 12 to 23 should too, but FlashInfer leaves the group out.
            block, group = divmod(index % (blocks * groups), groups)
            records.append(_Record(word >> 32, word & 3, word >> 2 & 0x3FF, word >> 24 & 0xFF, f"blk{block}_g{group}"))
    return _unwrap_timer(records)


def _unwrap_timer(records: list[_Record]) -> list[_Record]:
    """The timer's low half starts over every 4.3 s, which may happen within a kernel."""
    latest = max((record.nanoseconds for record in records), default=0)
    return [
        record._replace(nanoseconds=record.nanoseconds + _TIMER_PERIOD)
        if latest - record.nanoseconds > _TIMER_PERIOD // 2
        else record
        for record in records
    ]
