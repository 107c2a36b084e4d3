"""One choice on one case: applied as a table's entry would be, checked and timed."""

from contextlib import nullcontext
from functools import partial

import torch

import rapt
from rapt import _core
from rapt._cli.bench import native
from rapt._cli.bench.case import Case
from rapt._cli.bench.timing import Sampler, Timer
from rapt._cli.bench.workload import Workload
from rapt._cli.tune.duel import require_time
from rapt._reference import TOLERANCES

_SCREENING_SAMPLES = 5


class WrongResultError(RuntimeError):
    pass


def survey(case: Case, device: torch.device) -> _core.Survey:
    """On a GPU of a captured call, as the timed ones are: it may take another launch than an eager one."""
    if case.picks:
        raise ValueError("tuning tables are for dense calls")
    work = Workload(case, device, most_layers=1)
    call = native.prepare(work)
    with torch.cuda.graph(torch.cuda.CUDAGraph()) if device.type == "cuda" else nullcontext():
        return _core.survey(lambda: call(work.layers[0]))


class Trial:
    def __init__(self, timer: Timer, bucket: _core.Bucket, choice: _core.Choice | None) -> None:
        self._timer = timer
        self._apply = partial(_core.apply_choice, bucket, choice)
        self._apply()
        self._call = native.prepare(timer.work)

    def screen(self) -> float:
        """Seconds per call, from a few samples. Raises if the output is wrong."""
        self._apply()
        seconds, out = self._timer.time(self._call, _SCREENING_SAMPLES)
        rapt.check()
        error = self._timer.work.error(out)
        if not out.isfinite().all():  # in the rows that are not compared, too
            raise WrongResultError("some of the output is not finite")
        if error > TOLERANCES[self._timer.work.case.dtype]:
            raise WrongResultError(f"the output's relative error is {error:.0e}")
        return require_time(seconds)

    def sampler(self) -> Sampler:
        """Returns seconds per call each time, whatever other trials run in between."""
        self._apply()
        sample = self._timer.sampler(self._call)

        def apply_and_sample() -> float:
            self._apply()
            return sample()

        return apply_and_sample
