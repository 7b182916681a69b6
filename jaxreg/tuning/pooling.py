"""A prior that draws the groups' log λ together, so that they do not fit the folds' noise.

It is in units of deviance, with heavy tails so that a group can still be shut off. The marginal
likelihood says whether the groups differ at all, and by how much: its gradient at the single λ has
a known variance if they are alike, and what it has beyond that measures the spread of their λ.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy.special import chdtrc

from jaxreg.design.spectral import Axes
from jaxreg.engine.grid import typical_curvature
from jaxreg.engine.grouped import Factorised
from jaxreg.engine.problem import Problem
from jaxreg.engine.spectra import Spectra
from jaxreg.runtime.arrays import Host
from jaxreg.runtime.sizes import row_blocks
from jaxreg.tuning.groups import UNLIKE, Bands
from jaxreg.tuning.marginal import Marginal
from jaxreg.tuning.model import GroupedModel
from jaxreg.tuning.search import Criterion, Found, search

# Groups with so many effective rows each are tuned freely. Their λ can overfit by about groups /
# effective rows of the loss.
AMPLE_ROWS = 200
# The least precision for each group per effective row. As in Stein's estimate, three go uncounted.
# Halving or doubling it trades some error where the groups are alike for some where they differ.
CROWDING, UNCOUNTED = 20.0, 3
# A term's λ has no reason to equal another's, so terms are pooled only beyond so many.
FEW_TERMS = 10
# The groups are taken to be alike unless so small a share of such data would differ as much.
LEVEL = 0.05
# From so many targets of wide data on, they are tuned together and pooled, however ample the rows.
MANY_TARGETS = 48
# The degrees of freedom of the prior, which is Student's.
TAILS = 4.0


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


class Prior:
    """Over the groups that have anything to penalise."""

    def __init__(self, bands: Bands) -> None:
        self.movable = bands.movable
        self.count, scale = int(self.movable.sum()), bands.scale()[self.movable]
        self.unlike = self.count > 0 and scale.max() > UNLIKE * scale.min()
        self.unit = scale if self.unlike else np.ones(self.count)
        self.sizes = bands.total(bands.strength)[self.movable] / self.unit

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


def precisions(problem: Problem, bands: Bands, single: Single) -> Host:
    """Each target's prior: 0 where it needs none, and infinite where its groups are alike."""
    prior, encoding = Prior(bands), problem.setup.encoding
    has_terms = bool(encoding and encoding.terms)
    least = CROWDING * max(prior.count - (FEW_TERMS if has_terms else UNCOUNTED), 0) / single.rows
    if not least.any() or np.median(single.rows) >= AMPLE_ROWS * prior.count:
        return least * (problem.wide and problem.targets >= MANY_TARGETS)
    joint = problem.likelihood.joint
    tested = not (prior.unlike or has_terms) and problem.likelihood.rate is not None
    model = GroupedModel.within(problem, bands, np.inf) if tested else None
    if model is None or model.cramped:
        return least
    found = least.copy()
    with np.errstate(all="ignore"):
        if joint:
            return np.fmax(least, 1 / _between_for_classes(model, single.lam[0]))
        for targets, thetas, hessian in _single_fits(model, single.lam):
            freedom, overlaps = hessian.freedom, hessian.overlaps
            for t, theta in zip(targets, thetas, strict=True):
                sizes = model.groups.total(model.groups.factor * theta**2)
                found[t] = np.fmax(least[t], 1 / variance_between(sizes, freedom, overlaps))
    return found


def _single_fits(model: GroupedModel, lams: Host) -> Iterator[tuple[Host, Any, Factorised]]:
    """Some targets, their θ near their single λ, and the Hessian that they share.

    The test fits the common level anyway, so linear targets share one for each decade of λ.
    """
    problem, groups, rows = model.problem, model.groups.size, model.held.rows
    if not problem.likelihood.quadratic:
        for t, lam in enumerate(lams):
            if at := Marginal(model, t).at(np.full(groups, lam)):
                yield np.array([t]), [at.point.theta], at.hessian
        return
    weight = problem.weight[rows]

    def thetas(targets: Host, hessian: Factorised) -> Iterator[Host]:
        for some in row_blocks(targets, sum(model.matrix.shape)):
            y, offset = problem.y(some, rows).astype(float), problem.offsets(some, rows)
            y = y if offset is None else y - offset[0]
            y = y - problem.fit_intercept * np.average(y, 1, weight, keepdims=True)
            yield from hessian.solve(model.matrix.combine(y * weight))

    decades = np.round(np.log10(lams))
    for decade in np.unique(decades):
        targets, hessian = (
            np.flatnonzero(decades == decade),
            model.weighted(np.full(groups, 10**decade)),
        )
        yield targets, thetas(targets, hessian), hessian


