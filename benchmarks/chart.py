"""Results as a picture: one panel of bars per workload."""

import math
from collections.abc import Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from benchmarks.results import Entry, Results, seconds
from benchmarks.tables import ACCURATE, duration
from benchmarks.workloads import Workload

COLUMNS = 3
OURS, CLOSE, ROUGH, UNFINISHED = "#d55e00", "#0072b2", "#9ecae1", "#dddddd"
LEGEND = {
    OURS: "jaxreg",
    CLOSE: f"peer, coefficient error at most {ACCURATE:g}",
    ROUGH: "peer, larger error",
    UNFINISHED: "peer, stopped at the time limit",
}


def draw(results: Results, workloads: Sequence[Workload], path: Path) -> None:
    rows = math.ceil(len(workloads) / COLUMNS)
    figure = Figure(figsize=(4.6 * COLUMNS, 2.5 * rows + 0.8), layout="constrained")
    figure.suptitle("Time to cross-validate a sweep of λ (shorter is better)")
    panels = [_bars(results.entries.get(workload.name, {})) for workload in workloads]
    for i, (workload, bars) in enumerate(zip(workloads, panels, strict=True)):
        ax = figure.add_subplot(rows, COLUMNS, i + 1)
        ax.set_title(workload.name, loc="left", fontweight="bold")
        row = panels[i - i % COLUMNS :][:COLUMNS]
        _panel(ax, bars, slots=max(1, *map(len, row)))
    handles = [Patch(color=colour, label=label) for colour, label in LEGEND.items()]
    figure.legend(handles=handles, loc="outside lower center", ncols=len(handles), frameon=False)
    figure.savefig(path, dpi=100)


def _bars(entries: dict[str, Entry]) -> list[tuple[float, str, str]]:
    """Seconds, library and colour: those that finished first, the fastest at the top."""
    finished, unfinished = [], []
    for library, entry in entries.items():
        if entry["status"] == "timeout":
            unfinished.append((entry["timeout_seconds"], library, UNFINISHED))
        elif entry["status"] == "ok":
            close = entry["error"] is not None and entry["error"] <= ACCURATE
            colour = OURS if library == "jaxreg" else CLOSE if close else ROUGH
            finished.append((seconds(entry), library, colour))
    return sorted(finished) + sorted(unfinished)


def _panel(ax: Axes, bars: list[tuple[float, str, str]], slots: int) -> None:
    for position, (length, _, colour) in enumerate(bars):
        label = f"over {length:g} s" if colour == UNFINISHED else duration(length)
        ax.bar_label(ax.barh(position, length, color=colour), [label], padding=3, fontsize=9)
    ax.set_yticks(range(len(bars)), [library for _, library, _ in bars], fontsize=9)
    ax.set(xticks=[], ylim=(slots - 0.5, -0.5), xmargin=0.3)
    ax.tick_params(length=0)
    ax.spines[["top", "right", "bottom"]].set_visible(False)
