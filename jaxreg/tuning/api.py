"""`tune_penalties`: one λ per group of features, by the gradient of the held-out loss."""

import copy
from functools import partial
from typing import Any, Unpack

import numpy as np

from jaxreg.assembly import SweepBuilder
from jaxreg.design.folds import all_rows
from jaxreg.design.memory import check_result
from jaxreg.engine.batch import FAR
from jaxreg.engine.closed_form import ClosedForm
from jaxreg.engine.problem import Problem
from jaxreg.engine.solutions import Accuracy
from jaxreg.engine.solvers import solver_for, warn_deficient
from jaxreg.engine.status import Status
from jaxreg.inputs.kernels import refuse_kernel
from jaxreg.inputs.options import Options, fitting_function
from jaxreg.inputs.preparation import prepared, remembered
from jaxreg.results import Fit, holds, plain
from jaxreg.runtime.arrays import Host
from jaxreg.selection.choice import check_losses, choose
from jaxreg.selection.search import search as search_grid
from jaxreg.selection.splits import count_of
from jaxreg.selection.validation import Validation
from jaxreg.tuning.cautions import warn_optimistic, warn_restless, warn_unseen_levels
from jaxreg.tuning.criteria import HeldOut
from jaxreg.tuning.groups import Bands, read_groups
from jaxreg.tuning.moments import ByMoments
from jaxreg.tuning.pooling import UNCOUNTED, Single, effective_rows, needs_pooling, pooled_search
from jaxreg.tuning.result import GroupFactors, Refit, Tuning
from jaxreg.tuning.search import Found, search
from jaxreg.tuning.shared.search import shared_kernels, tuned_together

# Tuning takes about as long as so many searches for one λ.
SEARCHES = 4


@fitting_function
def tune_penalties(
    X: Any,
    y: Any,
    feature_groups: Any = None,
    *,
    cv: Any = 5,
    groups: Any = None,
    seed: int = 0,
    **options: Unpack[Options],
) -> Tuning:
    """Choose one λ per group of features, and per target, by the held-out loss.

    The search starts at `cross_validate`'s best single λ and follows the loss's gradient in log λ
    to a local minimum, so it never ends worse. A group's λ multiplies its `penalty_factor`. Many
    groups' λ are drawn towards each other, and many targets of wide data share some λ.

    Args:
        feature_groups: One label per feature, or a dict from each group's label to its columns.
            By default each term and each column of levels has a λ, and the other columns share one.
        cv, groups, seed: The folds, as in `cross_validate`. `groups` labels rows, not features.

    <options>

    >>> import jaxreg, numpy as np
    >>> rng = np.random.default_rng(0)
    >>> X = rng.standard_normal((200, 30))
    >>> y = X[:, :10].sum(axis=1) + 2 * rng.standard_normal(200)
    >>> tuned = jaxreg.tune_penalties(X, y, {"signal": range(10), "noise": range(10, 30)})
    >>> tuned.feature_groups.tolist(), bool(tuned.lams[0] > 100 * tuned.lams[1])
    (['noise', 'signal'], True)
    """
    refuse_kernel("tune_penalties", options.get("kernel"))
    if isinstance(X, list | tuple) and X and all(len(getattr(x, "shape", ())) == 2 for x in X):
        raise TypeError(
            "X is a list of matrices. Join them with np.hstack, and give each one's columns in "
            "feature_groups, as in {'motion': slice(0, 100), 'meaning': slice(100, 400)}."
        )
    problem = prepared(X, y, options, folds=1 + count_of(cv), searches=SEARCHES)
    labels, membership = read_groups(feature_groups, remembered(problem))
    validation = Validation(problem, cv, groups, seed)
    problem = validation.problem
    warn_unseen_levels(validation)
    final = _blank(problem)
    with problem.tracking(problem.targets, "target"):
        single = _best_single(validation, len(labels))
        lams, rested, n_iter = _tuned(
            HeldOut.of(validation, cv), Bands(problem, membership), single, final
        )
        moved = (lams != single.lam[:, None]).any(axis=1)
        _refit(validation, moved & ~final.verified, lams, membership, final)
        failure = np.where(moved, final.worst, single.status)
        # The search's own losses were not verified. If they misled it, the start stands.
        back = np.flatnonzero(~(moved & final.verified & (final.loss <= single.loss)))
        lams[back] = single.lam[back, None]
        if len(back):
            final.store(back, _at_single(problem.only(back), single.lam[back], single.loss[back]))
    status = np.maximum(failure, final.status)
    restless = (status == Status.CONVERGED) & ~rested
    status = np.where(restless, Status.MAX_ITER, status)
    warn_restless(problem, status, restless)

    def shaped(values: Host) -> Any:
        return values if problem.response.many else plain(values[0])

    lams = lams.T if problem.response.many else lams[0]
    return Tuning(
        feature_groups=labels,
        membership=membership,
        lams=lams,
        mean_loss=shaped(problem.reported(final.loss)),
        single_lam=shaped(single.lam),
        single_loss=shaped(problem.reported(single.loss)),
        converged=shaped(status == Status.CONVERGED),
        n_iter=shaped(n_iter),
        best=_best(problem, final, lams, membership),
        _setup=validation.remembered,
        status=shaped(status),
    )


