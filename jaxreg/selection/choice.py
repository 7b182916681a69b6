"""Read the best λ off the validation curves, and extend a grid that is too short."""

from typing import NamedTuple

import numpy as np

from jaxreg.data.arrays import Host
from jaxreg.fitting.assembly import SweepBuilder
from jaxreg.fitting.grid import PER_DECADE, lattice
from jaxreg.selection.validation import Curves, Validation

MOST_EXTENSIONS = 8


class Choice(NamedTuple):
    """Places in a rising grid, one per target or one for all."""

    best: Host
    one_se: Host
    cost: Host  # (λ, targets or 1): what was minimised, infinite where it is not verified

    def on_edge(self) -> tuple[Host, Host]:
        """Whether the minimum is at the lowest λ, and at the highest. A flat curve has no edge."""
        sloped = self.cost.max(axis=0) > self.cost.min(axis=0)
        return sloped & (self.best == 0), sloped & (self.best == len(self.cost) - 1)


def choose(validation: Validation, curves: Curves, per_target: bool) -> Choice:
    scored = validation.scorer is not None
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


def extended(
    validation: Validation,
    grid: Host,
    curves: Curves,
    per_target: bool,
    builder: SweepBuilder | None = None,
) -> tuple[Host, Curves, SweepBuilder | None]:
    """Grow the grid until each minimum is inside it, or its curve has stopped changing.

    `builder` holds the fits on all rows. None is returned in its place if they must be taken again.
    """
    problem = validation.problem
    for _ in range(MOST_EXTENSIONS):
        more = _extension(grid, choose(validation, curves, per_target), curves.converged)
        if not len(more):
            break
        grid, order = np.unique(np.concatenate([grid, more]), return_index=True)
        # A closed form is cheaper to take again, at the end, than to join.
        extra = SweepBuilder(problem, len(more)) if builder and not problem.closed_form else None
        curves = curves.join(validation.curves(more, extra), order)
        builder = builder and extra and builder.joined(extra, order)
    return grid, curves, builder


def _extension(grid: Host, choice: Choice, converged: Host) -> Host:
    """Three more decades at each end where some minimum sits and its curve is still changing."""
    cost = np.where(np.isfinite(choice.cost), choice.cost, np.nan)
    size = np.fmax.reduce(np.abs(cost), axis=0)
    more = [np.zeros(0)]
    ends = (
        (0, PER_DECADE, grid[0] / 1e3, grid[0]),
        (-1, -1 - PER_DECADE, grid[-1], grid[-1] * 1e3),
    )
    for on_edge, (end, inner, low, high) in zip(choice.on_edge(), ends, strict=True):
        changing = np.abs(cost[end] - cost[inner]) > 1e-5 * np.abs(cost[end]) + 1e-10 * size
        if np.any(on_edge & changing & converged[:, end].all(axis=0)):
            more.append(lattice(low, high)[1:] if end else lattice(low, high)[:-1])
    return np.concatenate(more)