def _between_for_classes(model: GroupedModel, lam: float) -> float:
    """For softmax, by its quadratic model at the intercept: least squares on 0 or 1 by class."""
    problem, rows = model.problem, model.held.rows
    shares = problem.class_totals(problem.weight)[problem.present] / problem.total
    curvature = np.diag(shares) - np.outer(shares, shares)
    # The classes are worth so many independent targets.
    worth = np.trace(curvature) ** 2 / np.sum(curvature**2)
    hessian = model.weighted(np.full(model.groups.size, lam * worth / np.trace(curvature)))
    squares = np.zeros(model.matrix.shape[1])
    for some in row_blocks(np.arange(len(shares)), sum(model.matrix.shape)):
        residuals = (problem.y([0], rows) == some[:, None]) - shares[some, None]
        squares += (hessian.solve(model.matrix.combine(residuals * problem.weight[rows])) ** 2).sum(
            0
        )
    sizes = model.groups.total(model.groups.factor * squares)
    return variance_between(sizes, worth * hessian.freedom, worth * hessian.overlaps)


def variance_between(sizes: Host, freedom: Host, overlaps: Host) -> float:
    """That of the groups' prior variances, relative to their mean, or 0 if chance explains it.

    At one λ, the groups' θᵀPθ, `sizes`, should be in proportion to their effective parameters.
    The differences are the marginal likelihood's gradient, whose covariance is twice `overlaps`.
    """
    known = np.diagonal(overlaps) > 0
    sizes, freedom, overlaps = sizes[known], freedom[known], overlaps[known][:, known]
    # The common level is fitted, so it is projected out.
    project = np.eye(len(sizes)) - freedom[:, None] / freedom.sum()
    project /= np.sqrt(2 * np.diagonal(overlaps))[:, None]
    scores = project @ sizes * freedom.sum() / sizes.sum()
    covariance = 2 * project @ overlaps @ project.T
    # Satterthwaite's χ² has the mean and variance of the sum of their squares.
    mean, unit = np.trace(covariance), np.sum(covariance**2) / np.trace(covariance)
    if chdtrc(mean / unit, scores @ scores / unit) > LEVEL:
        return np.float64(0)
    return (scores @ scores - mean) / np.sum((project @ overlaps) ** 2)


@dataclass
class Pooled:
    """Some targets' criterion with the prior added, times each one's strength."""

    criterion: Criterion
    prior: Prior
    targets: Host
    strength: Host

    def __call__(self, lams: Host, some: Host) -> tuple[Host, Host]:
        loss, grad = self.criterion(lams, self.targets[some])
        if self.strength.any():
            value, slope = self.prior(lams)
            grad[:, self.prior.movable] += self.strength[some, None] * slope
            loss = loss + self.strength[some] * value
        return loss, grad


def pooled_search(
    criterion: Criterion,
    bands: Bands,
    single: Single,
    precision: Host,
    classifies: bool,
    report: Callable[[int], object],
) -> Found:
    """From the single λ, which targets whose groups are alike keep.

    Where the groups' units make that λ no guide, a search without the prior gives the start.
    """
    prior, count, some = Prior(bands), len(precision), np.flatnonzero(np.isfinite(precision))
    whole = Found(
        np.tile(single.lam[:, None], len(bands)), np.ones(count, bool), np.zeros(count, int)
    )
    report(count - len(some))
    if not len(some):
        return whole
    start, loss = whole.lams[some], single.loss[some]
    limits = bands.limits(start)
    if prior.unlike and precision.any():
        start, _, whole.n_iter[some] = search(criterion, start, *limits, lambda count: None)
        loss = criterion(start, some)[0]
    strength = precision[some] * (0.5 if classifies else np.abs(loss)) / single.rows[some]
    found = search(Pooled(criterion, prior, some, np.nan_to_num(strength)), start, *limits, report)
    whole.lams[some], whole.rested[some] = found.lams, found.rested
    whole.n_iter[some] += found.n_iter
    return whole
