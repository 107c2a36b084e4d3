"""Times and checks Rapt and its peers on one case after another."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import torch

import rapt
from rapt._cli.bench import native
from rapt._cli.bench.case import Case
from rapt._cli.bench.peers import Peer
from rapt._cli.bench.timing import time_call
from rapt._cli.bench.workload import Call, Workload
from rapt._reference import TOLERANCES


@dataclass(frozen=True)
class Timing:
    seconds: float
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


class Bench:
    def __init__(self, device: torch.device, peers: list[Peer], warn: Callable[[str], None]) -> None:
        self._device = device
        self._peers = peers
        self._warn = warn
        self._reported: set[tuple[str, str]] = set()

    def measure(self, suite: str, case: Case) -> Result:
        try:
            work = Workload(case, self._device)
        except RuntimeError as failure:  # too large for this device
            self._report("making the inputs", case, failure)
            return Result(suite, case)
        result = Result(suite, case, self._time("rapt", native.prepare, work))
        if case.sinks:  # which no peer is given
            return result
        for peer in self._peers:
            timings = [self._time(peer.name, partial(peer.prepare, setting), work) for setting in peer.settings]
            if any(timings):
                result.peers[peer.name] = min(filter(None, timings), key=lambda t: (not t.is_right, t.seconds))
        return result

    def _time(self, library: str, prepare: Callable[[Workload], Call | None], work: Workload) -> Timing | None:
        try:
            call = prepare(work)
            if call is None:
                return None
            seconds, out = time_call(call, work)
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
