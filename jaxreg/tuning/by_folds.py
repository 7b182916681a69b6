"""Tuning by the held-out loss: from the best single λ to the verified fits at the groups' own."""

import copy
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from jaxreg.assembly import SweepBuilder
from jaxreg.design.folds import Folds, all_rows
from jaxreg.engine.closed_form import ClosedForm
from jaxreg.engine.problem import Problem
from jaxreg.engine.solutions import Accuracy
from jaxreg.engine.solvers import solver_for, warn_deficient
from jaxreg.engine.status import Status
from jaxreg.runtime.arrays import Host
from jaxreg.selection.choice import check_losses, choose
from jaxreg.selection.search import search as search_grid
from jaxreg.selection.validation import Validation
from jaxreg.tuning.cautions import warn_optimistic
from jaxreg.tuning.criteria import HeldOut
from jaxreg.tuning.groups import Bands
from jaxreg.tuning.marginal import Marginal
from jaxreg.tuning.model import GroupedModel, obstacle
from jaxreg.tuning.moments import ByMoments
from jaxreg.tuning.outcome import Outcome, fits_at, fits_of
from jaxreg.tuning.pooling import UNCOUNTED, Single, effective_rows, pooled_search, precisions
from jaxreg.tuning.result import Refit
from jaxreg.tuning.search import Found
from jaxreg.tuning.shared.search import shared_kernels, tuned_together

# The terms are described for at most so many targets, and so many multiplications in all.
DESCRIBED, DESCRIPTION = 100, 1e10


def by_folds(validation: Validation, cv: Any, membership: Host, keep_predictions: bool) -> Outcome:
    """For targets that share their weights and factors."""
    problem = validation.problem
    outcome = Outcome.blank(problem, membership.max() + 1, keep_predictions)
    final, single = outcome.final, _best_single(validation, membership.max() + 1)
    bands = Bands(problem, membership)
    lams, outcome.rested[:], outcome.n_iter[:] = _tuned(
        HeldOut.of(validation, cv), bands, single, final
    )
    moved = (lams != single.lam[:, None]).any(axis=1)
    for some, own in _at_points(validation, moved & ~final.verified, lams, membership):
        builder = SweepBuilder(own.problem, 1, scored=False)
        curves = own.curves(np.ones(1), builder.add)
        final.store(
            some, fits_of(builder, own.mean_loss(curves)[0], curves.status.max(axis=(0, 1)))
        )
    failure = np.where(moved, final.worst, single.status)
    # The search's own losses were not verified. If they misled it, the start stands.
    back = np.flatnonzero(~(moved & final.verified & (final.loss <= single.loss)))
    lams[back] = single.lam[back, None]
    if len(back):
        final.store(back, fits_at(problem.only(back), single.lam[back], single.loss[back]))
    outcome.lams[:], outcome.status[:] = lams, np.maximum(failure, final.status)
    outcome.single_lam[:], outcome.single_loss[:] = single.lam, single.loss
    if outcome.predictions is not None:
        for some, own in _at_points(validation, np.ones(len(lams), bool), lams, membership):
            outcome.predictions[some] = own.predictions(np.ones(1)).swapaxes(0, 1)
    _describe(problem, bands, outcome)
    return outcome


def restricted(validation: Validation, problem: Problem, cv: Any) -> Validation:
    """For some targets with their own weights: the folds that both train and test them."""
    if validation.by_rows:
        return Validation(problem, cv, None, 0)
    folds, present = validation.folds, problem.weight > 0
    sides = np.array([np.array(folds.pair(k)) @ (present * 1.0) for k in range(folds.size)])
    kept = np.flatnonzero(problem.hosts.sum(sides).all(axis=1))
    if len(kept) < folds.size:
        folds = Folds(len(kept), lambda k: validation.folds.pair(kept[k]))
    return Validation(problem, folds, None, 0)


