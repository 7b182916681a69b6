"""`tune_penalties`: one λ per group of features, by the gradient of the held-out loss."""

import copy
from collections.abc import Iterator
from typing import Any, Unpack

import numpy as np

from jaxreg.data.arrays import Host, slices
from jaxreg.data.folds import Folds
from jaxreg.fitting.assembly import SweepBuilder
from jaxreg.fitting.feedback import ConvergenceWarning, listed, progress_bar, warn
from jaxreg.fitting.grid import default_grid
from jaxreg.fitting.lanes import warn_deficient
from jaxreg.fitting.options import Options, fitting_function
from jaxreg.fitting.problem import Problem, prepare
from jaxreg.fitting.results import Fit, plain
from jaxreg.selection.choice import choose, extended
from jaxreg.selection.validation import Curves, Validation
from jaxreg.tuning.general import Refitting
from jaxreg.tuning.groups import Bands, read_groups
from jaxreg.tuning.linear import BandedRidge, Refit, targets_that_fit
from jaxreg.tuning.passes import Table
from jaxreg.tuning.result import Tuning
from jaxreg.tuning.search import Found, Objective, search
from jaxreg.tuning.wide import KernelRidge, Kernels

# With fewer held-out rows than this for each λ, the search fits their noise.
ROWS_PER_GROUP = 10


@fitting_function
def tune_penalties(
    X: Any,
    y: Any,
    feature_groups: Any,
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
    problem = prepare(X, y, options)
    labels, membership = read_groups(
        feature_groups, problem.X.shape[1], problem.setup.feature_names
    )
    problem.require_squares("tune_penalties")
    validation = Validation(problem, cv, groups, seed)
    bands = Bands(problem, membership)
    _warn_optimistic(validation, len(labels))
    single_lam, single_loss = _best_single(validation)

    start = np.tile(single_lam[:, None], len(labels))
    (lams, rested, n_iter), final = _search(validation, cv, bands, start, single_loss)
    for t in np.flatnonzero(~final.verified).tolist():
        _store(final, slice(t, t + 1), _refit(validation, t, lams[t, membership]))
    converged = rested & final.verified
    # The search's own losses were not verified. If they misled it, the start stands.
    misled = ~(final.verified & (final.loss <= single_loss)) & (lams != start).any(axis=1)
    for t in np.flatnonzero(misled).tolist():
        lams[t] = start[t]
        _store(final, slice(t, t + 1), _refit(validation, t, lams[t, membership]))
    mean_loss = np.where((lams == start).all(axis=1), single_loss, final.loss)
    _warn_unconverged(problem, converged)

    def shaped(values: Host) -> Any:
        return values if problem.response.many else plain(values[0])

    lams = lams.T if problem.response.many else lams[0]
    return Tuning(
        feature_groups=labels,
        membership=membership,
        lams=lams,
        mean_loss=shaped(mean_loss),
        single_lam=shaped(single_lam),
        single_loss=shaped(single_loss),
        converged=shaped(converged),
        n_iter=shaped(n_iter),
        best=_best(problem, final, lams[membership]),
        _setup=problem.setup,
    )


def _mean_loss(weight: Host, curves: Curves) -> Host:
    """(λ, targets)."""
    return (weight * curves.loss).sum(axis=0) / weight.sum(axis=0)


def _best_single(validation: Validation) -> tuple[Host, Host]:
    """Each target's λ and loss, as `cross_validate` finds them."""
    grid = default_grid(validation.problem)
    grid, curves, _ = extended(validation, grid, validation.curves(grid), per_target=True)
    choice = choose(validation, curves, per_target=True)
    if curves.deficient.any():
        warn_deficient()
    losses = _mean_loss(validation.weight, curves)
    return grid[choice.best], losses[choice.best, np.arange(len(choice.best))]


def _search(
    validation: Validation, cv: Any, bands: Bands, start: Host, start_loss: Host
) -> tuple[Found, Refit]:
    """Every target's λ, and the final fits of those for which they come cheaply."""
    problem, parts = validation.problem, []
    final = _blank(problem)
    with progress_bar(problem.targets, problem.progress) as bar:
        problem.tick = lambda: bar.update(0)
        for part, objective in objectives(validation, cv, bands):
            found = search(objective, start[part], *bands.limits(start[part]), bar.update)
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
    linear, one_step = problem.likelihood.name == "linear", False
    if validation.by_rows:
        # One Newton step is exact for squares, unless each fold has its own standardisation.
        one_step = cv == "alo" or (linear and not problem.setup.standardize)
        if not one_step:
            every, rows = np.arange(problem.rows), np.flatnonzero(problem.weight)
            folds = Folds(len(rows), lambda k: (every != rows[k], every == rows[k]))
    if linear and not one_step and not problem.wide:
        for part in slices(problem.targets, targets_that_fit(problem, folds, len(bands))):
            yield part, BandedRidge(problem, folds, bands, part)
        return
    design = problem.design
    data = Kernels(problem, bands) if problem.wide else Table(problem, design.take, design.shape[1])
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
        np.zeros((*shape, problem.X.shape[1]), problem.dtype),
        np.zeros(shape, problem.dtype),
        *(np.zeros(targets, kind) for kind in (bool, bool, int)),  # type: ignore[call-arg]
    )


