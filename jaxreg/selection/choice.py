"""Read the best λ off the validation curves."""

from typing import NamedTuple

import numpy as np

from jaxreg.runtime.arrays import Host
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


def choose(
    validation: Validation, curves: Curves, per_target: bool, by_score: bool = True
) -> Choice:
    scored = by_score and validation.scorer is not None
    if not per_target:  # The targets' losses are added, so they need one unit.
        ratio = validation.problem.unit / validation.problem.unit.max()
        curves = curves._replace(
            loss=curves.loss * ratio**2, squared_loss=curves.squared_loss * ratio**4
        )
    values = -curves.score if scored else curves.loss
    sound = curves.converged.all(axis=0) & np.isfinite(validation.pooled(values))
    usable = sound.any(axis=0)
    # A score has no error bar without folds. The loss's stands in for it.
    spread = curves.loss if len(values) == 1 else values
    error = validation.std_error(spread, curves.squared_loss)
    cost, level = validation.pooled(values), validation.pooled(spread)
    if not per_target:
        some = usable if usable.any() else ~usable
        cost, level = (x[:, some].mean(axis=1, keepdims=True) for x in (cost, level))
        if len(values) > 1:
            together = np.broadcast_to(spread[..., some].mean(axis=2, keepdims=True), spread.shape)
            error = validation.std_error(together)
            error = error[:, some].mean(axis=1, keepdims=True)
        else:
            error = np.linalg.norm(error[:, some], axis=1, keepdims=True) / some.sum()
        sound = np.asarray(sound[:, some].all(axis=1, keepdims=True))

    cost = np.where((sound | ~sound.any(axis=0)) & ~np.isnan(cost), cost, np.inf)
    least = cost.min(axis=0)
    best = _last(cost <= least + 1e-13 * np.abs(least))
    at_best = best, np.arange(len(best))
    within = (level <= level[at_best] + error[at_best]) & np.isfinite(cost)
    within[at_best] = True
    return Choice(best, _last(within), cost)


def _last(mask: Host) -> Host:
    """Ties go to the larger λ."""
    return len(mask) - 1 - mask[::-1].argmax(axis=0)
