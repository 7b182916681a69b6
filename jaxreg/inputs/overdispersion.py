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
# A fit that spends more degrees of freedom than the first share of the rows may hide the noise. It
# may spend up to the second, where the marginal likelihood shows that the signal needs them.
SPENT, MOST_SPENT = 1 / 5, 2 / 3
# λ is lowered while its next estimate is at most this share of it.
LOWER = 0.8
# With more rows and features than this, the leverages come from a probe, and not from the Hessian.
FACTORISED = 500
# The probe moves η by so much. It needs the fits to a small share of that.
NUDGE = 1e-2


def _loose(problem: Problem, lams: Host, share: float = SPENT) -> Host:
    """Which λ may leave too little noise, by a bound from the Hessian's diagonal."""
    design = problem.design
    curvature = (
        design.widen(design.spread / design.scale) ** 2 * problem.total * typical_curvature(problem)
    )
    ridge = lams[:, None] * problem.factor(problem.weight)
    spent = np.divide(curvature, curvature + ridge, out=0 * ridge, where=curvature > 0).sum(axis=1)
    return spent > share * problem.counted


def pilots(problem: Problem, lams: Host) -> Host:
    """(2, 1): the least of these λ that surely leaves enough noise, and the least that may."""
    loose = [_loose(problem, lams, share).sum() for share in (SPENT, MOST_SPENT)]
    return np.sort(lams)[np.minimum(loose, len(lams) - 1), None]


def estimate(problem: Problem, first: Host, least: Host) -> Host:
    """(targets,): each one's α, jointly with its θ, at a λ between these."""
    problem = replace(problem, tol=min(problem.tol, SETTLED / 100), dtype=F64)
    _ = problem.design  # The targets share it.
    first, least = (np.broadcast_to(lam, problem.targets) for lam in (first, least))
    found = [_lowering(problem.only([t]), first[t], least[t]) for t in range(problem.targets)]
    alpha, settled, absorbed = np.transpose(found)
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


def _lowering(problem: Problem, lam: float, least: float) -> tuple[float, bool, bool]:
    """Estimate α at falling λ, since signal that a large λ leaves unfitted counts as noise."""
    found, share = _alpha(problem, lam)
    while lam > least and 0 < share < LOWER:
        (alpha, settled, hidden), share = _alpha(problem, lam := max(lam * share, least))
        if hidden or not settled:
            break
        found = alpha, settled, hidden
    return found


@np.errstate(invalid="ignore", divide="ignore")
def _alpha(problem: Problem, lam: float) -> tuple[tuple[float, bool, bool], float]:
    """That of a single target, whether it settled, and whether the fit may have hidden it. Then
    the marginal likelihood's next λ as a share of this: the effective parameters over λ·θᵀPθ.

    It maximises Cox and Reid's adjusted likelihood, l(α) − ½·log det H(α). The second term allows
    for the noise that θ has fitted, as n − p does in a variance.
    """
    from scipy.optimize import brentq

    hosts, kept = problem.hosts, problem.weight > 0
    y, weight = problem.y([0])[0][kept], problem.weight[kept]
    level = hosts.sum(y @ weight) / problem.total
    ends, alpha = np.log([LEAST / max(level, 1), MOST]), 1.0
    leverages = _leverages(problem)
    # Weights count rows, unless they average under 1. Then a row is still one observation.
    unit = min(problem.total / problem.counted, 1)
    for _ in range(MOST_ROUNDS):
        # In its own unit of y, a new α is no new program.
        twin = problem.in_family(NegativeBinomial((alpha,)))
        eta = _predictor(twin, lam)
        mean, leverage = twin.likelihood.means(eta[kept]) / alpha, leverages(twin, eta, lam)[kept]
        leverage = unit * leverage

        def slope(log_alpha: float, mean: Host = mean, leverage: Host = leverage) -> float:
            own = np.exp(log_alpha)
            adjustment = own**2 / 2 * leverage @ (mean / (1 + own * mean))
            return hosts.sum(adjustment - score(own, mean, y) @ weight)

        inside = slope(ends[0]) > 0 > slope(ends[1])
        found = np.exp(brentq(slope, *ends) if inside else ends[int(slope(ends[0]) > 0)])
        alpha, before = float(found), alpha
        if abs(alpha - before) <= SETTLED * alpha:
            hidden = not inside and alpha < 1 and _loose(problem, np.array([lam]))[0]
            # At the minimum, the penalty's gradient balances the loss's.
            moved = (eta - np.asarray(twin.offset)[:, 0])[kept]
            size = hosts.sum(weight * (y - mean) / (1 + alpha * mean) @ moved)
            free = problem.fit_intercept + np.count_nonzero(problem.penalty_factor == 0)
            return (alpha, True, bool(hidden)), (hosts.total(leverage) - unit * free) / size
    return (alpha, False, False), np.nan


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