def _store(final: Refit, targets: slice, found: Refit) -> None:
    for array, part in zip(final, found, strict=True):
        array[targets] = part


def _refit(validation: Validation, target: int, lams: Host) -> Refit:
    """One target's folds and all its rows, by `cross_validate`'s solvers, at one λ per feature."""
    problem = validation.problem.only(slice(target, target + 1))
    problem.setup = problem.setup._replace(penalty_factor=problem.setup.penalty_factor * lams)
    problem.progress = False
    validation = copy.copy(validation)
    validation.problem = problem
    builder = SweepBuilder(problem, 1, scored=False)
    curves = validation.curves(np.ones(1), builder)
    fit = builder.build(np.ones(1), np.zeros(1, int))[0]
    weight = validation.weight[..., [min(target, validation.weight.shape[-1] - 1)]]
    return Refit(
        _mean_loss(weight, curves)[0],
        fit.coef.reshape(len(lams), -1).T[None],
        np.reshape(fit.intercept, (1, -1)),
        np.ravel(fit.converged),
        np.ravel(fit.converged) & curves.converged.all(),
        np.ravel(fit.n_iter),
    )


def _best(problem: Problem, final: Refit, lams: Host) -> Fit:
    """`lams` is (features[, targets])."""
    many, n = problem.response.many, len(lams)
    outputs = (-1,) if many or problem.likelihood.joint else ()
    setup = problem.setup._replace(penalty_factor=(lams.T * problem.setup.penalty_factor).T)
    converged, n_iter = (x if many else plain(x[0]) for x in (final.converged, final.n_iter))
    coef, intercept = final.coef.reshape(-1, n).T.reshape(n, *outputs), final.intercept
    return Fit(coef, intercept.reshape(outputs)[()], 1.0, converged, n_iter, setup)


def _warn_optimistic(validation: Validation, count: int) -> None:
    held_out = np.zeros(validation.problem.rows, bool)
    for k in range(validation.folds.size):
        held_out |= validation.folds.pair(k)[1] > 0
    rows = np.count_nonzero(validation.problem.weight[held_out])
    if count > 1 and rows < ROWS_PER_GROUP * count:
        warn(
            f"{count} groups are tuned on only {rows} held-out rows, so the λ will fit those rows' "
            "noise and mean_loss will be optimistic. Judge the model on rows that the tuning has "
            "not seen, or merge some groups."
        )


def _warn_unconverged(problem: Problem, converged: Host) -> None:
    if converged.all():
        return
    names = problem.response.names or range(problem.targets)
    failed = listed(names[t] for t in np.flatnonzero(~converged))
    warn(
        f"The tuning did not converge{f' for target {failed}' * problem.response.many}: the search "
        f"had not come to rest, or its fits missed tol={problem.tol:g}. The result is no worse "
        f"than the best single λ. The usual causes are a low max_iter (it is {problem.max_iter}), "
        "a target that never varies, and unpenalised columns that separate the classes.",
        ConvergenceWarning,
    )
