"""The negative binomial's α for each target: how it is fitted, and how it is estimated."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from jaxreg.design.folds import all_rows
from jaxreg.engine.grid import typical_curvature
from jaxreg.engine.held_out import predictions
from jaxreg.engine.hessian import Hessians
from jaxreg.engine.problem import Problem
from jaxreg.engine.solvers import solve_lanes
from jaxreg.model.families import NegativeBinomial
from jaxreg.model.families.negative_binomial import score
from jaxreg.runtime.arrays import F64, Host
from jaxreg.runtime.feedback import ConvergenceWarning, warn
from jaxreg.runtime.sizes import row_blocks

# α·μ, the extra variance's share, is at least this for the mean count. α is at most the second.
LEAST, MOST = 1e-6, 1e6
# α and θ are found in turn, until α changes by less than this share. They are nearly orthogonal.
SETTLED, MOST_ROUNDS = 1e-6, 50
# A fit that spends more degrees of freedom than this share of the rows would hide the noise.
SPENT = 1 / 5
# With more rows and features than this, the leverages come from a probe, and not from the Hessian.
FACTORISED = 500
# The probe moves η by so much. It needs the fits to a small share of that.
NUDGE = 1e-2


def _loose(problem: Problem, lams: Host) -> Host:
    """Which λ may leave too little noise, by a bound from the Hessian's diagonal."""
    design = problem.design
    curvature = (
        design.widen(design.spread / design.scale) ** 2 * problem.total * typical_curvature(problem)
    )
    ridge = lams[:, None] * problem.factor(problem.weight)
    spent = np.divide(curvature, curvature + ridge, out=0 * ridge, where=curvature > 0).sum(axis=1)
    return spent > SPENT * problem.counted


def pilot(problem: Problem, lams: Host) -> float:
    """The least of these λ that leaves enough noise, or else the largest."""
    return np.sort(lams)[min(int(_loose(problem, lams).sum()), len(lams) - 1)]


def estimate(problem: Problem, lams: Host) -> Host:
    """(targets,): each one's α, jointly with its θ at its λ."""
    problem = replace(problem, tol=min(problem.tol, SETTLED / 100), dtype=F64)
    _ = problem.design  # The targets share it.
    pairs = enumerate(np.broadcast_to(lams, problem.targets))
    alpha, settled, absorbed = np.transpose([_alpha(problem.only([t]), lam) for t, lam in pairs])
    if not settled.all():
        warn(
            "NegativeBinomial's alpha did not settle. Give one, or use a larger λ."
            + " The offset must be on the log scale." * (problem.offset is not None),
            ConvergenceWarning,
        )
    if absorbed.any():
        warn(
            "NegativeBinomial's alpha came out as nearly 0, which is Poisson. At this λ the fit "
            "may have absorbed the noise: give alpha, or use a larger λ."
        )
    return alpha


@np.errstate(invalid="ignore")
def _alpha(problem: Problem, lam: float) -> tuple[float, bool, bool]:
    """That of a single target, whether it settled, and whether the fit may have hidden it.

    It maximises Cox and Reid's adjusted likelihood, l(α) − ½·log det H(α). The second term allows
    for the noise that θ has fitted, as n − p does in a variance.
    """
    from scipy.optimize import brentq

    hosts, kept = problem.hosts, problem.weight > 0
    y, weight = problem.y([0])[0][kept], problem.weight[kept]
    level = hosts.sum(y @ weight) / problem.total
    ends, alpha = np.log([LEAST / max(level, 1), MOST]), 1.0
    leverages = _leverages(problem)
    for _ in range(MOST_ROUNDS):
        # In its own unit of y, a new α is no new program.
        twin = problem.in_family(NegativeBinomial((alpha,)))
        eta = _predictor(twin, lam)
        mean, leverage = twin.likelihood.means(eta[kept]) / alpha, leverages(twin, eta, lam)[kept]

        def slope(log_alpha: float, mean: Host = mean, leverage: Host = leverage) -> float:
            own = np.exp(log_alpha)
            adjustment = own**2 / 2 * leverage @ (mean / (1 + own * mean))
            return hosts.sum(adjustment - score(own, mean, y) @ weight)

        inside = slope(ends[0]) > 0 > slope(ends[1])
        found = np.exp(brentq(slope, *ends) if inside else ends[int(slope(ends[0]) > 0)])
        alpha, before = float(found), alpha
        if abs(alpha - before) <= SETTLED * alpha:
            hidden = not inside and alpha < 1 and _loose(problem, np.array([lam]))[0]
            return alpha, True, bool(hidden)
    return alpha, False, False


def _predictor(problem: Problem, lam: float) -> Host:
    """(rows,): η at the minimum."""
    (piece,) = solve_lanes(problem, all_rows(problem.rows), np.full((1, 1), lam))
    blocks = row_blocks(np.arange(problem.rows), piece.path.frame.shape[1])
    eta = np.concatenate([predictions(piece, rows)[0, 0, 0] for rows in blocks])
    return eta + np.asarray(problem.offset)[:, 0]


def _leverages(problem: Problem) -> Callable[[Problem, Host, float], Host]:
    if min(problem.design.shape) > FACTORISED or problem.matrix_free:
        numbers = np.cumsum(problem.hosts.gather(problem.weight > 0))[problem.hosts.own]
        signs = np.random.default_rng(0).choice([-1.0, 1.0], problem.counted + 1)
        return partial(_probed, signs[numbers])
    return lambda twin, eta, lam: np.nan_to_num(Hessians(twin).leverages(eta[None], 0, lam))


def _probed(signs: Host, problem: Problem, eta: Host, lam: float) -> Host:
    """The share of a nudge to each row's offset that the fit undoes. It is right on average."""
    nudged = replace(
        problem, offset=np.asarray(problem.offset) + NUDGE * signs[:, None], patterns=None
    )
    return 1 - signs * (_predictor(nudged, lam) - eta) / NUDGE
