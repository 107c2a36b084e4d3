"""A recording as spans of time on each SM, and how well they fill the call."""

from typing import NamedTuple

from rapt._trace import BEGIN, Recording


class Span(NamedTuple):
    """In microseconds from the call's first event."""

    begin: float
    end: float
    event: int


class Timeline:
    def __init__(self, recording: Recording, unit: str, device_units: int) -> None:
        self.unit = unit  # "SM" or "thread"
        self.device_units = device_units
        self.units_in_use = min(recording.blocks, device_units)
        start, begin = min(record.nanoseconds for record in recording.records), 0.0
        by_sm: dict[int, list[Span]] = {}
        for record in sorted(recording.records, key=lambda record: record.writer):
            time = (record.nanoseconds - start) / 1e3
            if record.kind == BEGIN:
                begin = time
            else:
                by_sm.setdefault(record.sm, []).append(Span(begin, time, record.event))
        # By kind, and then by block: a kind's neighbouring blocks do like work, but the GPU scatters them over its SMs.
        self.rows = sorted((sorted(spans) for spans in by_sm.values()), key=lambda spans: spans[0].event)
        self._ends = [max(span.end for span in spans) for spans in self.rows]
        self.duration = max(*self._ends, 1e-3)  # a coarse timer may not tick during a tiny call

    @property
    def busy_share(self) -> float:
        return sum(map(_covered_time, self.rows)) / (self.units_in_use * self.duration)

    @property
    def idle_tail(self) -> float:
        """The mean time from an SM's last event to the end. An SM without events idles throughout."""
        return self.duration - sum(self._ends) / self.units_in_use

    def summary(self) -> str:
        units = f"{self.units_in_use} {self.unit}{'s' if self.units_in_use > 1 else ''}"
        return f"{self.duration:.1f} us on {units}, busy share {self.busy_share:.1%}, idle tail {self.idle_tail:.1f} us"


def _covered_time(spans: list[Span]) -> float:
    """Blocks that share an SM overlap, and that time counts once."""
    covered = reached = 0.0
    for span in spans:
        covered += max(span.end - max(span.begin, reached), 0.0)
        reached = max(reached, span.end)
    return covered
