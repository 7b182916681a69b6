"""Tuning by restricted marginal likelihood: the one search, with `Marginal` as its criterion."""

from functools import partial
from typing import Any

import numpy as np

from jaxreg.engine.problem import Problem
from jaxreg.engine.solvers import warn_deficient
from jaxreg.engine.status import Status
from jaxreg.runtime.arrays import EPS, Host
from jaxreg.runtime.feedback import warn
from jaxreg.tuning.groups import Bands, unit_ranks
from jaxreg.tuning.marginal import Expansion, Marginal
from jaxreg.tuning.model import FOLDS, GroupedModel, obstacle
from jaxreg.tuning.outcome import Outcome, fits_at
from jaxreg.tuning.result import Refit
from jaxreg.tuning.search import Criterion, Found, search

# A search starts where the penalty on a group's average column is this share of its curvature.
# The likelihood may have a second maximum where a group is shut off, so it starts far from there.
MILD = 0.1
# Pearson's φ and the λ are found in turn, until φ changes by less than this share.
SETTLED, MOST_ROUNDS = 1e-4, 50


def refuse_for_reml(problem: Problem, groups: Any) -> None:
    if reason := obstacle(problem):
        raise ValueError(f"cv='reml' {reason}. Instead {FOLDS}.")
    if groups is not None:
        raise ValueError(
            "cv='reml' has no folds, so it cannot honour groups. Make them a column of levels in "
            f"X, so that each has an effect of its own, or {FOLDS}."
        )


@np.errstate(all="ignore")
def by_reml(problem: Problem, membership: Host, keep_predictions: bool) -> Outcome:
    """For targets that share their weights and factors."""
    model = GroupedModel(problem, Bands(problem, membership))
    model.require_room()
    if (rows := len(model.held.rows)) <= np.count_nonzero(model.groups.factor == 0):
        raise ValueError(
            f"cv='reml' needs more rows than unpenalised columns, but there are only {rows}. "
            "Penalise more columns."
        )
    if not problem.likelihood.dispersed and problem.total < 2:
        raise ValueError(
            f"For this family, cv='reml' takes a weight as a number of rows, but sample_weight "
            f"sums to {problem.total:.3g}. Divide it by its mean, or {FOLDS}."
        )
    if not model.kept.all():
        warn_deficient()
    outcome = Outcome.blank(problem, len(model.bands), keep_predictions)
    starts = _starts(model, membership)
    for t in range(problem.targets):
        _tune(Marginal(model, t), starts, t, outcome)
        if not outcome.final.verified[t]:
            own = problem.only([t]).with_factors(outcome.lams[t, membership])
            outcome.final.store([t], fits_at(own, np.ones(1), outcome.final.loss[[t]]))
        problem.progress.advance(1, "target")
    outcome.status[:] = outcome.final.status
    floor = 2 * model.bands.span()[0]
    if problem.likelihood.classifies and ((outcome.lams <= floor) & model.bands.movable).any():
        warn(
            "A λ has fallen to its lower limit, as when a term separates the classes. The marginal "
            f"likelihood then has no maximum, and that term's size means nothing. Instead {FOLDS}."
        )
    return outcome


def _starts(model: GroupedModel, membership: Host) -> Host:
    """(starts, groups). Where a group's columns have unlike units, each may have a maximum."""
    problem, bands = model.problem, model.bands
    ranks = problem.design.widen(unit_ranks(problem, membership, problem.setup.encoding))
    crowding = np.maximum(bands.total((bands.strength > 0) * 1.0) / problem.counted, 1)
    scales = np.array([bands.scale(ranks >= rank) for rank in np.unique(ranks)])
    return MILD * crowding * np.where(scales > 0, scales, scales[0])


