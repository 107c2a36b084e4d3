"""One choice on one case: applied as a table's entry would be, checked and timed."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial

import torch

import rapt
from rapt import _core
from rapt._cli.bench import native, timing
from rapt._cli.bench.case import Case
from rapt._cli.bench.workload import Workload
from rapt._reference import TOLERANCES

_SCREENING_SAMPLES = 5


class WrongResultError(RuntimeError):
    pass


def survey(case: Case, device: torch.device) -> _core.Survey:
    """On a GPU of a captured call, as the timed ones are: it may take another launch than an eager one."""
    work = Workload(case, device, most_layers=1)
    call = native.prepare(work)
    with torch.cuda.graph(torch.cuda.CUDAGraph()) if device.type == "cuda" else nullcontext():
        return _core.survey(lambda: call(work.layers[0]))


class Trial:
    def __init__(self, work: Workload, bucket: _core.Bucket, choice: _core.Choice | None) -> None:
        self._work = work
        self._apply = partial(_core.apply_choice, bucket, choice)
        self._apply()
        self._call = native.prepare(work)

    def screen(self) -> float:
        """Seconds per call, from a few samples. Raises if the output is wrong."""
        self._apply()
        seconds, out = timing.time_call(self._call, self._work, _SCREENING_SAMPLES)
        rapt.check()
        error = self._work.error(out)
        if not out.isfinite().all():  # in the rows that are not compared, too
            raise WrongResultError("some of the output is not finite")
        if error > TOLERANCES[self._work.case.dtype]:
            raise WrongResultError(f"the output's relative error is {error:.0e}")
        return seconds

    def sampler(self) -> Callable[[], float]:
        """Returns seconds per call each time, whatever other trials run in between."""
        self._apply()
        sample = timing.sampler(self._call, self._work)

        def apply_and_sample() -> float:
            self._apply()
            return sample()

        return apply_and_sample
