"""The validation curve."""

from dataclasses import replace
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import StepPatch

from jaxreg.plots import canvas
from jaxreg.report import naming
from jaxreg.runtime.arrays import Host
from jaxreg.selection.result import CrossValidation

# The share of the Axes' height that the tallest bar of a histogram takes.
BAR_HEIGHT = 0.25


def validation_curve(
    cv: CrossValidation, ax: Axes | None = None, *, target: Any = None, show: str | None = None
) -> Axes:
    """The held-out loss against λ with its standard error, the training loss and both chosen λ.

    Args:
        target: The target to draw, by name or position. Otherwise, where there are several, the
            curves are their means and the chosen λ are histograms.
        show: "loss", or "score" for the metric. By default, whichever picked λ.

    >>> import jaxreg
    >>> from jaxreg import plots
    >>> from matplotlib.figure import Figure
    >>> cv = jaxreg.cross_validate([[0], [1], [2], [3]], [1, 3, 4, 6], cv="loo")
    >>> plots.validation_curve(cv, Figure().subplots()).get_ylabel()
    'squared error'
    """
    canvas.expect("cv", cv, (CrossValidation,), "Get one from jaxreg.cross_validate.")
    if show not in (None, "loss", "score"):
        raise ValueError(f"show must be 'loss' or 'score', not {show!r}.")
    if show == "score" and cv.metric is None:
        raise ValueError("show='score' needs a metric. Pass one to cross_validate.")
    scored = cv.metric is not None and show != "loss"
    order, count = canvas.rising(cv.lams), cv.mean_loss[0].size
    chosen, whose = _targets(cv, target, count)

    def picked(values: Host) -> Host:
        """([folds,] λ, targets)."""
        return (values if cv._setup.many else values[..., None])[..., order, :][..., chosen]

    if scored and cv.mean_score.shape != cv.mean_loss.shape:  # It is an average over the labels.
        by_fold = None if cv.score is None else cv.score[..., None].repeat(count, -1)
        cv = replace(cv, score=by_fold, mean_score=cv.mean_score[:, None].repeat(count, -1))
        whose = ""
    lams = cv.lams[order]
    curves = canvas.drawable(picked(cv.mean_score if scored else cv.mean_loss))
    # A metric can be undefined for a target, which is then left out.
    defined = ~np.isnan(curves).all(axis=0)
    defined |= not defined.any()
    mean = curves[:, defined].mean(axis=1)
    by_fold = cv.score if scored else cv.loss
    if (scored or len(chosen) > 1) and by_fold is not None and len(by_fold) > 1:
        error = _over_folds(canvas.drawable(picked(by_fold))[..., defined])
    elif scored:
        error = None
    else:
        error = np.linalg.norm(canvas.drawable(picked(cv.std_error))[:, defined], axis=1)
        error /= defined.sum()
    converged: Any = picked(cv.converged).reshape(-1, len(lams), len(chosen)).all(axis=0)
    train = None
    if cv.sweep is not None:
        converged &= picked(cv.sweep.converged)
        if not scored:
            train = canvas.drawable(picked(cv.sweep.train_loss))[:, defined].mean(axis=1)

    ax = canvas.axes(ax)
    colour = canvas.held_out_and_training(ax, lams, mean, error, train)
    canvas.lam_axis(ax, lams)
    for name, style in (("best_lam", "-"), ("lam_1se", ":")):
        lam = np.asarray(getattr(cv, name))
        lam = lam[chosen] if lam.ndim else lam[None]
        if np.all(lam == lam[0]):
            label = f"{name} = {lam[0]:.3g}"
            ax.axvline(lam[0], color=colour, linestyle=style, linewidth=1, label=label)
        else:
            _histogram(ax, lams, lam, colour, filled=style == "-", label=f"{name} of the targets")
    canvas.mark_unconverged(ax, lams, converged)
    canvas.curve_axis(ax, mean, error, train, converged.all(axis=1), log=not scored)
    name = canvas.literal(cv.metric, 40) if scored else naming.loss_name(cv._setup)
    return canvas.finish(ax, "λ", name + whose)


def _targets(cv: CrossValidation, target: Any, count: int) -> tuple[Host, str]:
    """The targets to draw, and the words for that."""
    if target is None:
        return np.arange(count), f", mean of {count:,} targets" * (count > 1)
    if not cv._setup.many:
        raise ValueError("target picks one column of y, but this y had no columns.")
    labels = naming.outputs(cv._setup, count)
    place = canvas.find("target", target, labels)
    return np.array([place]), f" for target {canvas.literal(labels[place])}"


def _over_folds(values: Host) -> Host:
    """The standard error of the targets' mean, from (folds, λ, targets).

    Targets share their folds, so their errors are not independent and cannot simply be pooled.
    """
    means = np.ma.masked_invalid(values).mean(axis=2)
    return np.ma.sqrt(means.var(axis=0, ddof=1) / means.count(axis=0)).filled(np.nan)


def _histogram(ax: Axes, lams: Host, chosen: Host, colour: Any, filled: bool, label: str) -> None:
    """How many targets chose each λ, along the floor of the Axes."""
    counts = np.bincount(np.searchsorted(lams, chosen), minlength=len(lams))
    height = BAR_HEIGHT * counts / counts.max()
    # Each bar reaches halfway to its neighbours, as they are spaced on the page.
    scale = ax.xaxis.get_transform()
    places = np.pad(scale.transform(lams), 1, "reflect", reflect_type="odd")
    edges = (places[1:] + places[:-1]) / 2
    style: dict[str, Any] = {"alpha": 0.3, "linewidth": 0} if filled else {"linestyle": ":"}
    bars = StepPatch(
        height,
        scale.inverted().transform(edges),
        fill=filled,
        color=colour,
        label=label,
        transform=ax.get_xaxis_transform(),
        **style,
    )
    ax.add_patch(bars)
