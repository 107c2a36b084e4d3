"""Times and checks Rapt and its peers on one case after another."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import rapt
from rapt._cli.bench import native
from rapt._cli.bench.case import Case
from rapt._cli.bench.peers import Peer
from rapt._cli.bench.timing import Method, Timer
from rapt._cli.bench.workload import Call, Workload
from rapt._reference import TOLERANCES


@dataclass(frozen=True)
class Timing:
    seconds: float | None  # None if it is lost in the noise
    error: float
    is_right: bool


@dataclass
class Result:
    suite: str
    case: Case
    rapt: Timing | None = None  # None if it could not run
    peers: dict[str, Timing] = field(default_factory=dict)

    @property
    def is_right(self) -> bool:
        return self.rapt is not None and self.rapt.is_right


def _rank(timing: Timing) -> tuple[bool, float]:
    """Of a peer's settings. One whose time is lost in the noise may be the fastest, so no other stands in for it."""
    return not timing.is_right, timing.seconds or 0


class Bench:
    def __init__(self, method: Method, peers: list[Peer], warn: Callable[[str], None]) -> None:
        self._method = method
        self._peers = peers
        self._warn = warn
        self._reported: set[tuple[str, str]] = set()

    def measure(self, suite: str, case: Case) -> Result:
        try:
            timer = self._method.timer(case)
        except RuntimeError as failure:  # too large for this device
            self._report("making the inputs", case, failure)
            return Result(suite, case)
        result = Result(suite, case, self._time("rapt", native.prepare, timer))
        if case.sinks:  # which no peer is given
            return result
        for peer in self._peers:
            timings = [self._time(peer.name, partial(peer.prepare, setting), timer) for setting in peer.settings]
            timings.append(result.peers.get(peer.name))
            if any(timings):
                result.peers[peer.name] = min(filter(None, timings), key=_rank)
        return result

    def _time(self, library: str, prepare: Callable[[Workload], Call | None], timer: Timer) -> Timing | None:
        work = timer.work
        try:
            call = prepare(work)
            if call is None:
                return None
            seconds, out = timer.time(call)
            rapt.check()
            error = work.error(out)
        except Exception as failure:  # libraries refuse and fail in ways of their own, and none should end the run
            self._report(library, work.case, failure)
            return None
        return Timing(seconds, error, error <= TOLERANCES[work.case.dtype])

    def _report(self, culprit: str, case: Case, failure: Exception) -> None:
        reason = f"{type(failure).__name__}: {failure}".splitlines()[0]
        if (culprit, reason) not in self._reported:
            self._reported.add((culprit, reason))
            self._warn(f"{culprit} failed on {case.name}: {reason}")
