"""How a model improves: with the steps of descent, and with the number of rows."""

from typing import Any, Unpack

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from jaxreg.functional.descent import Descent
from jaxreg.inputs.options import Options, fitting_function
from jaxreg.inputs.preparation import prepared
from jaxreg.plots import canvas
from jaxreg.report import naming
from jaxreg.selection.learning import learning_losses

MOST_NAMED = 8


def descent(result: Descent, ax: Axes | None = None) -> Axes:
    """The cost after each step of `gradient_descent`, with one line for each λ.

    >>> import jaxreg
    >>> from jaxreg import plots
    >>> from matplotlib.figure import Figure
    >>> result = jaxreg.gradient_descent([[0], [1], [2], [3]], [1, 3, 2, 6], lam=2)
    >>> plots.descent(result, Figure().subplots()).lines[0].get_label()
    'λ = 2'
    """
    canvas.expect("result", result, (Descent,), "Get one from jaxreg.gradient_descent.")
    lams = np.ravel(result.lam)
    order = lams.argsort(kind="stable")
    costs = canvas.drawable(result.costs).reshape(len(lams), np.shape(result.costs)[-1])[order]
    # What a diverging descent does after growing a millionfold would only flatten the others.
    costs[costs - costs[:, :1] > 1e6 * np.abs(costs[:, :1])] = np.nan
    steps = np.arange(1, costs.shape[1] + 1)

    ax = canvas.axes(ax)
    # One line takes the Axes' next colour, so that runs with different rates can be overlaid.
    colours = canvas.lam_colours(len(lams)) if len(lams) > 1 else [None]
    named = canvas.spaced(len(lams), MOST_NAMED)
    for i, (lam, cost, colour) in enumerate(zip(lams[order], costs, colours, strict=True)):
        label = canvas.lam_label(lam) + ", diverges" * bool(np.isnan(cost).any())
        style = canvas.dots(len(steps))
        ax.plot(steps, cost, color=colour, label=label if i in named else None, **style)
    if ax.dataLim.y1 > canvas.WIDE * ax.dataLim.y0 > 0:
        ax.set_yscale("log")
    if ax.get_xscale() == "linear":
        ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    return canvas.finish(ax, "step", "cost J", "upper right")


@fitting_function
def learning_curve(
    X: Any,
    y: Any,
    lam: Any = 1.0,
    ax: Axes | None = None,
    *,
    sizes: Any = 8,
    cv: Any = 5,
    groups: Any = None,
    seed: int = 0,
    **options: Unpack[Options],
) -> Axes:
    """Training and held-out loss against the number of training rows, at one λ.

    A wide gap that is still closing says that more rows or a larger λ would help. Curves that have
    met say that only more features or a smaller λ could. Several targets are averaged.

    Args:
        lam: One λ, or one per target. It is the same at every size.
        sizes: Shares of each fold's training rows, or a number of shares from a tenth to all.
        cv, groups, seed: As in `cross_validate`, except for "loo" and "alo".

    <options>

    >>> from jaxreg import plots
    >>> from matplotlib.figure import Figure
    >>> X, y = [[0], [1], [2], [3]] * 5, [1, 3, 2, 6] * 5
    >>> ax = plots.learning_curve(X, y, 2, Figure().subplots(), sizes=[0.5, 1])
    >>> ax.lines[0].get_xdata()
    array([ 8., 16.])
    """
    canvas.check_axes(ax)
    problem = prepared(X, y, options, lam=lam)
    found = learning_losses(problem, lam, sizes, cv, groups, seed)
    by_fold = canvas.drawable(found.held_out).mean(axis=2)
    held_out = np.average(by_fold, axis=1, weights=found.weight)
    train = canvas.drawable(found.train).mean(axis=(1, 2))
    error = None
    if len(found.weight) > 1:
        spread = np.average((by_fold - held_out[:, None]) ** 2, axis=1, weights=found.weight)
        error = np.sqrt(spread / (len(found.weight) - 1))

    converged: Any = found.converged.all(axis=1)
    ax, lams = canvas.axes(ax), np.unique(lam)
    prefix = f"{canvas.lam_label(lams[0])}, " * (len(lams) == 1)
    canvas.held_out_and_training(ax, found.rows, held_out, error, train, prefix)
    canvas.mark_unconverged(ax, found.rows, converged)
    canvas.curve_axis(ax, held_out, error, train, converged.all(axis=1))
    whose = f", mean of {problem.targets:,} targets" * (problem.targets > 1)
    return canvas.finish(ax, "training rows", naming.loss_name(problem.setup) + whose)
