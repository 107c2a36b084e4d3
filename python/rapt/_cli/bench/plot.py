"""Results as a picture: a panel per suite, a row per case, a mark per library."""

from pathlib import Path
from statistics import median

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from rapt._cli.bench.measure import Result

_INCHES_PER_CASE, _INCHES_PER_PANEL = 0.22, 1.0
_MEMORY_BOUND_FLOPS_PER_BYTE = 128
_MARKERS = "osD^vPX"


def save_plot(path: Path, title: str, suites: dict[str, list[Result]]) -> None:
    libraries = ["rapt", *dict.fromkeys(name for suite in suites.values() for row in suite for name in row.peers)]
    case_counts = [len(results) for results in suites.values()]
    with rc_context({"text.parse_math": False, "text.usetex": False, "font.size": 9}):
        height = _INCHES_PER_CASE * sum(case_counts) + _INCHES_PER_PANEL * (len(suites) + 0.5)
        figure = Figure(figsize=(9, height), layout="constrained")
        figure.suptitle(title)
        panels = figure.subplots(len(suites), squeeze=False, height_ratios=case_counts)[:, 0]
        for axes, (suite, results) in zip(panels, suites.items(), strict=True):
            axes.set_title(suite, loc="left", fontweight="bold")
            _draw_suite(axes, results, libraries)
        figure.savefig(path, dpi=130)


def _draw_suite(axes: Axes, results: list[Result], libraries: list[str]) -> None:
    """Shows bandwidth where most cases are bound by memory, and arithmetic elsewhere. Wrong results are hollow."""
    by_memory = median(result.case.flops / result.case.bytes for result in results) < _MEMORY_BOUND_FLOPS_PER_BYTE
    for number, library in enumerate(libraries):
        color, rates, rows, fills = f"C{number}", [], [], []
        for row, result in enumerate(results):
            timing = result.rapt if library == "rapt" else result.peers.get(library)
            if timing and timing.seconds:
                rates.append((result.case.bytes if by_memory else result.case.flops) / timing.seconds / 1e12)
                rows.append(row)
                fills.append(color if timing.is_right else "none")
        if rows:
            marker, depth = _MARKERS[number], 9 - number
            axes.scatter(rates, rows, label=library, marker=marker, facecolors=fills, edgecolors=color, zorder=depth)
    axes.set_yticks(range(len(results)), [result.case.name for result in results])
    axes.set_ylim(len(results) - 0.5, -0.5)
    axes.set_xlim(0, 1.05 * axes.get_xlim()[1])
    axes.set_xlabel("TB/s" if by_memory else "TFLOP/s")
    axes.grid(alpha=0.3)
    if axes.collections:
        axes.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=len(libraries), frameon=False, borderaxespad=0)
