"""The weakest penalty that the data does not rule out, for a fit whose λ the data chose.

The errors read λ as a prior of variance φ / λ. A search estimates that variance, and where the
signal is weak, or a group has few columns, the estimate can be far too small, or even 0. So the
errors are taken at the upper end of its own interval.
"""

from dataclasses import replace

import numpy as np

from jaxreg.assembly import SweepBuilder
from jaxreg.design.folds import all_rows
from jaxreg.design.spectral import Axes
from jaxreg.engine.hessian import Hessian
from jaxreg.engine.problem import Problem
from jaxreg.engine.solvers import solve_lanes
from jaxreg.results import Fit
from jaxreg.runtime.arrays import Host
from jaxreg.runtime.sizes import batches
from jaxreg.uncertainty.covariance import blocks

# The upper end is so many standard errors away, as for a 95% interval.
SIGMAS = 2


def halvings(size: Host, shares: Host, attenuation: Host) -> Host:
    """(targets, groups): the power of 2 by which λ may be too large.

    `size` is each group's λ·θᵀPθ / φ. Its block of I − R^½·H⁻¹·R^½, where R = λP, is the share of
    the group that the data determines, and `shares` has that block's trace and sum of squares. If
    the true variance is c times the assumed, `size` has the mean trace + (c − 1)·squares, and near
    c = 1 the variance 2·squares. Whole powers leave a well-known λ as it is, and let targets share
    a Hessian.
    """
    trace, squares = shares
    with np.errstate(all="ignore"):
        upper = 1 + np.maximum(size - trace, 0) / squares + SIGMAS * np.sqrt(2 / squares)
        upper *= attenuation[:, None]
    return 2 ** np.floor(np.log2(np.where(np.isfinite(upper), upper, 1)))


def attenuation(problem: Problem, freedom: float, rows: float, curvature: Host) -> Host:
    """(targets,): by how much more a search understates a classifier's prior variance.

    Log-odds that are uncertain by a variance v predict best when divided by √(1 + π·v/8) (MacKay,
    1992), and a search does that by raising λ. v is the held-out rows' mean, from their leverage.
    """
    if not problem.likelihood.classifies:
        return np.ones(len(curvature))
    leverage = freedom / (rows * max(problem.columns - 1, 1))
    with np.errstate(divide="ignore"):
        return 1 + np.pi / 8 * min(problem.columns, 2) * freedom / (1 - leverage) / curvature


def shares_along(problem: Problem, axes: Axes, hessian: Hessian, member: Host) -> Host:
    """(2, groups): the `shares` of `halvings`. `member` is the group of each design column."""
    width, classes = len(axes.penalty), problem.columns
    # Rounding may leave a trace of penalty on a free axis.
    count = min(np.count_nonzero(hessian.ridge), np.count_nonzero(axes.factor))
    index = np.argsort(axes.penalty)[width - count :]
    root = np.sqrt(hessian.ridge[index])
    share = hessian.solve(hessian.of_loss).reshape(classes, width, classes, width).swapaxes(1, 2)
    share = share[..., index[:, None], index] * root / root[:, None]
    found = np.zeros((2, member.max() + 1))
    parts = _by_group(problem, axes, index, member) if member.any() and count else {0: None}
    for group, part in parts.items():
        own = share if part is None else part @ share @ part.T
        found[:, group] = np.einsum("kkaa", own), np.sum(own**2)
    return found


def _by_group(problem: Problem, axes: Axes, index: Host, member: Host) -> dict[int, Host]:
    """Each group's rows of these axes, made orthonormal by the penalty, or a triangle for many."""
    units = (index[:, None] == np.arange(len(axes.penalty))) / np.sqrt(axes.penalty[index, None])
    found: dict[int, Host] = {}
    for some in batches(len(member), problem.room_for(4 * len(index), 1 / 2)):
        lifted = [axes.lift(units[part])[:, some].copy() for part in blocks(problem, len(index))]
        rows = (np.vstack(lifted) * np.sqrt(axes.factor[some])).T
        for group in np.unique(member[some]).tolist():
            own = np.vstack([found.get(group, rows[:0]), rows[member[some] == group]])
            found[group] = np.asarray(np.linalg.qr(own, mode="r")) if len(own) > len(index) else own
    return found


def relaxed(problem: Problem, fit: Fit, divisors: Host) -> tuple[Problem, Fit]:
    """The problem and its fit, with each group's λ divided by these (targets, groups)."""
    setup, common = fit._setup, divisors.min(axis=1)
    problem = problem.starting_from(fit.coef, fit.intercept, fit.converged)
    if np.any(common != divisors.T):
        multiplier = (common / divisors.T)[setup.searched]
        factor = np.asarray(setup.penalty_factor).reshape(len(multiplier), -1) * multiplier
        problem, setup = problem.with_factors(multiplier), setup._replace(penalty_factor=factor)
    lam, builder = fit.lam / common, SweepBuilder(problem, 1, scored=False)
    for piece in solve_lanes(problem, all_rows(problem.rows), lam[None], False):
        builder.add(piece)
    return problem, replace(builder.build(np.ones(1), np.zeros(1, int))[0], lam=lam, _setup=setup)