def _tune(marginal: Marginal, starts: Host, t: int, outcome: Outcome) -> None:
    bands, movable = marginal.model.bands, marginal.model.bands.movable
    low, high = np.where(movable, bands.span(), 1)
    start, *others = np.where(movable, starts, 1).clip(low, high)
    found = _minimum(marginal, start, low, high)
    # A group at a time, since the groups' best starts need not be of the same rank.
    for other, k in ((own, k) for own in others for k in np.flatnonzero(own != start)):
        dispersion, trial = marginal.dispersion, found.lams[0].copy()
        trial[k] = other[k]
        rival = _minimum(marginal, trial, low, high)
        if _value(marginal, rival.lams[0]) < _value(marginal, found.lams[0]):
            found = rival._replace(n_iter=rival.n_iter + found.n_iter)
        else:
            marginal.dispersion = dispersion
    at, value = marginal.at(found.lams[0]), _value(marginal, found.lams[0])
    lam = np.exp(np.log(at.lams[movable]).mean()) if at and movable.any() else 1.0

    single = at
    if at and movable.sum() > 1:
        dispersion = marginal.dispersion
        # The median, unlike the mean, is not dragged along by a group that is shut off.
        lam = np.exp(np.median(np.log(np.minimum(at.lams, start / MILD**2)[movable])))
        ends = np.array([[lam], [low[movable].min()], [high[movable].max()]])
        lam = _minimum(marginal, *ends).lams[0, 0]
        single, marginal.dispersion = marginal.at(np.full(len(bands), lam)), dispersion
        if single and _value(marginal, single.lams) < value:  # The first was a lesser maximum.
            found = _minimum(
                marginal, single.lams, *(x[0] for x in bands.limits(single.lams[None]))
            )
            at = marginal.at(found.lams[0])
    outcome.lams[t], outcome.single_lam[t] = np.where(movable, found.lams[0], lam), lam
    outcome.rested[t], outcome.n_iter[t] = found.rested[0], found.n_iter[0]
    if single:
        outcome.single_loss[t] = marginal.mean_loss(marginal.left_out(single))
    if at:
        _record(marginal, at, t, outcome)


def _value(marginal: Marginal, lams: Host) -> float:
    return float(marginal(lams[None], np.zeros(1, int))[0][0])


def _tied(criterion: Criterion, groups: int, lam: Host, targets: Host) -> tuple[Host, ...]:
    """The criterion of one λ for all the groups."""
    value, grad, hessian = criterion(np.tile(lam, groups), targets)
    return value, grad.sum(axis=1, keepdims=True), hessian.sum(axis=(1, 2), keepdims=True)


def _minimum(marginal: Marginal, start: Host, low: Host, high: Host) -> Found:
    """From a λ for each group, or from one that they all share."""
    likelihood, groups, n_iter = marginal.likelihood, marginal.model.groups.size, np.zeros(1, int)
    estimated = likelihood.dispersed and not likelihood.quadratic

    def searched(criterion: Criterion, start: Host) -> Found:
        own = criterion if len(start) == groups else partial(_tied, criterion, groups)
        return search(own, start[None], low[None], high[None], lambda count: None)

    at = None if likelihood.quadratic else marginal.near(np.resize(start, groups))
    for _ in range(MOST_ROUNDS):
        if at:
            marginal.dispersion = dispersion = max(marginal.pearson(at), EPS)
            # Most of the way is found on the quadratic model, whose steps do not read the rows.
            start = searched(marginal.working, start).lams[0]
        found = searched(marginal, start)
        start, n_iter = found.lams[0], n_iter + found.n_iter
        at = marginal.at(np.resize(start, groups))
        if (
            not (estimated and at)
            or abs(marginal.pearson(at) - dispersion) <= SETTLED * dispersion + EPS
        ):
            return found._replace(n_iter=n_iter)
    return Found(found.lams, np.zeros(1, bool), n_iter)


def _record(marginal: Marginal, at: Expansion, t: int, outcome: Outcome) -> None:
    problem = marginal.model.problem
    eta = marginal.left_out(at)
    outcome.final.loss[t] = marginal.mean_loss(eta)
    if outcome.predictions is not None:
        means = marginal.likelihood.means(eta)[0] * problem.unit[t]
        outcome.predictions[t, marginal.model.held.rows, 0] = means
    outcome.describe(t, marginal, at, marginal.final_dispersion(at))
    if (theta := marginal.polished(at)) is not None:
        coef, intercept = problem.design.in_user_units(theta * problem.coef_unit[t])
        fit = outcome.final.loss[t], coef, intercept, Status.CONVERGED, Status.CONVERGED, 1
        outcome.final.store(t, Refit(*fit))  # type: ignore[arg-type]
