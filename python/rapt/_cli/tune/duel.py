"""Whether a choice is faster than the default by more than the noise."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import quantiles

from rapt._cli.bench.timing import Sampler, typical

_LEAST_NOISE = 0.02  # what steady samples of one process do not show: the next has other addresses and clocks
_LEAST_ROUNDS, _MOST_ROUNDS = 7, 21
_BUDGET_SECONDS = 0.3


@dataclass(frozen=True)
class Duel:
    default: float  # seconds
    ratio: float  # the candidate's time over that
    noise: float  # of the ratio

    @property
    def tuned(self) -> float:
        return self.default * self.ratio


def require_time(seconds: float | None) -> float:
    if seconds is None:
        raise RuntimeError("a time is lost in the noise. Is the GPU in other use?")
    return seconds


def fight(default: Sampler, candidate: Sampler) -> Duel:
    """The two take turns, and turns to go first, so that a drifting clock favours neither."""
    defaults: list[float] = []
    candidates: list[float] = []
    turns, deadline = [(default, defaults), (candidate, candidates)], time.monotonic() + _BUDGET_SECONDS
    while len(defaults) < (_MOST_ROUNDS if time.monotonic() < deadline else _LEAST_ROUNDS):
        for sample, samples in turns:
            samples.append(sample())
        turns.reverse()
    seconds, _ = (require_time(typical(samples)) for samples in (defaults, candidates))
    # A sample in a model may be near zero or below it, so the rounds are compared by difference, not by ratio.
    ratios = [1 + (ours - theirs) / seconds for ours, theirs in zip(candidates, defaults, strict=True)]
    lower, middle, upper = quantiles(ratios)
    return Duel(seconds, middle, max(upper - lower, _LEAST_NOISE))


def is_won(duels: Sequence[Duel]) -> bool:
    """The duels are those of all the cases that would share the entry."""
    return all(duel.ratio <= 1 for duel in duels) and any(duel.ratio < 1 - duel.noise for duel in duels)
