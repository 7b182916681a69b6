"""What each column or term adds to η."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure, FigureBase

from jaxreg.holders import HasBest
from jaxreg.inputs.kernels import refuse_kernel
from jaxreg.plots import canvas
from jaxreg.plots.panels import Panel
from jaxreg.results import Fit
from jaxreg.uncertainty.effects import Effect, output_of
from jaxreg.uncertainty.results import StandardErrors

MOST_PANELS = 36
# In inches: a panel's width, its Axes' height, a row of dots, and the labels below the Axes.
WIDTH, HEIGHT, TICK, MARGIN = 4.2, 2.5, 0.16, 0.6
# A panel's axis spans at least this share of the widest effect's.
SLIGHT = 0.1


def effect(
    fit: Any, X: Any, name: Any, ax: Axes | None = None, *, output: Any = None, level: float = 0.95
) -> Axes:
    """One of `fit.contributions(X)`, against its columns' values in X.

    That is a curve for numbers, a dot for each level, a curve for each level with numbers, a map
    for two columns of numbers, and a histogram for more.

    Args:
        fit: A `Fit`, or a result that has one as `best`. From `StandardErrors`, the effect is
            centred over the training rows and has a band.
        name: The column or term.
        output: The class or target to draw, where there are several.
        level: That of the band.

    >>> import jaxreg
    >>> from jaxreg import plots
    >>> from matplotlib.figure import Figure
    >>> X, y = [[0], [1], [2], [3]], [1, 3, 2, 6]
    >>> fit = jaxreg.fit(X, y, terms=[jaxreg.Smooth(0)])
    >>> plots.effect(fit, X, 0, Figure().subplots()).get_xlabel()
    'x0'
    """
    canvas.check_axes(ax)
    model = _Model("fit", fit, output, level, centre=False)
    label = model.encoding.label_of("name", name)
    return Panel(model.effect(label), model.encoding.values(X), model.what).draw(canvas.axes(ax))


def effects(
    model: Any,
    X: Any,
    names: Sequence[Any] | None = None,
    figure: FigureBase | None = None,
    *,
    output: Any = None,
    level: float = 0.95,
) -> list[Axes]:
    """Every column and term as `effect` draws it, centred over the training rows, in a grid.

    Args:
        model: `StandardErrors`, for bands, or a `Fit` or a result that has one as `best`.
        names: The columns and terms to draw. By default all, if they are at most 36.
        figure: An empty one to draw on, at its own size. By default a new one that fits the grid.

    >>> import jaxreg
    >>> from jaxreg import plots
    >>> from matplotlib.figure import Figure
    >>> X, y = [[0, 1], [1, 0], [2, 2], [3, 1]], [1, 3, 2, 6]
    >>> [ax.get_xlabel() for ax in plots.effects(jaxreg.fit(X, y), X, figure=Figure())]
    ['x0', 'x1']
    """
    if figure is not None and not isinstance(figure, FigureBase):
        raise TypeError(f"figure must be a matplotlib Figure or None, not {type(figure).__name__}.")
    own = _Model("model", model, output, level, centre=True)
    if names is None:
        labels = list(own.encoding.by_label())
    else:
        names = [names] if np.ndim(np.asarray(names, object)) == 0 else names
        labels = [own.encoding.label_of("names", name) for name in names]
    if not 0 < len(labels) <= MOST_PANELS:
        raise ValueError(
            f"There are {len(labels):,} columns and terms to draw, and a picture has room for 1 to "
            f"{MOST_PANELS}. Pick some, as names=[...]."
        )
    values = own.encoding.values(X)
    panels = [Panel(own.effect(label), values, "contribution to η") for label in labels]
    across = min(len(panels), max(2, int(np.ceil(np.sqrt(len(panels))))) + (len(panels) == 3))
    rows = [panels[start : start + across] for start in range(0, len(panels), across)]
    heights = [max(HEIGHT, TICK * max(panel.ticks for panel in row)) for row in rows]
    if new := figure is None:
        from matplotlib import pyplot

        figure = pyplot.figure(layout="constrained")
    assert figure is not None
    grid = figure.add_gridspec(len(rows), across, height_ratios=heights, wspace=0.08)
    figure.suptitle(own.what[0].upper() + own.what[1:], usetex=False, wrap=True)
    axes = [panel.draw(figure.add_subplot(grid[k]), True) for k, panel in enumerate(panels)]
    _widen_slight(
        [(ax, panel.along) for ax, panel in zip(axes, panels, strict=True) if panel.along]
    )
    if new and isinstance(figure, Figure):
        above = (max(map(_above, axes[k : k + across])) for k in range(0, len(axes), across))
        figure.set_size_inches(WIDTH * across, sum(heights) + sum(above) + MARGIN * (len(rows) + 1))
    return axes


def _widen_slight(axes: list[tuple[Axes, Any]]) -> None:
    """An effect that has been shrunk to nothing must not fill its panel, as a large one does."""
    limits = [getattr(ax, f"get_{name}lim")() for ax, name in axes]
    least = SLIGHT * max((high - low for low, high in limits), default=0)
    for (ax, name), (low, high) in zip(axes, limits, strict=True):
        if high - low < least:
            ax.set(**{f"{name}lim": (low + high + np.array([-least, least])) / 2})


def _above(ax: Axes) -> float:
    """The height of its legend, in inches."""
    legend = ax.get_legend()
    return legend.get_window_extent().height / ax.figure.dpi if legend else 0


class _Model:
    """A fit, any errors of it, and the output that is drawn."""

    def __init__(self, name: str, given: Any, output: Any, level: float, centre: bool) -> None:
        self.errors = given if isinstance(given, StandardErrors) else None
        fit: Any = given.fit if self.errors else given.best if isinstance(given, HasBest) else given  # type: ignore[attr-defined]
        canvas.expect(name, fit, (Fit,), "A Sweep has one as sweep[i].")
        refuse_kernel("effect", fit._setup.kernel)
        self.fit, self.level, self.encoding = fit, level, fit._setup.as_table()
        self.centre = centre and fit._setup.feature_mean is not None
        self.output, self.kind, self.whose = output_of(fit, output)

    @property
    def what(self) -> str:
        words = "centred " * bool(self.centre or self.errors) + "contribution to η"
        if self.whose is not None:
            words += f", for {self.kind} {canvas.literal(self.whose)}"
        return f"{words} ({100 * self.level:g}% band)" if self.errors else words

    def effect(self, label: Any) -> Effect:
        if self.errors:
            return self.errors._effect(self.encoding, label, self.output, self.level)
        return Effect.of(self.fit, self.encoding, label, self.output, self.centre)
