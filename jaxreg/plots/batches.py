"""The score along the data sets of a batch."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from jaxreg.batch import Batch
from jaxreg.inputs import checks
from jaxreg.plots import canvas
from jaxreg.report import naming
from jaxreg.report.batches import by_target


def by_data_set(batch: Batch, ax: Axes | None = None, *, x: Any = None, target: Any = None) -> Axes:
    """The metric, or else the loss, of each data set: on the outer folds, if there are any.

    Args:
        x: A number or a name for each data set, such as its time. By default, its position.
        target: The one to draw, by name or position. By default, their mean.

    >>> import jaxreg, numpy as np
    >>> from matplotlib.figure import Figure
    >>> X = np.random.default_rng(0).normal(size=(3, 50, 2))
    >>> batch = jaxreg.cross_validate(X, X[1, :, 0], batch_axis=0)
    >>> batch.plot(Figure().subplots()).get_xlabel()
    'data set'
    """
    canvas.expect("batch", batch, (Batch,), "Get one from cross_validate with batch_axis.")
    if batch.best_loss is None:
        raise ValueError("This batch has no scores. Get one from cross_validate, or plot batch[i].")
    first, names = batch[0], [] if x is None else [name for name in x if isinstance(name, str)]
    places = (
        np.arange(len(names or batch)) if x is None or names else checks.finite("x", x, "place")
    )
    if places.shape != (len(batch),):
        raise ValueError(f"x must have a number or a name for each of the {len(batch)} data sets.")
    nested, kind = batch.test_loss is not None, "loss" if first.metric is None else "score"
    name = naming.loss_name(first._setup) if kind == "loss" else canvas.literal(first.metric, 40)
    values, chosen = by_target(batch, f"{'test' if nested else 'best'}_{kind}"), slice(None)
    if target is not None:
        labels = naming.outputs(first._setup, values.shape[1]) if first._setup.many else ()
        chosen = slice(t := canvas.find("target", target, labels), t + 1)
        name += f" for target {canvas.literal(labels[t])}"
    elif values.shape[1] > 1:
        name += f", mean of {values.shape[1]:,} targets"
    ax, mean = canvas.axes(ax), canvas.drawable(values[:, chosen].mean(axis=1))
    label = "outer folds" if nested else "at best_lam, which flatters it"
    count = len(first.test_loss) if nested else 0
    (line,) = ax.plot(
        places, mean, label=label + " ± 1 s.e." * (count > 1), **canvas.dots(len(mean))
    )
    if count > 1:
        folds = getattr(batch, f"test_{kind}").reshape(len(batch), count, -1)[..., chosen].mean(2)
        error = canvas.drawable(folds).std(axis=1, ddof=1) / count**0.5
        ax.fill_between(places, mean - error, mean + error, color=line.get_color(), alpha=0.2, lw=0)
    canvas.mark_unconverged(ax, places, batch.converged.reshape(len(batch), -1)[:, chosen])
    if names:
        ax.set_xticks(places, list(map(canvas.literal, names)), usetex=False)
    elif x is None:
        ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    return canvas.finish(ax, "data set" if x is None else "", name)
