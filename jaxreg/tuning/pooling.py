"""A prior that draws the groups' log λ together, so that they do not fit the folds' noise.

It is in units of deviance, with heavy tails so that a group can still be shut off. It is
firmer the more groups there are for each effective row. Also, a free search gains about half a unit
per group even where the groups are alike. What it gains beyond that measures how much they differ,
and the prior's precision is in inverse proportion, as if it had been fitted to the data.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jaxreg.design.spectral import Axes
from jaxreg.engine.grid import typical_curvature
from jaxreg.engine.problem import Problem
from jaxreg.engine.spectra import Spectra
from jaxreg.runtime.arrays import Host
from jaxreg.tuning.groups import Bands
from jaxreg.tuning.search import Criterion, Found, search

# So few groups are tuned freely, and so are any with so many effective rows each. Their λ can
# overfit by about groups / effective rows of the loss.
FEW_GROUPS, AMPLE_ROWS = 10, 200
# The gain per group that noise alone brings, and the precision at one unit more.
CHANCE, PRECISION = 0.5, 2.0
# The least precision for each group per effective row. As in Stein's estimate, three go uncounted.
# Halving or doubling it trades some error where the groups are alike for some where they differ.
CROWDING, UNCOUNTED = 20.0, 3
# A precision that leaves the λ as good as equal.
FIRMEST = 100.0
# The degrees of freedom of the prior, which is Student's.
TAILS = 4.0
# Groups whose columns' variances differ by more than this are taken to be in different units.
UNLIKE = 100.0


class Single(NamedTuple):
    """The best single λ of each target, from which tuning starts."""

    lam: Host
    loss: Host  # held out
    status: Host  # of its folds
    rows: Host  # the effective number of held-out rows


def effective_rows(problem: Problem, lams: Host, held_out: int, axes: Axes | None) -> Host:
    """What the held-out rows are worth at each target's λ: tr(S)² / tr(S²) of all the rows, where S
    maps y to its residuals. As a fit nears interpolation, a few directions make all its errors.

    For wide data, `axes` may be those of a fold, which saves a decomposition.
    """
    if problem.matrix_free or 10 * problem.design.shape[1] < problem.counted:
        return np.full(len(lams), float(held_out))
    points, which = np.unique(lams / typical_curvature(problem), return_inverse=True)
    rows = len(axes.fit) if axes else problem.counted
    axes = axes or Spectra(problem).trusted(problem.weight, points[-1:], np.inf)
    left, rest = points[:, None] * axes.penalty / axes.curvature(points), rows - len(axes.fit)
    with np.errstate(invalid="ignore"):
        share = (rest + left.sum(axis=1)) ** 2 / (rest + (left**2).sum(axis=1)) / rows
    return np.fmax(held_out * share[which], 1)


def needs_pooling(groups: int, rows: Host) -> bool:
    return groups > FEW_GROUPS and rows.min() < AMPLE_ROWS * groups


class Prior:
    """Over the groups that have anything to penalise."""

    def __init__(self, bands: Bands) -> None:
        self.movable = bands.movable
        self.count, scale = int(self.movable.sum()), bands.scale()[self.movable]
        self.unlike = self.count > 0 and scale.max() > UNLIKE * scale.min()
        self.columns = np.count_nonzero(bands.strength)
        self.unit = scale if self.unlike else np.ones(self.count)
        self.sizes = bands.total(bands.strength)[self.movable] / self.unit

    def least(self, rows: Host) -> Host:
        return CROWDING * max(self.count - UNCOUNTED, 0) / rows

    def optimism(self, precision: Host, rows: Host) -> Host:
        """By how much deviance a search with this precision flatters itself: twice its freedom.

        A column tells about a quarter of a unit of its group's log λ, and a row at most a half.
        """
        known = np.minimum(self.columns / 4, rows / 2) / max(self.count, 1)
        return 2 * max(self.count - UNCOUNTED, 0) * known / (known + precision + 1e-300)

    def __call__(self, lams: Host) -> tuple[Host, Host]:
        """Its value at λ (..., groups), and its gradient in the movable groups' log λ."""
        logs = np.log(lams[..., self.movable] / self.unit)
        centre = np.median(logs, axis=-1, keepdims=True)
        for _ in range(30):  # The centre that suits them best adds nothing to the gradient.
            centre = np.average(logs, -1, 1 / (TAILS + (logs - centre) ** 2), keepdims=True)
        apart = logs - centre
        return TAILS * np.log1p(apart**2 / TAILS).sum(axis=-1), 2 * apart / (1 + apart**2 / TAILS)

    def drawn_in(self, lams: Host, share: float) -> Host:
        """With only this share of the differences in 1/λ, and the same variance of η in all."""
        lams, variances = lams.copy(), self.unit / lams[..., self.movable]
        mean = np.average(variances, -1, self.sizes, keepdims=True)
        lams[..., self.movable] = self.unit / (share * variances + (1 - share) * mean)
        return lams

    def precision(self, gain: Host, rows: Host) -> Host:
        """After a free search that gained so much deviance."""
        excess = np.nan_to_num(gain / max(self.count, 1)) - CHANCE
        return np.maximum(PRECISION / np.maximum(excess, PRECISION / FIRMEST), self.least(rows))


@dataclass
class Pooled:
    """An criterion with the prior added, times each target's strength."""

    criterion: Criterion
    prior: Prior
    strength: Host

    def __call__(self, lams: Host, targets: Host) -> tuple[Host, Host]:
        (loss, grad), (value, slope) = self.criterion(lams, targets), self.prior(lams)
        grad[:, self.prior.movable] += self.strength[targets, None] * slope
        return loss + self.strength[targets] * value, grad


def pooled_search(
    criterion: Criterion,
    bands: Bands,
    single: Single,
    classifies: bool,
    report: Callable[[int], object],
) -> Found:
    """A free search shows how much the groups differ, and then one with the prior finds the λ.

    That starts afresh, as the first may end in a pit that only noise dug, unless the groups' units
    make the single λ no guide.
    """
    prior, (lam, loss, _, rows), every = Prior(bands), single, np.arange(len(single.lam))
    start = np.tile(lam[:, None], len(bands))
    free = search(criterion, start, *bands.limits(start), lambda count: None)
    least = criterion(free.lams, every)[0]
    dispersion = np.abs(least) if prior.unlike else np.sqrt(np.abs(least * loss))
    unit = np.where(classifies, 0.5, dispersion) / rows
    precision = prior.precision((loss - least) / (unit + 1e-300), rows)
    pooled, first = Pooled(criterion, prior, unit * precision), free.lams if prior.unlike else start
    found = search(pooled, first, *bands.limits(start), report)
    chance = loss - criterion(found.lams, every)[0] < unit * prior.optimism(precision, rows)
    found.lams[chance] = start[chance]
    return found._replace(n_iter=free.n_iter + found.n_iter)
