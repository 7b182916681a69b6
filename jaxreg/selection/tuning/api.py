"""`tune_penalties`: one λ per group of features, by the gradient of the held-out loss."""

from collections.abc import Iterator
from typing import Any, Unpack

import numpy as np

from jaxreg.data.passes import Data
from jaxreg.fitting.assembly import SweepBuilder
from jaxreg.fitting.engine import causes, warn_deficient
from jaxreg.fitting.feedback import ConvergenceWarning, listed, warn
from jaxreg.fitting.options import Options, fitting_function
from jaxreg.fitting.preparation import prepared, refuse_kernel
from jaxreg.fitting.problem import Problem
from jaxreg.fitting.results import Fit, holds, plain
from jaxreg.runtime.arrays import Host, slices
from jaxreg.selection.choice import check_losses, choose
from jaxreg.selection.leave_one_out import left_out_rows, single_rows
from jaxreg.selection.search import search as search_grid
from jaxreg.selection.tuning.general import Refitting
from jaxreg.selection.tuning.groups import Bands, read_groups
from jaxreg.selection.tuning.linear import BandedRidge, Refit, targets_that_fit
from jaxreg.selection.tuning.result import Tuning
from jaxreg.selection.tuning.search import Found, Objective, search
from jaxreg.selection.tuning.wide import KernelRidge, Kernels
from jaxreg.selection.validation import Validation
from jaxreg.solvers.lanes import FAR
from jaxreg.solvers.status import Status

# With fewer held-out rows than this for each λ, the search fits their noise.
ROWS_PER_GROUP = 10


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
    to a local minimum, so it never ends worse. A group's λ multiplies its `penalty_factor`.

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
    problem = prepared(X, y, options)
    labels, membership = read_groups(feature_groups, problem.remembered)
    validation = Validation(problem, cv, groups, seed)
    bands = Bands(problem, membership)
    _warn_optimistic(validation, len(labels))
    single_lam, single_loss = _best_single(validation)

    start = np.tile(single_lam[:, None], len(labels))
    (lams, rested, n_iter), final = _search(validation, cv, bands, start, single_loss)
    for t in np.flatnonzero(~final.verified).tolist():
        _store(final, slice(t, t + 1), _refit(validation, t, lams[t, membership]))
    status = np.where(final.verified & ~rested, Status.MAX_ITER, final.worst)
    # The search's own losses were not verified. If they misled it, the start stands.
    misled = ~(final.verified & (final.loss <= single_loss)) & (lams != start).any(axis=1)
    for t in np.flatnonzero(misled).tolist():
        lams[t] = start[t]
        _store(final, slice(t, t + 1), _refit(validation, t, lams[t, membership]))
    mean_loss = np.where((lams == start).all(axis=1), single_loss, final.loss)
    _warn_unconverged(problem, status, final.verified & ~rested)

    def shaped(values: Host) -> Any:
        return values if problem.response.many else plain(values[0])

    lams = lams.T if problem.response.many else lams[0]
    return Tuning(
        feature_groups=labels,
        membership=membership,
        lams=lams,
        mean_loss=shaped(problem.reported(mean_loss)),
        single_lam=shaped(single_lam),
        single_loss=shaped(problem.reported(single_loss)),
        converged=shaped(status == Status.CONVERGED),
        n_iter=shaped(n_iter),
        best=_best(problem, final, lams[membership]),
        _setup=problem.remembered,
        status=shaped(status),
    )


def _best_single(validation: Validation) -> tuple[Host, Host]:
    """Each target's λ as `cross_validate` finds it, and its loss to `tol`."""
    grid, curves, _ = search_grid(validation, per_target=True)
    check_losses(validation, grid, curves)
    best = choose(validation, curves, per_target=True).best
    if curves.deficient.any():
        warn_deficient()
    if not validation.problem.closed_form:
        chosen, best = np.unique(best, return_inverse=True)
        grid, curves = grid[chosen], validation.curves(grid[chosen])
    return grid[best], validation.mean_loss(curves)[best, np.arange(len(best))]


def _search(
    validation: Validation, cv: Any, bands: Bands, start: Host, start_loss: Host
) -> tuple[Found, Refit]:
    """Every target's λ, and the final fits of those for which they come cheaply."""
    problem, parts = validation.problem, []
    final = _blank(problem)
    with problem.tracking(problem.targets):
        for part, objective in objectives(validation, cv, bands):
            found = search(objective, start[part], *bands.limits(start[part]), problem.tick)
            if isinstance(objective, BandedRidge):
                refit = objective.refit(found.lams)
                worse = refit.verified & (refit.loss > start_loss[part])
                if (found.lams != start[part])[worse].any():
                    found.lams[worse] = start[part][worse]
                    refit = objective.refit(found.lams)
                _store(final, part, refit)
            parts.append(found)
            del objective  # Or two would count against the memory.
    return Found(*map(np.concatenate, zip(*parts, strict=True))), final


