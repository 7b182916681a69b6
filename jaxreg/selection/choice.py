"""Read the best λ off the validation curves."""

from typing import NamedTuple

import numpy as np

from jaxreg.inputs.metrics.scorers import Scorer
from jaxreg.runtime.arrays import Host
from jaxreg.runtime.feedback import listed, warn
from jaxreg.selection.validation import Curves, Validation


class Choice(NamedTuple):
    """Places in a rising grid, one per target or one for all."""

    best: Host
    one_se: Host
    cost: Host  # (λ, targets or 1): what was minimised, infinite where it is not verified

    def on_edge(self) -> tuple[Host, Host]:
        """Whether the minimum is at the lowest λ, and at the highest. A flat curve has no edge."""
        sloped = self.cost.max(axis=0) > self.cost.min(axis=0)
        return sloped & (self.best == 0), sloped & (self.best == len(self.cost) - 1)


def _in_one_unit(validation: Validation, curves: Curves, per_target: bool) -> Curves:
    """Without `per_target` the targets' losses are added, so they need one unit."""
    if per_target:
        return curves
    units = validation.problem.unit, validation.problem.coef_unit
    ratio = np.prod([unit / unit.max() for unit in units], axis=0)
    return curves._replace(loss=curves.loss * ratio, squared_loss=curves.squared_loss * ratio**2)


def _by_target(validation: Validation, curves: Curves, scored: bool) -> tuple[Host, Host, Host]:
    """(λ, targets): the pooled cost and where it is verified. Then the targets that have any."""
    cost = validation.pooled(-curves.score if scored else _comparable(curves.loss), scored)
    sound = curves.converged.all(axis=0) & np.isfinite(cost)
    usable = np.asarray(sound.any(axis=0))
    return cost, sound, usable if usable.any() else ~usable


def costs(validation: Validation, curves: Curves, per_target: bool, scored: bool) -> Host:
    """(λ, targets or 1): the loss or the negative score, and infinite where it is not verified."""
    cost, sound, some = _by_target(validation, _in_one_unit(validation, curves, per_target), scored)
    if not per_target:
        cost = cost[:, some].mean(axis=1, keepdims=True)
        sound = np.asarray(sound[:, some].all(axis=1, keepdims=True))
    return np.where((sound | ~sound.any(axis=0)) & ~np.isnan(cost), cost, np.inf)


def choose(
    validation: Validation, curves: Curves, per_target: bool, by_score: bool = True
) -> Choice:
    scored = by_score and validation.scorer is not None
    cost = costs(validation, curves, per_target, scored)
    curves = _in_one_unit(validation, curves, per_target)
    # A score has no error bar without folds. The loss's stands in for it.
    own = scored and len(curves.loss) > 1
    spread = -curves.score if own else _comparable(curves.loss)
    error, level = (
        validation.std_error(spread, curves.squared_loss, own),
        validation.pooled(spread, own),
    )
    if not per_target:
        some = _by_target(validation, curves, scored)[2]
        level = level[:, some].mean(axis=1, keepdims=True)
        if len(spread) > 1:
            together = np.broadcast_to(spread[..., some].mean(axis=2, keepdims=True), spread.shape)
            error = validation.std_error(together, scored=own)
            error = error[:, some].mean(axis=1, keepdims=True)
        else:
            error = np.linalg.norm(error[:, some], axis=1, keepdims=True) / some.sum()

    least = cost.min(axis=0)
    tie = 1e-13 * np.abs(least)
    if scored:
        top = np.where(np.isfinite(cost[-1]), cost[-1], 0)
        tie = validation.score_accuracy * np.maximum(np.abs(least), np.abs(top))
    best = _last(cost <= least + np.where(np.isfinite(tie), tie, 0))
    at_best = best, np.arange(len(best))
    within = (level <= level[at_best] + error[at_best]) & np.isfinite(cost)
    within[at_best] = True
    return Choice(best, _last(within), cost)


def _comparable(loss: Host) -> Host:
    """Infinite where it is not finite, and NaN, which leaves it out, for a fold that never is."""
    if (finite := np.isfinite(loss)).all():
        return loss
    return np.where(finite, loss, np.where(finite.any(axis=1, keepdims=True), np.inf, np.nan))


def check_scores(score: Scorer | None, curves: Curves) -> None:
    """Refuse a metric that says nothing of λ."""
    if score is not None and curves.converged.any() and np.isnan(curves.score).all():
        raise ValueError(
            f"The metric is undefined in every fold.{score.failure} R² is so on one held-out row, "
            "and ROC AUC on one class: use fewer folds, or cv='loo', which scores all the rows "
            "together."
        )


def check_losses(validation: Validation, grid: Host, curves: Curves, targets: int = 0) -> None:
    """Warn of held-out losses that are not finite, and refuse if they leave nothing to go by.

    With `targets`, only the first so many are looked at.
    """
    problem, own = validation.problem, slice(targets or None)
    wild = (~np.isfinite(curves.loss) & curves.converged & (validation.weight > 0))[..., own]
    if not wild.any():
        return
    fold, place, target = np.argwhere(wild)[-1].tolist()
    row, names = validation.worst_row(grid[place], fold, target), problem.response.names
    whose = f" of target {listed([names[target] if names else target])}" * (wild.shape[2] > 1)
    cause = (
        f"The held-out loss{whose} is not finite at {wild.any(axis=(0, 2)).sum()} of {len(grid)} "
        f"λ, as for row {row} at λ = {grid[place]:.3g}. Look in that row for an extreme value, "
        "such as a code for missing data."
    )
    judged = np.isfinite(validation.pooled(_comparable(curves.loss)))[:, own].any(axis=0)
    if validation.scorer:
        warn(f"{cause} λ is chosen by the metric.")
    elif not judged.any():
        raise ValueError(f"{cause} No λ can be chosen.")
    else:
        warn(
            f"{cause} Such λ are passed over, and so is a fold that has no finite loss at all."
            + f" For {(~judged).sum()} target(s) nothing is left, and best_lam is just the largest."
            * (not judged.all())
        )


def _last(mask: Host) -> Host:
    """Ties go to the larger λ."""
    return len(mask) - 1 - mask[::-1].argmax(axis=0)
