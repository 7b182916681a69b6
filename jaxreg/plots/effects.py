"""What one column or term adds to η."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from jaxreg.inputs.kernels import refuse_kernel
from jaxreg.inputs.tables.columns import Column
from jaxreg.inputs.tables.encoding import Encoding
from jaxreg.plots import canvas
from jaxreg.report import naming
from jaxreg.results import Fit, HasBest
from jaxreg.runtime.arrays import Host

MOST_LEVELS, MOST_LINES, MOST_POINTS, RESOLUTION = 30, 10, 2000, 200


def effect(fit: Any, X: Any, name: Any, ax: Axes | None = None, *, output: Any = None) -> Axes:
    """One of `fit.contributions(X)`, against its columns' values in X.

    That is a curve for numbers, a dot for each level, a line for each level of an interaction with
    numbers, and coloured points for two columns of numbers.

    Args:
        fit: A `Fit`, or a result that has one as `best`.
        name: The column or term.
        output: The class or target to draw, where there are several.

    >>> import jaxreg
    >>> from jaxreg import plots
    >>> from matplotlib.figure import Figure
    >>> X, y = [[0], [1], [2], [3]], [1, 3, 2, 6]
    >>> fit = jaxreg.fit(X, y, terms=[jaxreg.Smooth(0)])
    >>> plots.effect(fit, X, 0, Figure().subplots()).get_xlabel()
    'x0'
    """
    fit = fit.best if isinstance(fit, HasBest) else fit  # type: ignore[attr-defined]
    canvas.expect("fit", fit, (Fit,), "A Sweep has one as sweep[i].")
    canvas.check_axes(ax)
    setup = fit._setup
    refuse_kernel("effect", setup.kernel)
    names = setup.feature_names or range(len(fit.coef))
    plain = [Column(own, None, False, None) for own in names]
    encoding = setup.encoding or Encoding(plain, [], setup.feature_names is not None)
    label = encoding.label_of("name", name)
    places = next(part.columns for part in encoding.parts if part.label == label)
    if len(places) > 2:
        raise ValueError(f"{label!r} has {len(places)} columns, and a picture has room for two.")
    coef, what = _coefficients(fit, output)
    view = _View(encoding, label, coef[encoding.by_label()[label]], encoding.values(X))
    levels = [j for j in places if encoding.columns[j].levels is not None]
    numbers = [j for j in places if j not in levels]
    ax = canvas.axes(ax)
    ax.ticklabel_format(scilimits=(-3, 4))  # Longer numbers would run into each other.
    if not numbers:
        return canvas.finish(_dots(ax, view, levels), what, " and ".join(map(view.title, levels)))
    if len(numbers) == 2:
        _points(ax, view, numbers, what)
        return canvas.finish(ax, *map(view.title, numbers))
    _curves(ax, view, numbers[0], levels)
    return canvas.finish(ax, view.title(numbers[0]), what)


def _coefficients(fit: Fit, output: Any) -> tuple[Host, str]:
    kind, coef = naming.output_kind(fit._setup), fit.coef.reshape(len(fit.coef), -1)
    if output is None and coef.shape[1] == 1:
        classes = None if fit._setup.many else fit.classes
        whose = "" if classes is None else f", for class {canvas.literal(classes[1])}"
        return coef[:, 0], f"contribution to η{whose}"
    if kind is None:
        raise ValueError("output picks a softmax class or a target, but this fit has neither.")
    labels = naming.outputs(fit._setup, coef.shape[1])
    place = canvas.find("output", output, labels, by_position=kind == "target")
    return coef[:, place], f"contribution to η, for {kind} {canvas.literal(labels[place])}"


class _View:
    """One label's part of a model, and the cleaned columns of X."""

    def __init__(self, encoding: Encoding, label: Any, coef: Host, values: list[Any]) -> None:
        self.encoding, self.coef, self.values = encoding, coef, values
        self.parts = [part for part in encoding.parts if part.label == label]

    def at(self, values: Any) -> Host:
        """The contribution, for some columns by their numbers."""
        total, start = np.zeros(1), 0
        for part in self.parts:
            entries, places = part.make(values)
            total, start = (
                total + (entries * self.coef[start + places]).sum(axis=1),
                start + part.width,
            )
        return total

    def title(self, j: int) -> str:
        name = self.encoding.columns[j].name
        return canvas.literal(name if self.encoding.named else f"x{name}", 48)

    def level(self, j: int, code: int) -> str:
        return canvas.literal([*(self.encoding.columns[j].levels or ()), "(missing)"][code])


