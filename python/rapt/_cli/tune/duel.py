"""Whether a choice is faster than the default by more than the noise."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import median, quantiles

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


def fight(default: Callable[[], float], candidate: Callable[[], float]) -> Duel:
    """The two take turns, and turns to go first, so that a drifting clock favours neither."""
    defaults: list[float] = []
    candidates: list[float] = []
    turns, deadline = [(default, defaults), (candidate, candidates)], time.monotonic() + _BUDGET_SECONDS
    while len(defaults) < (_MOST_ROUNDS if time.monotonic() < deadline else _LEAST_ROUNDS):
        for sample, samples in turns:
            samples.append(sample())
        turns.reverse()
    lower, middle, upper = quantiles(ours / theirs for ours, theirs in zip(candidates, defaults, strict=True))
    return Duel(median(defaults), middle, max(upper - lower, _LEAST_NOISE))


def is_won(duels: Sequence[Duel]) -> bool:
    """The duels are those of all the cases that would share the entry."""
    return all(duel.ratio <= 1 for duel in duels) and any(duel.ratio < 1 - duel.noise for duel in duels)
