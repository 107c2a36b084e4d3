"""A timeline as a picture: a row per SM, a colour per kind of item."""

from pathlib import Path

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from rapt._cli.trace.timeline import Timeline
from rapt._trace import EVENT_NAMES

# Two shades for each kind, which a row's items take in turn: outlines would hide the short ones.
_SHADES = [("#e8871e", "#f3ad5f"), ("#2f74b5", "#6aa2d4"), ("#26203a", "#26203a")]
_STYLE = {"text.parse_math": False, "text.usetex": False, "font.size": 10, "axes.edgecolor": "0.6"}

# In pixels. Rows take a whole number of them, or they would look uneven.
_DPI, _WIDTH, _ROWS_HEIGHT, _TALLEST_ROW = 150, 1600, 800, 60
_LEFT, _RIGHT, _TOP, _BOTTOM = 100, 30, 110, 85


def save_plot(path: Path, title: str, timeline: Timeline) -> None:
    row_pixels = min(max(_ROWS_HEIGHT // timeline.device_units, 3), _TALLEST_ROW)
    height = _TOP + timeline.device_units * row_pixels + _BOTTOM
    with rc_context(_STYLE):  # type: ignore[arg-type]  # the keys are literals
        figure = Figure(figsize=(_WIDTH / _DPI, height / _DPI), dpi=_DPI)
        figure.subplots_adjust(_LEFT / _WIDTH, _BOTTOM / height, 1 - _RIGHT / _WIDTH, 1 - _TOP / height)
        axes = figure.subplots()
        _draw_rows(axes, timeline, bar_height=(row_pixels - max(row_pixels // 8, 1)) / row_pixels)
        axes.set_title(title, loc="left", fontweight="bold", pad=26)
        axes.annotate(timeline.summary(), (0, 1), (0, 9), "axes fraction", "offset points", color="0.3")
        events = sorted({span.event for spans in timeline.rows for span in spans})
        keys = [Patch(color=_SHADES[event][0], label=EVENT_NAMES[event]) for event in events]
        axes.legend(handles=keys, loc="lower right", bbox_to_anchor=(1, 1), ncols=3, frameon=False, borderaxespad=0)
        figure.savefig(path, dpi=_DPI)


def _draw_rows(axes: Axes, timeline: Timeline, bar_height: float) -> None:
    for row, spans in enumerate(timeline.rows):
        bars = [(span.begin, span.end - span.begin) for span in spans]
        colors = [_SHADES[span.event][turn % 2] for turn, span in enumerate(spans)]
        axes.broken_barh(bars, (row - 0.5, bar_height), facecolors=colors, linewidth=0, antialiased=False)
    axes.set(xlim=(0, 1.01 * timeline.duration), ylim=(timeline.device_units - 0.5, -0.5))
    axes.set(xlabel="microseconds", ylabel=f"{timeline.unit}s")
    axes.yaxis.set_major_locator(MaxNLocator(steps=[1, 2, 5, 10], integer=True, min_n_ticks=1))
    axes.ticklabel_format(axis="x", style="plain")
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_axisbelow(True)
    axes.grid(axis="x", color="0.9")