def objectives(validation: Validation, cv: Any, bands: Bands) -> Iterator[tuple[slice, Objective]]:
    """The targets in batches, each with the cheapest way to its held-out loss and gradient."""
    problem, folds = validation.problem, validation.folds
    linear, one_step = problem.closed_form, False
    if validation.by_rows:
        # One Newton step is exact for squares, unless each fold has its own standardisation.
        one_step = cv == "alo" or (linear and not problem.setup.standardize)
        if not one_step:
            folds = single_rows(problem, left_out_rows(problem))
    if linear and not one_step and not problem.wide:
        for part in slices(problem.targets, targets_that_fit(problem, folds, len(bands))):
            yield part, BandedRidge(problem, folds, bands, part)
        return
    design, index = problem.design, problem.merged.rows if problem.merged and not one_step else None
    data = (
        Kernels(problem, bands)
        if problem.by_kernel
        else Data(design, problem.budget.copies, index, beside=problem.beside(folds.size))
    )
    for t in range(problem.targets):
        if linear and not one_step and isinstance(data, Kernels):
            yield slice(t, t + 1), KernelRidge(problem, folds, data, t)
        else:
            yield slice(t, t + 1), Refitting(problem, folds, bands, data, t, one_step)


def _blank(problem: Problem) -> Refit:
    targets = problem.targets
    shape = targets, problem.columns
    return Refit(
        np.full(targets, np.nan),
        np.zeros((*shape, problem.X.shape[1])),
        np.zeros(shape),
        *np.full((3, targets), Status.UNKNOWN),
    )


def _store(final: Refit, targets: slice, found: Refit) -> None:
    for array, part in zip(final, found, strict=True):
        array[targets] = part


def _refit(validation: Validation, target: int, lams: Host) -> Refit:
    """One target's folds and all its rows, by `cross_validate`'s solvers, at one λ per feature."""
    problem = validation.problem.only(slice(target, target + 1))
    problem.setup = problem.setup._replace(penalty_factor=problem.setup.penalty_factor * lams)
    validation, builder = validation.on(problem), SweepBuilder(problem, 1, scored=False)
    validation.weight = validation.weight[..., [min(target, validation.weight.shape[-1] - 1)]]
    curves = validation.curves(np.ones(1), builder)
    fit = problem.trimmed(builder.build(np.ones(1), np.zeros(1, int))[0])
    return Refit(
        validation.mean_loss(curves)[0],
        fit.coef.reshape(len(lams), -1).T[None],
        np.reshape(fit.intercept, (1, -1)),
        builder.status[0],
        np.maximum(builder.status[0], curves.status.max()),
        builder.n_iter[0],
    )


def _best(problem: Problem, final: Refit, lams: Host) -> Fit:
    """`lams` is (features[, targets])."""
    many, n = problem.response.many, len(lams)
    outputs = (-1,) if many or problem.likelihood.joint else ()
    setup = problem.remembered._replace(
        penalty_factor=(lams.T * problem.remembered.penalty_factor).T
    )
    found = final.status == Status.CONVERGED, final.n_iter, final.status
    converged, n_iter, status = (x if many else plain(x[0]) for x in found)
    coef = problem.for_all_classes(final.coef, 0, axis=1).reshape(-1, n).T.reshape(n, *outputs)
    intercept = problem.for_all_classes(final.intercept, -FAR)
    coef = coef.astype(problem.dtype) if holds(problem.dtype, coef, axis=0) else coef
    return Fit(coef, intercept.reshape(outputs)[()], 1.0, converged, n_iter, setup, status)


def _warn_optimistic(validation: Validation, count: int) -> None:
    held_out = np.zeros(validation.problem.rows, bool)
    for k in range(validation.folds.size):
        held_out |= validation.folds.pair(k)[1] > 0
    rows = validation.problem.hosts.total(validation.problem.weight[held_out] > 0)
    if count > 1 and rows < ROWS_PER_GROUP * count:
        warn(
            f"{count} groups are tuned on only {rows} held-out rows, so the λ will fit those rows' "
            "noise and mean_loss will be optimistic. Judge the model on rows that the tuning has "
            "not seen, or merge some groups."
        )


def _warn_unconverged(problem: Problem, status: Host, restless: Host) -> None:
    if not status.any():
        return
    names = problem.response.names or range(problem.targets)
    failed = listed(names[t] for t in np.flatnonzero(status))
    warn(
        f"The tuning did not converge{f' for target {failed}' * problem.response.many}: the result "
        "is no worse than the best single λ. "
        + "The search had not come to rest when its steps ran out. " * bool(restless.any())
        + causes(problem, status[~restless]),
        ConvergenceWarning,
    )
