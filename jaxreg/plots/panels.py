"""One effect on one Axes: dots for levels, curves for a number, and a map for two."""

import math
from dataclasses import dataclass
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes

from jaxreg.plots import canvas
from jaxreg.report import naming
from jaxreg.runtime.arrays import Host
from jaxreg.uncertainty.effects import Effect

MOST_LEVELS, MOST_LINES, MOST_POINTS, RESOLUTION = 30, 10, 2000, 200
# A surface is drawn on a square grid of this side, as far as this share of it from any row.
GRID, REACH = 60, 0.1
LEGEND_WIDTH = 48  # in letters


def _not_drawn(rows: Host, noun: str) -> str:
    count = int(rows.sum())
    return f"{naming.counted(count, noun)} {'is' if count == 1 else 'are'} not drawn"


@dataclass
class Panel:
    """An effect, the cleaned columns of X, and the words for the effect's own axis."""

    effect: Effect
    values: list[Any]
    what: str

    def __post_init__(self) -> None:
        columns, own = self.effect.encoding.columns, self.effect.columns
        self.levels = [j for j in own if columns[j].levels is not None]
        self.numbers = [j for j in own if j not in self.levels]
        self.banded = self.effect.root is not None

    @property
    def ticks(self) -> int:
        """How many rows of dots it may have."""
        widths = [self.effect.encoding.columns[j].width for j in self.levels]
        return 0 if self.numbers else min(math.prod(widths), MOST_LEVELS)

    def draw(self, ax: Axes, legend_above: bool = False) -> Axes:
        """Above the Axes a legend hides nothing, but needs a figure that makes room for it."""
        self._marks(ax)
        if (legend := ax.get_legend()) is None:
            return ax
        labels, options = ax.get_legend_handles_labels()[1], dict[str, Any]()
        if legend_above:
            across = int(np.clip(LEGEND_WIDTH // (max(map(len, labels)) + 6), 1, 4))
            options = {"loc": "lower right", "bbox_to_anchor": (1, 1), "ncols": across}
            options |= {"frameon": False, "borderaxespad": 0, "handlelength": 1.4}
        by = (self.numbers + self.levels)[1:2] if self._is_curves else []
        title = "".join(map(self._title, by)) or None
        with mpl.rc_context({"text.usetex": False}):
            legend.remove()
            ax.legend(fontsize="small", title=title, title_fontsize="small", **options)
        return ax

    @property
    def _is_curves(self) -> bool:
        term = self.effect.term
        single = len(self.numbers) == 1 and not self.effect.has_lists
        return single or (term is not None and term.by is not None)

    @property
    def along(self) -> str | None:
        """The axis that shows the effect, unless colours do."""
        if self._is_curves:
            return "y"
        return "x" if len(self.numbers) != 2 or self.effect.has_lists else None

    def _marks(self, ax: Axes) -> Axes:
        ax.ticklabel_format(scilimits=(-3, 4))  # Longer numbers would run into each other.
        if self._is_curves:
            self._curves(ax)
            return canvas.finish(ax, self._title(self.numbers[0]), self.what)
        if not self.numbers:
            self._dots(ax)
            return canvas.finish(ax, self.what, " and ".join(map(self._title, self.levels)))
        if self.effect.has_lists or len(self.numbers) > 2:
            self._spread(ax)
            return canvas.finish(
                ax, self.what, f"{canvas.literal(self.effect.label, 28)}: count of rows"
            )
        (self._surface if self.effect.term else self._points)(ax)
        return canvas.finish(ax, *map(self._title, self.numbers))

    def _title(self, j: int) -> str:
        return canvas.literal(self.effect.title(j), 48 // len(self.levels or [j]))

    def _level(self, j: int, code: int) -> str:
        levels = self.effect.encoding.columns[j].levels or ()
        width = 28 if len(self.levels) == 1 else 18
        return canvas.literal(levels[code] if code < len(levels) else "(missing)", width)

    def _at(self, values: dict[int, Any]) -> Host:
        """A number that is given alone is no gap."""
        for j in (j for j in self.numbers if not isinstance(values[j], tuple)):
            values = values | {j: (values[j], np.zeros(len(values[j]), bool))}
        return canvas.drawable(self.effect.at(values))

    def _of_rows(self, rows: Host) -> Host:
        numbers = {j: tuple(part[rows] for part in self.values[j]) for j in self.numbers}
        return self._at(numbers | {j: self.values[j][rows] for j in self.levels})

    def _some(self, ax: Axes, rows: Host) -> Host:
        if len(rows) > MOST_POINTS:
            canvas.note(ax, f"{MOST_POINTS:,} of {len(rows):,} rows")
        return rows[canvas.spaced(len(rows), MOST_POINTS)]

    def _near(self, ax: Axes) -> Host:
        """Which rows are drawn: those with no far value, nor a gap in a smooth's column."""
        margins = self.effect.term.margins if self.effect.term else []
        gaps = np.any([self.values[j][1] for j in self.numbers[: len(margins) or 1]], axis=0)
        far = np.zeros(len(gaps), bool)
        for margin in margins:
            far |= np.isin(self.values[margin.column][0], margin.far)
        if (far | gaps).all():
            return np.ones(len(gaps), bool)
        if far.any():
            canvas.note(ax, _not_drawn(far, "far row"))
        if gaps.any() and len(self.effect.columns) > 1:
            canvas.note(ax, _not_drawn(gaps, "incomplete row"))
        return ~(far | gaps)

    def _spread(self, ax: Axes) -> None:
        """Too many numbers for an axis each, so how the effect is spread over the rows."""
        heights = self._of_rows(self._some(ax, np.arange(len(self.values[self.numbers[0]][0]))))
        ax.hist(heights[0][np.isfinite(heights[0])], 30, alpha=0.7)
        if self.banded:
            canvas.note(ax, f"a typical band is ± {np.nanmedian(heights[2] - heights[0]):.2g}")

    def _dots(self, ax: Axes) -> None:
        """The levels in X. Of many, those at both extremes, by their size."""
        codes = np.unique([self.values[j] for j in self.levels], axis=1)
        codes = codes[:, (codes >= 0).all(axis=0)]
        heights, low, high = self._at(dict(zip(self.levels, codes, strict=True)))
        shown = np.arange(len(heights))
        if len(shown) > MOST_LEVELS:
            shown = heights.argsort()[::-1][np.r_[: MOST_LEVELS // 2, -MOST_LEVELS // 2 : 0]]
        label = f"the highest and lowest of {len(heights):,}" if len(shown) < len(heights) else None
        (line,) = ax.plot(heights[shown], rows := np.arange(len(shown)), "o", label=label)
        if self.banded:
            ax.hlines(rows, low[shown], high[shown], line.get_color(), alpha=0.5, linewidth=2)
        ticks = [", ".join(map(self._level, self.levels, codes[:, k])) for k in shown]
        ax.set_yticks(rows, ticks, usetex=False, fontsize="small")
        ax.set_ylim(max(len(shown), 1) - 0.5, -0.5)
        ax.locator_params(axis="x", nbins=5)
        ax.axvline(0, color="black", linewidth=0.6)

    def _lines(self, ax: Axes) -> list[tuple[str | None, dict[int, Any]]]:
        """Each curve's label and other column: the commonest levels, or a few of the numbers."""
        for k in self.numbers[1:]:
            some = np.unique(np.quantile(self.values[k][0], [0.1, 0.5, 0.9], method="nearest"))
            some = some if len(some) > 1 else np.unique(np.quantile(self.values[k][0], [0, 1]))
            return [(f"{value:.4g}", {k: value}) for value in some]
        for k in self.levels:
            counts = np.bincount(self.values[k][self.values[k] >= 0])
            if (seen := np.count_nonzero(counts)) > MOST_LINES:
                canvas.note(ax, f"the commonest {MOST_LINES} of {seen:,}")
            codes = np.sort(np.argsort(-counts, kind="stable")[: min(MOST_LINES, seen)])
            return [(self._level(k, code), {k: code}) for code in codes]
        return [(None, {})]

    def _curves(self, ax: Axes) -> None:
        """Over the range in X, with the rows along the floor."""
        j = self.numbers[0]
        seen = self.values[j][0][self._near(ax)]
        side = np.linspace(float(seen.min()), float(seen.max()), RESOLUTION)
        for label, other in self._lines(ax):
            same = {k: np.full(RESOLUTION, value) for k, value in other.items()}
            curve, low, high = self._at({j: side} | same)
            colour = ax.plot(side, curve, label=label)[0].get_color()
            if self.banded:
                ax.fill_between(side, low, high, color=colour, alpha=0.2, linewidth=0)
            if not other and (column := self.effect.encoding.columns[j]).gaps:
                height, low, high = self._at({j: (np.array([column.mean]), np.ones(1, bool))})[:, 0]
                label = "(missing)" + f" ± {high - height:.2g}" * self.banded
                ax.axhline(height, color=colour, linestyle=":", label=label)
        rug, floor = seen[canvas.spaced(len(seen), MOST_POINTS)], ax.get_xaxis_transform()
        ax.plot(rug, np.full(len(rug), 0.02), "|", color=canvas.GREY, alpha=0.5, transform=floor)

    def _points(self, ax: Axes) -> None:
        rows = self._some(ax, np.arange(len(self.values[self.numbers[0]][0])))
        (x, y), heights = (self.values[j][0][rows] for j in self.numbers), self._of_rows(rows)
        points = ax.scatter(x, y, 12, heights[0], cmap="YlGnBu", edgecolors="0.4", linewidths=0.3)
        ax.figure.colorbar(points, ax=ax).set_label(self.what, usetex=False)
        if self.banded:
            canvas.note(ax, f"a typical band is ± {np.nanmedian(heights[2] - heights[0]):.2g}")

    def _surface(self, ax: Axes) -> None:
        """In colour wherever a row is near, with contours of how far the band reaches."""
        from scipy.ndimage import distance_transform_edt

        rows = self._near(ax)
        seen = [self.values[j][0][rows].astype(float) for j in self.numbers]
        counts, *edges = np.histogram2d(*seen, GRID)  # type: ignore[call-overload]
        x, y = np.meshgrid(*(np.linspace(own[0], own[-1], GRID) for own in edges), indexing="ij")
        found = self._at(dict(zip(self.numbers, (x.ravel(), y.ravel()), strict=True)))
        found = found.reshape(3, GRID, GRID)
        found[:, distance_transform_edt(counts == 0) > REACH * GRID] = np.nan
        colours = ax.contourf(x, y, found[0], 12, cmap="YlGnBu")
        ax.figure.colorbar(colours, ax=ax).set_label(self.what, usetex=False)
        some = canvas.spaced(len(seen[0]), MOST_POINTS)
        ax.plot(seen[0][some], seen[1][some], ".", color="0.3", markersize=1, alpha=0.4)
        reach = found[2] - found[0]
        if self.banded and np.isfinite(reach).any() and np.nanmax(reach) > np.nanmin(reach):
            steps = np.unique([float(f"{own:.2g}") for own in np.nanquantile(reach, [0.35, 0.8])])
            styles = ["-", "--"][: len(steps)]
            ax.contour(x, y, reach, steps, colors="tab:red", linewidths=1, linestyles=styles)
            for step, style in zip(steps, styles, strict=True):
                ax.plot([], [], style, color="tab:red", linewidth=1, label=f"band ± {step:g}")