def _at_points(
    validation: Validation, wanted: Host, lams: Host, membership: Host
) -> Iterator[tuple[Host, Validation]]:
    """Each set of these targets that have the same λ, and their folds with those as factors."""
    targets = np.flatnonzero(wanted)
    points, which = np.unique(lams[targets], axis=0, return_inverse=True)
    for i, point in enumerate(points):
        some = targets[which == i]
        own = validation.on(validation.problem.only(some).with_factors(point[membership]))
        own.weight = own.weight[..., np.minimum(some, own.weight.shape[-1] - 1)]
        yield some, own


@np.errstate(all="ignore")
def _describe(problem: Problem, bands: Bands, outcome: Outcome) -> None:
    """Each target's terms and φ, where its Hessian is cheap."""
    if problem.targets > DESCRIBED or obstacle(problem):
        return
    if model := GroupedModel.within(problem, bands, DESCRIPTION / problem.targets):
        for t in np.flatnonzero(outcome.final.status == Status.CONVERGED).tolist():
            fit = (x[t, 0] / problem.coef_unit[t] for x in outcome.final[1:3])
            marginal = Marginal(model, t, problem.design.in_own_units(*fit))
            if at := marginal.at(outcome.lams[t]):
                outcome.describe(t, marginal, at)


def _tuned(held_out: HeldOut, bands: Bands, single: Single, final: Refit) -> Found:
    """Every target's λ. The final fits that come cheaply are stored in `final`."""
    problem, parts = held_out.problem, []
    report = partial(problem.progress.advance, unit="target")
    precision = precisions(problem, bands, single)
    if kernels := shared_kernels(held_out, bands, bool(precision.any())):
        for found, moved, fits in tuned_together(kernels, single, precision, report):
            parts.append(found)
            if fits:
                final.store(moved, fits)
    for part, criterion in () if kernels else held_out.criteria(bands):
        own, classifies = Single(*(x[part] for x in single)), problem.likelihood.classifies
        found = pooled_search(criterion, bands, own, precision[part], classifies, report)
        if isinstance(criterion, ByMoments):
            final.store(part, criterion.refit(found.lams))
        parts.append(found)
        del criterion  # Or two would count against the memory.
    return Found(*map(np.concatenate, zip(*parts, strict=True)))


def _best_single(validation: Validation, groups: int) -> Single:
    """Each target's λ as `cross_validate` finds it, with its loss to `tol`."""
    validation = copy.copy(validation)  # So that its solver's matrices go when this returns.
    grid, curves, *_ = search_grid(validation, per_target=True)
    check_losses(validation, grid, curves)
    best = choose(validation, curves, per_target=True).best
    if curves.deficient.any():
        warn_deficient(only_folds=not _is_deficient(validation.problem, grid[-1:]))
    if not validation.problem.closed_form:
        chosen, best = np.unique(best, return_inverse=True)
        grid, curves = grid[chosen], validation.curves(grid[chosen])
    at = best, np.arange(len(best))
    held_out, solver = _held_out_rows(validation), validation.solver()
    rows = np.full(len(best), float(held_out))
    if groups > UNCOUNTED:
        axes = solver.kernel_axes() if isinstance(solver, ClosedForm) else None
        rows = effective_rows(validation.problem, grid[best], held_out, axes)
    warn_optimistic(held_out, float(np.median(rows)), groups)
    return Single(grid[best], validation.mean_loss(curves)[at], curves.status.max(axis=0)[at], rows)


def _is_deficient(problem: Problem, lam: Host) -> bool:
    """Whether the free columns depend on each other over all the rows."""
    folds = all_rows(problem.rows)
    solver = solver_for(problem.only(slice(0, 1)), folds, lam, False)
    return any(piece.deficient for piece in solver.solve(lam[None], range(1), Accuracy.TOL))


def _held_out_rows(validation: Validation) -> int:
    held_out = np.zeros(validation.problem.rows, bool)
    for k in range(validation.folds.size):
        held_out |= validation.folds.pair(k)[1] > 0
    return int(validation.problem.hosts.total(validation.problem.weight[held_out] > 0))
