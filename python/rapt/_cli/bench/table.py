"""Results on the terminal."""

import sys
from functools import partial
from statistics import geometric_mean

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from rich.table import Table

from rapt._cli.bench.measure import Result, Timing

# Brackets and colons are shown as they are.
PlainConsole = partial(Console, markup=False, emoji=False, highlight=False)


def show(part: Table | str) -> None:
    """At the width that it needs: fitting a table to the terminal, or to a pipe's 80 columns, would split figures."""
    PlainConsole(width=1000).print(part)


def new_progress_bar() -> Progress:
    """It is drawn only when refreshed: a thread that did so would take the interpreter from the calls being timed."""
    console = PlainConsole(stderr=True)
    columns = BarColumn(20), MofNCompleteColumn(), TextColumn("{task.description}", markup=False)
    return Progress(
        *columns,
        console=console,
        auto_refresh=False,
        transient=True,
        redirect_stdout=sys.stdout.isatty(),
        disable=not console.is_terminal,
    )


def new_table(title: str, label: str, *figures: str) -> Table:
    table = Table(title=title, box=box.SIMPLE_HEAD, title_justify="left", show_edge=False, padding=(0, 0, 0, 1))
    table.add_column(label)
    for heading in figures:
        table.add_column(heading, justify="right")
    return table


def print_suite(title: str, results: list[Result]) -> None:
    peers = list(dict.fromkeys(name for result in results for name in result.peers))
    table = new_table(title, "case", "us", "TB/s", "TFLOP/s", "error", *peers)
    for result in results:
        table.add_row(result.case.name, *_cells(result, peers), style=None if result.is_right else "red")
    show(table)
    if leads := [lead for result in results if (lead := _lead(result))]:
        show(f"Best peer's time over Rapt's: geometric mean {geometric_mean(leads):.2f}x, lowest {min(leads):.2f}x")
    if any(timing and not timing.seconds for result in results for timing in (result.rapt, *result.peers.values())):
        show("? A time is lost in the noise, so that case is left out of the mean. Is the GPU in other use?")
    if not all(peer.is_right for result in results for peer in result.peers.values()):
        show("* That peer's error is above the tolerance that Rapt is held to.")
    show("")


def _lead(result: Result) -> float | None:
    ours, theirs = result.rapt and result.rapt.seconds, [peer.seconds or 0 for peer in result.peers.values()]
    return min(theirs) / ours if ours and result.is_right and theirs and all(theirs) else None


def _cells(result: Result, peers: list[str]) -> list[str]:
    if (ours := result.rapt) is None:
        return ["", "", "", "FAILED"]
    amounts = (result.case.bytes, result.case.flops)
    return [
        f"{ours.seconds * 1e6:.1f}" if ours.seconds else "?",
        *(f"{amount / ours.seconds / 1e12:.3g}" if ours.seconds else "" for amount in amounts),
        f"{ours.error:.0e}" + ("" if ours.is_right else " WRONG"),
        *(_ratio(result.peers[name], ours) if name in result.peers else "" for name in peers),
    ]


def _ratio(peer: Timing, ours: Timing) -> str:
    ratio = f"{peer.seconds / ours.seconds:.2f}x" if peer.seconds and ours.seconds else "?"
    return ("" if peer.is_right else "*") + ratio
