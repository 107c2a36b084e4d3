"""A sweep from start to end: the progress bar, the table, the report and the exit status."""

from pathlib import Path

import rapt
from rapt import _core
from rapt._cli.bench import table
from rapt._cli.bench.case import Case
from rapt._cli.bench.timing import Method
from rapt._cli.tune import trial
from rapt._cli.tune.contest import Contest, Entrant
from rapt._cli.usage import INTERRUPTED

_CASE_FAILURES = (TypeError, ValueError, RuntimeError)  # a shape that is refused or too large, or too much noise


class Sweep:
    def __init__(self, method: Method, out: Path, is_verbose: bool) -> None:
        self._method = method
        self._out = out
        self._is_verbose = is_verbose
        self._bar = table.new_progress_bar()
        self._task = self._bar.add_task("")
        self._report = table.new_table(f"times {method.name}", "case", "before us", "after us", "speed-up")
        self._report.add_column("choice")
        self._winners = 0
        self._status = 0

    def run(self, cases: list[tuple[str, Case]]) -> int:
        """Takes (suite, case) pairs. The status is 0 if every case ran, and every candidate was right."""
        rapt.load_tuning(None)  # RAPT_TUNING must not change the default
        self._bar.update(self._task, total=len(cases))
        try:
            with self._bar:
                for entrants in self._group_by_bucket(cases):
                    self._tune(entrants)
                    self._bar.advance(self._task, len(entrants))
        except KeyboardInterrupt:
            self._status = INTERRUPTED
        finally:
            rapt.load_tuning(None)
            table.show(self._report)
        table.show(f"wrote {self._winners} {'entry' if self._winners == 1 else 'entries'} to {self._out}")
        return self._status

    def _group_by_bucket(self, cases: list[tuple[str, Case]]) -> list[list[Entrant]]:
        groups: dict[str, list[Entrant]] = {}
        for suite, case in cases:
            name = f"{suite} {case.name}"
            self._announce(f"{name}: listing candidates")
            try:
                survey = trial.survey(case, self._method.device)
            except _CASE_FAILURES as error:
                self._give_up(name, error)
            else:
                groups.setdefault(str(survey.bucket), []).append(Entrant(name, case, survey))
        return list(groups.values())

    def _tune(self, entrants: list[Entrant]) -> None:
        names = " and ".join(entrant.name for entrant in entrants)
        try:
            contest = Contest(entrants, self._method, self._warn)
            winner = contest.find_winner(lambda choice: self._announce(f"{names}: {choice}"))
        except _CASE_FAILURES as error:
            return self._give_up(names, error)
        times = [
            (f"{one.name}, {self._method.name}", one.default * 1e6, (one.tuned or one.default) * 1e6)
            for one in entrants
        ]
        # At once, so that a sweep that is cut short keeps it.
        _core.add_to_table(self._out, entrants[0].survey.bucket, winner, times)
        self._winners += winner is not None
        for entrant in entrants:
            self._report.add_row(entrant.name, *_cells(entrant.default, entrant.tuned), str(winner or "default"))
            if self._is_verbose:
                _show_candidates(entrant, self._method)

    def _give_up(self, name: str, error: Exception) -> None:
        self._warn(f"cannot tune {name}: {error}".splitlines()[0])

    def _announce(self, text: str) -> None:
        self._bar.update(self._task, description=text, refresh=True)

    def _warn(self, message: str) -> None:
        self._bar.console.print(message, soft_wrap=True)
        self._status = 1


def _cells(before: float, after: float | None) -> tuple[str, str, str]:
    after = after or before
    return f"{before * 1e6:.1f}", f"{after * 1e6:.1f}", f"{before / after:.2f}x"


def _show_candidates(entrant: Entrant, method: Method) -> None:
    table.show(f"{entrant.name}, by default on {entrant.survey.launch}")
    rows = table.new_table(f"times {method.name}", "candidate", "us", "speed-up")
    for name, seconds in sorted(entrant.candidates.items(), key=lambda item: item[1]):
        rows.add_row(name, f"{seconds * 1e6:.2f}", f"{entrant.candidates['default'] / seconds:.3f}x")
    table.show(rows)
    table.show("")
