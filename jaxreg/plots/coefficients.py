"""The coefficient paths."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from jaxreg.inputs.options import flag
from jaxreg.plots import canvas
from jaxreg.report import naming
from jaxreg.results import Factored, Sweep
from jaxreg.runtime.arrays import Host
from jaxreg.runtime.sizes import at_a_time, slices

MOST_NAMED = 7  # matplotlib's eighth colour is grey, like the unnamed
MOST_LINES = 150
# The multiplications that a picture may spend on expanding a factored sweep.
MOST_WORK = 1e10


def paths(
    sweep: Sweep,
    ax: Axes | None = None,
    *,
    features: Any = None,
    output: Any = None,
    per_sd: bool = False,
) -> Axes:
    """Each coefficient against λ. The largest are named and the rest are grey.

    With `standardize`, the largest are those with the most effect per standard deviation.

    Args:
        features: The features to name instead, by column name or position.
        output: The class or target to draw. Otherwise, where there are several, each feature's
            line is the root mean square of its coefficients.
        per_sd: Whether to draw that effect, in place of the coefficient in X's units.

    >>> import jaxreg
    >>> from jaxreg import plots
    >>> from matplotlib.figure import Figure
    >>> sweep = jaxreg.sweep([[0], [1], [2], [3]], [1, 3, 2, 6], lams=[0, 2, 9])
    >>> plots.paths(sweep, Figure().subplots()).lines[0].get_ydata().round(6)
    array([1.4, 1. , 0.5])
    """
    canvas.expect("sweep", sweep, (Sweep,), "A CrossValidation has one as .sweep, if it refitted.")
    canvas.check_axes(ax)
    setup, order = sweep._setup, canvas.rising(sweep.lams)
    named = None if features is None else _places(sweep, features)
    lams, converged = sweep.lams[order], sweep.converged.reshape(len(sweep), -1)[order]
    chosen, title = _outputs(sweep, output)
    if setup.many:
        converged = converged[:, chosen]
    values = canvas.drawable(_values(sweep, order, chosen))
    if flag("per_sd", per_sd) and setup.feature_std is None:
        raise ValueError("per_sd needs a sweep that was fitted with standardize=True.")

    # A fit that did not converge can be huge, and must decide neither the names nor the view.
    sound = converged.all(axis=1)
    trusted = values[sound] if sound.any() else values
    sizes = np.fmax.reduce(np.abs(trusted), axis=0)
    values[np.fmax.reduce(np.abs(values), axis=1) > 2 * np.fmax.reduce(sizes)] = np.nan
    if named is None:
        named = np.argsort(-naming.effects(setup, sizes), kind="stable")[:MOST_NAMED]
    if per_sd:
        values, title = naming.effects(setup, values), f"{title}, per standard deviation"

    ax, new = canvas.axes(ax), ax is None
    for j in named:
        label = canvas.literal(naming.feature(setup, j))
        ax.plot(lams, values[:, j], label=label, zorder=3, **canvas.dots(len(lams)))
    _background(ax, lams, np.delete(values, named, axis=1))
    ax.axhline(0, color="black", linewidth=0.6)
    canvas.mark_unconverged(ax, lams, converged)
    canvas.lam_axis(ax, lams)
    # Every path ends near zero, which leaves the far corner on the right free.
    corner = "upper right" if sum(ax.get_ylim()) > 0 else "lower right"
    return canvas.finish(ax, "λ", title, canvas.BESIDE if new else corner)


def _places(sweep: Sweep, features: Any) -> Host:
    setup = sweep._setup
    count = len(setup.penalty_factor)
    labels = setup.feature_names or [naming.feature(setup, j) for j in range(count)]
    wanted = [features] if np.isscalar(features) else features
    return np.array([canvas.find("features", name, labels) for name in wanted], int)


def _outputs(sweep: Sweep, output: Any) -> tuple[Host, str]:
    """The classes or targets that the lines stand for, and the words for that."""
    kind, count = naming.output_kind(sweep._setup), sweep.intercept[0].size
    if output is not None:
        if kind is None:
            raise ValueError(
                "output picks a softmax class or a target, but this sweep has neither."
            )
        labels = naming.outputs(sweep._setup, count)
        place = canvas.find("output", output, labels, by_position=kind == "target")
        return np.array([place]), f"coefficient for {kind} {canvas.literal(labels[place])}"
    if kind is None or count == 1:
        return np.zeros(1, int), "coefficient"
    most = count
    if isinstance(sweep._coef, Factored):
        features, axes = sweep._coef.basis.shape
        # Writing a coefficient out and reading it back costs about as much as 50 multiplications.
        most = max(int(MOST_WORK / (len(sweep) * features * (axes + 50))), 16)
    share = f"{most:,} of " * (most < count) + naming.counted(count, kind)
    return canvas.spaced(count, most), f"RMS coefficient over {share}"


def _values(sweep: Sweep, order: Host, chosen: Host) -> Host:
    """(λ, features), formed in blocks: all of a factored sweep may not fit in memory."""
    stored, features = sweep._coef, len(sweep._setup.penalty_factor)

    def block(i: int, outputs: Host) -> Host:
        if isinstance(stored, Factored):
            some = stored._replace(coords=stored.coords[:, outputs])
            return some._replace(dtype="float64").at(sweep.lams[i])
        return stored[i].reshape(features, -1)[:, outputs].astype(float)

    if len(chosen) == 1:
        return np.array([block(i, chosen)[:, 0] for i in order])
    squares = np.zeros((len(order), features))
    for row, i in zip(squares, order, strict=True):
        for some in slices(len(chosen), at_a_time(features)):
            coef = block(i, chosen[some])
            row += np.einsum("jt,jt->j", coef, coef)
    return np.sqrt(squares / len(chosen))


def _background(ax: Axes, lams: Host, rest: Host) -> None:
    """The unnamed features: as one broken line if they are few, or else as two bands."""
    count = rest.shape[1]
    label = naming.counted(count, "other")
    if count > MOST_LINES and len(lams) > 1:
        least, low, high, most = np.quantile(rest, [0, 0.05, 0.95, 1], axis=1)
        style: dict[str, Any] = {"color": canvas.GREY, "linewidth": 0}
        ax.fill_between(lams, least, most, alpha=0.3, label=f"all {label}", **style)
        ax.fill_between(lams, low, high, alpha=0.8, label="their middle 90%", **style)
    elif count:
        x = np.tile(np.append(lams, np.nan), count)
        y = np.pad(rest, ((0, 1), (0, 0)), constant_values=np.nan).T.ravel()
        marker = "." if len(lams) == 1 else ""
        ax.plot(x, y, color=canvas.GREY, linewidth=0.6, marker=marker, label=label)