def _tuned(held_out: HeldOut, bands: Bands, single: Single, final: Refit) -> Found:
    """Every target's λ. The final fits that come cheaply are stored in `final`."""
    problem, parts = held_out.problem, []
    report = partial(problem.progress.advance, unit="target")
    pooling = needs_pooling(int(bands.movable.sum()), single.rows)
    if kernels := shared_kernels(held_out, bands, pooling):
        for found, moved, fits in tuned_together(kernels, single, report):
            parts.append(found)
            if fits:
                final.store(moved, fits)
    for part, criterion in () if kernels else held_out.criteria(bands):
        own = Single(*(field[part] for field in single))
        if pooling:
            found = pooled_search(criterion, bands, own, problem.likelihood.classifies, report)
        else:
            start = np.tile(own.lam[:, None], len(bands))
            found = search(criterion, start, *bands.limits(start), report)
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


def _blank(problem: Problem) -> Refit:
    targets, n = problem.targets, problem.X.shape[1]
    shape = targets, problem.columns
    check_result(8 * n * targets * shape[1], "The coefficients", "Tune fewer targets in one call.")
    return Refit(
        np.full(targets, np.nan),
        np.zeros((*shape, n)),
        np.zeros(shape),
        *np.full((3, targets), Status.UNKNOWN),
    )


def _refit(
    validation: Validation, wanted: Host, lams: Host, membership: Host, final: Refit
) -> None:
    """These targets' folds and all their rows, by `cross_validate`'s solvers."""
    targets = np.flatnonzero(wanted)
    points, which = np.unique(lams[targets], axis=0, return_inverse=True)
    for i, point in enumerate(points):
        some = targets[which == i]
        problem = validation.problem.only(some).with_factors(point[membership])
        own, builder = validation.on(problem), SweepBuilder(problem, 1, scored=False)
        own.weight = own.weight[..., np.minimum(some, own.weight.shape[-1] - 1)]
        curves = own.curves(np.ones(1), builder.add)
        final.store(some, _fits(builder, own.mean_loss(curves)[0], curves.status.max(axis=(0, 1))))


def _at_single(problem: Problem, lam: Host, loss: Host) -> Refit:
    """The fits on all rows at one λ for each target."""
    builder, folds = SweepBuilder(problem, 1, scored=False), all_rows(problem.rows)
    for piece in solver_for(problem, folds, lam[None], False).solve(
        lam[None], range(1), Accuracy.TOL
    ):
        builder.add(piece)
    return _fits(builder, loss, builder.status[0])


def _fits(builder: SweepBuilder, loss: Host, of_folds: Host) -> Refit:
    problem, status = builder.problem, builder.status[0]
    fit = builder.build(np.ones(1), np.zeros(1, int))[0]
    coef = fit.coef.T.reshape(problem.targets, -1, len(fit.coef))[:, problem.present]
    intercept = np.reshape(fit.intercept, (problem.targets, -1))[:, problem.present]
    return Refit(loss, coef, intercept, status, np.maximum(status, of_folds), builder.n_iter[0])


def _best(problem: Problem, final: Refit, lams: Host, membership: Host) -> Fit:
    """`lams` is (groups[, targets])."""
    many, n = problem.response.many, len(membership)
    outputs = (-1,) if many or problem.likelihood.joint else ()
    factor: Any = GroupFactors(remembered(problem).penalty_factor, membership, lams.copy())
    setup = remembered(problem)._replace(penalty_factor=factor if many else np.asarray(factor))
    found = final.status == Status.CONVERGED, final.n_iter, final.status
    converged, n_iter, status = (x if many else plain(x[0]) for x in found)
    coef = problem.for_all_classes(final.coef, 0, axis=1).reshape(-1, n).T.reshape(n, *outputs)
    intercept = problem.for_all_classes(final.intercept, -FAR)
    coef = coef.astype(problem.dtype) if holds(problem.dtype, coef, axis=0) else coef
    return Fit(coef, intercept.reshape(outputs)[()], 1.0, converged, n_iter, setup, status)


def _held_out_rows(validation: Validation) -> int:
    held_out = np.zeros(validation.problem.rows, bool)
    for k in range(validation.folds.size):
        held_out |= validation.folds.pair(k)[1] > 0
    return int(validation.problem.hosts.total(validation.problem.weight[held_out] > 0))
