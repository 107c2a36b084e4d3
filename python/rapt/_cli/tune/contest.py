"""Finds the winner, if there is one, for the cases that share a table's entry."""

from collections.abc import Callable
from dataclasses import dataclass, field
from statistics import geometric_mean

from rapt import _core
from rapt._cli.bench.case import Case
from rapt._cli.bench.timing import Method
from rapt._cli.tune import duel
from rapt._cli.tune.trial import Trial, WrongResultError

_FINALISTS = 3
_LEAST_PROMISE = 0.99  # a finalist's time over the default's, on its best case
_MOST_DOUBT = 1.05  # and on its worst


@dataclass
class Entrant:
    """A case, and what the contest has found out about it. Times are in seconds."""

    name: str
    case: Case
    survey: _core.Survey
    default: float = 0
    candidates: dict[str, float] = field(default_factory=dict)
    tuned: float | None = None


class Contest:
    def __init__(self, entrants: list[Entrant], method: Method, reject: Callable[[str], None]) -> None:
        self._entrants = entrants
        self._timers = [method.timer(entrant.case) for entrant in entrants]
        self._bucket = entrants[0].survey.bucket
        self._reject = reject

    def find_winner(self, announce: Callable[[str], None]) -> _core.Choice | None:
        """A quick time for every candidate, and then fresh ones for the best: the least of many is too good."""
        for entrant, timer in zip(self._entrants, self._timers, strict=True):
            entrant.default = entrant.candidates["default"] = Trial(timer, self._bucket, None).screen()
        choices = {str(choice): choice for entrant in self._entrants for choice in entrant.survey.candidates}
        promise = {}
        for name, choice in choices.items():
            announce(name)
            ratios = self._screen(choice)
            if ratios and min(ratios) < _LEAST_PROMISE and max(ratios) < _MOST_DOUBT:
                promise[name] = geometric_mean(ratios)
        finals = {name: self._fight(choices[name]) for name in sorted(promise, key=promise.__getitem__)[:_FINALISTS]}
        won = {name: geometric_mean(one.ratio for one in duels) for name, duels in finals.items() if duel.is_won(duels)}
        if not won:
            return None
        best = min(won, key=won.__getitem__)
        for entrant, result in zip(self._entrants, finals[best], strict=True):
            entrant.default, entrant.tuned = result.default, result.tuned
        return choices[best]

    def _screen(self, choice: _core.Choice) -> list[float]:
        """Its time over the default's on each case; none if it is wrong on one."""
        for entrant, timer in zip(self._entrants, self._timers, strict=True):
            try:
                entrant.candidates[str(choice)] = Trial(timer, self._bucket, choice).screen()
            except WrongResultError as error:
                self._reject(f"{entrant.name}: dropped {choice}: {error}")
                return []
        return [entrant.candidates[str(choice)] / entrant.default for entrant in self._entrants]

    def _fight(self, choice: _core.Choice) -> list[duel.Duel]:
        return [
            duel.fight(*(Trial(timer, self._bucket, own).sampler() for own in (None, choice))) for timer in self._timers
        ]