def _dots(ax: Axes, view: _View, levels: list[int]) -> Axes:
    """The levels in X. Of many, those at both extremes, by their size."""
    codes = np.unique([view.values[j] for j in levels], axis=1)
    codes = codes[:, (codes >= 0).all(axis=0)]
    heights = view.at(dict(zip(levels, codes, strict=True)))
    shown = np.arange(len(heights))
    if len(shown) > MOST_LEVELS:
        shown = heights.argsort()[::-1][np.r_[: MOST_LEVELS // 2, -MOST_LEVELS // 2 : 0]]
    label = f"the highest and lowest of {len(heights):,}" if len(shown) < len(heights) else None
    ax.plot(heights[shown], np.arange(len(shown)), "o", label=label)
    ticks = [", ".join(map(view.level, levels, codes[:, k])) for k in shown]
    ax.set_yticks(range(len(shown)), ticks, usetex=False, fontsize="small")
    ax.set_ylim(len(shown) - 0.5, -0.5)
    ax.axvline(0, color="black", linewidth=0.6)
    return ax


def _curves(ax: Axes, view: _View, j: int, levels: list[int]) -> None:
    """Over the range in X, for each of the commonest levels, with the rows along the floor."""
    x, gaps = view.values[j]
    seen = x[~gaps] if not gaps.all() else x
    far = [value for term in view.encoding.terms if term.columns == [j] for value in term.far]
    if not levels and 0 < np.count_nonzero(near := ~np.isin(seen, far)) < len(seen):
        ax.plot([], [], " ", label=f"{np.count_nonzero(~near):,} far rows are not drawn")
        seen = seen[near]
    side, none = np.linspace(seen.min(), seen.max(), RESOLUTION), np.zeros(RESOLUTION, bool)
    for k in levels:
        counts = np.bincount(view.values[k][view.values[k] >= 0])
        seen_levels = np.count_nonzero(counts)
        if seen_levels > MOST_LINES:
            ax.plot([], [], " ", label=f"the commonest {MOST_LINES} of {seen_levels:,}")
        for code in np.sort(np.argsort(-counts, kind="stable")[: min(MOST_LINES, seen_levels)]):
            curve = view.at({j: (side, none), k: np.full(RESOLUTION, code)})
            ax.plot(side, canvas.drawable(curve), label=view.level(k, code))
    if not levels:
        (line,) = ax.plot(side, canvas.drawable(view.at({j: (side, none)})))
        if (column := view.encoding.columns[j]).gaps:
            height = view.at({j: (np.array([column.mean]), ~none[:1])})[0]
            ax.axhline(height, color=line.get_color(), linestyle=":", label="(missing)")
    rug = seen[canvas.spaced(len(seen), MOST_POINTS)]
    floor = ax.get_xaxis_transform()
    ax.plot(rug, np.full(len(rug), 0.02), "|", color=canvas.GREY, alpha=0.5, transform=floor)


def _points(ax: Axes, view: _View, numbers: list[int], what: str) -> None:
    rows = canvas.spaced(len(view.values[numbers[0]][0]), MOST_POINTS)
    values = {j: tuple(part[rows] for part in view.values[j]) for j in numbers}
    x, y = (values[j][0] for j in numbers)
    points = ax.scatter(
        x, y, 12, canvas.drawable(view.at(values)), cmap="YlGnBu", edgecolors="0.4", linewidths=0.3
    )
    ax.figure.colorbar(points, ax=ax).set_label(what, usetex=False)
