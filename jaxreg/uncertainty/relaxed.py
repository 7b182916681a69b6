"""The weakest penalty that the data does not rule out, for a fit whose λ the data chose.

The errors read λ as a prior of variance φ / λ. A search estimates that variance, and where the
signal is weak, or a group has few columns, the estimate can be far too small, or even 0. Where the
held-out loss is flat towards λ = 0, it can be absurdly large. So the errors are taken at the upper
end of the variance's own interval.
"""

import numpy as np

from jaxreg.design.spectral import Axes
from jaxreg.engine.hessian import Hessian
from jaxreg.engine.problem import Problem
from jaxreg.inputs.setup import Setup
from jaxreg.results import Fit
from jaxreg.runtime.arrays import Host
from jaxreg.runtime.sizes import batches
from jaxreg.tuning.groups import unit_ranks
from jaxreg.tuning.marginal import Marginal
from jaxreg.tuning.outcome import fits_at
from jaxreg.uncertainty.covariance import blocks
from jaxreg.uncertainty.levels import eliminating

# The upper end is so many standard errors away, as for a 95% interval.
SIGMAS = 2
# Where units differ, only columns whose variances are within this ratio are judged together. The
# evidence of a column goes as the square of its variance, so the larger would drown the others.
ALIKE = 4.0
# λ rises by at most this factor before it is judged again.
LONGEST_STEP = 2**10


def doubted_groups(problem: Problem, setup: Setup) -> Host:
    """Each feature's group. Columns in unlike units may share a λ, but not a prior's variance."""
    groups = setup.searched + np.zeros(len(problem.penalty_factor), int)
    mixed = np.bincount(groups, unit_ranks(problem, groups, setup.encoding)) > 0
    ranks = unit_ranks(problem, groups, setup.encoding, ALIKE) * mixed[groups]
    return np.unique(groups * (ranks.max() + 1) + ranks, return_inverse=True)[1]


@np.errstate(all="ignore")
def divisors(size: Host, shares: Host, attenuation: Host) -> Host:
    """(targets, groups): the power of 2 by which to divide λ.

    `size` is each group's λ·θᵀPθ / φ. Its block of I − R^½·H⁻¹·R^½, where R = λP, is the share of
    the group that the data determines, and `shares` has that block's trace and sum of squares. If
    the true variance is c times the assumed, `size` has the mean trace + (c − 1)·squares, and near
    c = 1 the variance 2·squares. Whole powers leave a well-known λ as it is, and let targets share
    a Hessian.

    A target with a λ that the data rules out as too small only has that one raised, to its
    estimate, and must be judged again.
    """
    (trace, squares), attenuation = shares, attenuation[:, None]
    margin, ratio = SIGMAS * np.sqrt(2 / squares), attenuation * size / trace
    upper = attenuation * (1 + np.maximum(size - trace, 0) / squares + margin)
    loose = (ratio * (1 + margin) < 1 / 2) & (squares > 1 / 2)
    raised = np.where(loose, np.maximum(ratio, 1 / LONGEST_STEP), 1)
    found = np.where(loose.any(axis=1, keepdims=True), raised, upper)
    return 2 ** np.floor(np.log2(np.where(np.isfinite(found), found, 1)))


def attenuation(problem: Problem, freedom: float, rows: float, curvature: Host) -> Host:
    """(targets,): by how much more a search understates a classifier's prior variance.

    Log-odds that are uncertain by a variance v predict best when divided by √(1 + π·v/8) (MacKay,
    1992), and a search does that by raising λ. v is the held-out rows' mean, from their leverage.
    `curvature` is their sum, over φ.
    """
    if not problem.likelihood.classifies:
        return np.ones(len(curvature))
    leverage = freedom / (rows * max(problem.columns - 1, 1))
    with np.errstate(divide="ignore"):
        return 1 + np.pi / 8 * min(problem.columns, 2) * freedom / (1 - leverage) / curvature


def shares_along(problem: Problem, axes: Axes, hessian: Hessian, member: Host) -> Host:
    """(2, groups): the `shares` of `divisors`. `member` is the group of each design column."""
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


def relaxed(
    problem: Problem, fit: Fit, groups: Host, divisors: Host, waiting: Host
) -> tuple[Problem, Fit]:
    """The problem with each group's λ divided by these, and the fits of the `waiting` targets."""
    setup, common = fit._setup, divisors.min(axis=1)
    problem = problem.starting_from(fit.coef, fit.intercept, fit.converged)
    if np.any(common != divisors.T):
        multiplier = (common / divisors.T)[groups]
        factor = np.asarray(setup.penalty_factor).reshape(len(multiplier), -1) * multiplier
        problem, setup = problem.with_factors(multiplier), setup._replace(penalty_factor=factor)
    lam = fit.lam / common
    theta = fit.theta.reshape(-1, problem.targets, len(problem.present))
    converged = np.zeros(problem.targets, bool)
    for some, own in problem.alike():
        if len(some := some[waiting[some]]):
            found, converged[some] = _minima(own.only(some), lam[some])
            theta[:, some[:, None], np.flatnonzero(problem.present)] = np.moveaxis(found, 2, 0)
    theta = theta.reshape(-1, *np.shape(fit.intercept))
    return problem, Fit(theta[1:].astype(fit.coef.dtype), theta[0], lam, converged, 0, setup)


def _minima(problem: Problem, lams: Host) -> tuple[Host, Host]:
    """θ in the caller's units, (targets, classes, 1 + features), and which have converged."""
    if not (model := eliminating(problem, lams)):
        found = fits_at(problem, lams, np.full(len(lams), np.nan))
        return np.dstack([found.intercept, found.coef]), found.verified
    thetas = np.full((len(lams), 1, 1 + problem.X.shape[1]), np.nan)
    for t, unit in enumerate(problem.coef_unit):
        marginal = Marginal(model, t)
        if (at := marginal.at(lams[[t]])) and (theta := marginal.polished(at)) is not None:
            coef, intercept = problem.design.in_user_units(theta * unit)
            thetas[t] = np.append(intercept, coef)
    return thetas, ~np.isnan(thetas[:, 0, 0])
