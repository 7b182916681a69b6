"""The docs' pictures of stored results."""

import math

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from benchmarks.report import ACCURATE, Row, duration, is_accurate

COLUMNS = 3
OURS, CLOSE, ROUGH, UNFINISHED = "#d55e00", "#0072b2", "#9ecae1", "#dddddd"
LEGEND = {
    OURS: "jaxreg",
    CLOSE: f"peer, coefficient error at most {ACCURATE:g}",
    ROUGH: "peer, larger error",
    UNFINISHED: "peer, stopped at the time limit",
}


def draw_times(rows: list[Row]) -> Figure:
    height = math.ceil(len(rows) / COLUMNS)
    figure = Figure(figsize=(4.6 * COLUMNS, 2.5 * height + 0.8), layout="constrained")
    figure.suptitle("Time to cross-validate a sweep of λ (shorter is better)")
    panels = [_bars(row) for row in rows]
    for i, (row, bars) in enumerate(zip(rows, panels, strict=True)):
        ax = figure.add_subplot(height, COLUMNS, i + 1)
        ax.set_title(row.case.name, loc="left", fontweight="bold")
        _panel(ax, bars, slots=max(map(len, panels[i - i % COLUMNS :][:COLUMNS])))
    handles = [Patch(color=colour, label=label) for colour, label in LEGEND.items()]
    figure.legend(handles=handles, loc="outside lower center", ncols=len(handles), frameon=False)
    return figure


def _bars(row: Row) -> list[tuple[float, str, str]]:
    """Seconds, contender and colour: those that finished first, the fastest at the top."""
    finished = [
        (x["seconds"], name, OURS if x is row.ours else CLOSE if is_accurate({}, x) else ROUGH)
        for name, x in row.done.items()
    ]
    late = [(x["timeout"], name, UNFINISHED) for name, x in row.stored.items() if "timeout" in x]
    return sorted(finished) + sorted(late)


def _panel(ax: Axes, bars: list[tuple[float, str, str]], slots: int) -> None:
    for position, (length, _, colour) in enumerate(bars):
        label = f"over {length:g} s" if colour == UNFINISHED else duration(length)
        ax.bar_label(ax.barh(position, length, color=colour), [label], padding=3, fontsize=9)
    ax.set_yticks(range(len(bars)), [library for _, library, _ in bars], fontsize=9)
    ax.set(xticks=[], ylim=(slots - 0.5, -0.5), xmargin=0.3)
    ax.tick_params(length=0)
    ax.spines[["top", "right", "bottom"]].set_visible(False)


def draw_spectra(rows: list[Row]) -> Figure:
    figure = Figure(figsize=(7, 3), layout="constrained")
    ax = figure.add_subplot(xlabel="wavelength (nm)", ylabel="coefficient")
    for row in rows:
        label, coef = row.case.name.replace("-", " "), row.ours["coef"]
        ax.plot(np.linspace(900, 1700, len(coef)), coef, label=label, linewidth=1.2)
    ax.legend(frameon=False)
    return figure
