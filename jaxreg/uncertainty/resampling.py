"""`bootstrap`. A draw is a weight on each row, so the draws are solved together like folds."""

from collections.abc import Iterator
from typing import Any, Unpack

import numpy as np

from jaxreg.api import fit_problem
from jaxreg.assembly import SweepBuilder
from jaxreg.design.folds import Folds
from jaxreg.design.memory import check_result
from jaxreg.engine.batch import FAR
from jaxreg.engine.problem import Problem
from jaxreg.engine.solutions import Piece, for_targets
from jaxreg.engine.solvers import solve_lanes, warn_unconverged
from jaxreg.engine.status import Status
from jaxreg.inputs.kernels import refuse_kernel
from jaxreg.inputs.options import Options, fitting_function, whole_number
from jaxreg.inputs.preparation import prepared
from jaxreg.runtime.arrays import Host
from jaxreg.runtime.feedback import ConvergenceWarning, warn
from jaxreg.runtime.sizes import slices
from jaxreg.uncertainty.results import Bootstrap
from jaxreg.uncertainty.units import as_units, resample

# With fewer groups than this, the draws badly underestimate their spread.
FEW_GROUPS = 10


@fitting_function
def bootstrap(
    X: Any,
    y: Any,
    lam: Any,
    *,
    draws: int = 1000,
    groups: Any = None,
    seed: int = 0,
    **options: Unpack[Options],
) -> Bootstrap:
    """Fit the model to many resamples of the rows, all at once.

    Each draw is the `fit` of its resampled rows, which keep their weights and offsets. The draws
    show how the penalised estimate varies, and not how far the penalty has shrunk it.

    Args:
        lam: One λ, or one per target. It is the same in every draw.
        draws: How many resamples. The first ones do not depend on how many follow.
        groups: One label per row, to resample whole groups in place of rows.

    <options>

    >>> import jaxreg
    >>> from sklearn.datasets import load_diabetes
    >>> X, y = load_diabetes(return_X_y=True)
    >>> low, high = jaxreg.bootstrap(X, y, 0.1, draws=200).interval(0.95)
    >>> bool(low[0] < 0 < high[0]), bool(low[2] > 0)  # age may not matter; body mass does
    (True, True)
    """
    refuse_kernel("bootstrap", options.get("kernel"))
    draws, seed = whole_number("draws", draws, 2), whole_number("seed", seed, 0)
    problem = prepared(X, y, options, lam=lam, folds=draws)
    units = as_units(groups, problem.weight, problem.hosts)
    if groups is not None and (count := units.max() + 1) < FEW_GROUPS:
        warn(
            f"groups has only {count} groups, too few to show how groups vary, so the intervals "
            "are likely to be far too small. standard_errors allows for that. Or use finer "
            "groups, if those are independent too."
        )
    numbers = draws * problem.targets * problem.columns * (problem.X.shape[1] + 1)
    check_result(problem.dtype.itemsize * numbers, "The draws", "Use fewer draws or targets.")
    fit = fit_problem(problem, lam)
    lams = np.reshape(fit.lam, (1, -1))

    shape = draws, problem.targets
    coef = np.empty((draws, len(fit.coef), problem.targets, problem.columns), fit.coef.dtype)
    intercept, status = np.empty((*shape, problem.columns)), np.zeros(shape, np.int8)
    deficient = np.zeros(draws, bool)
    builder = SweepBuilder(problem, 1, scored=False)
    resamples = _Resamples(
        problem.starting_from(fit.coef, fit.intercept, fit.converged), units, seed, draws
    )
    for piece in resamples.solve(lams):
        builder.add(piece)
        assert isinstance(builder.coef, np.ndarray)
        k = piece.fold
        targets = piece.targets
        sound = builder.status[0, piece.targets] == Status.CONVERGED
        # What is left of a failed draw looks like an answer, and would enter any mean unnoticed.
        coef[k][:, targets] = np.where(sound[:, None], builder.coef[0][:, targets], np.nan)
        intercept[k, targets] = np.where(sound[:, None], builder.intercept[0, targets], np.nan)
        status[k, targets] = builder.status[0, targets]
        deficient[k] |= piece.deficient and sound.any()

    _warn_failed(problem, lams, status)
    status = status.reshape(draws, *np.shape(fit.converged))
    if deficient.any():
        warn(
            f"In {deficient.sum()} of {draws} draws X is rank-deficient in its unpenalised "
            "columns, as when a rare feature is not drawn. They hold the coefficients of minimum "
            "norm, which pulls the intervals towards 0. Use a positive λ and penalty factor."
        )
    return Bootstrap(
        problem.for_all_classes(coef, 0).reshape(draws, *fit.coef.shape),
        problem.for_all_classes(intercept, -FAR).reshape(draws, *np.shape(fit.intercept)),
        status == Status.CONVERGED,
        fit,
        seed,
        units,
        status,
    )


class _Resamples:
    def __init__(self, problem: Problem, units: Host, seed: int, draws: int) -> None:
        self.problem, self.units, self.seed, self.draws = problem, units, seed, draws
        self.none = np.zeros(problem.rows, bool)

    def counts(self, draw: int) -> Host:
        return resample(self.units, self.seed, draw)[self.problem.hosts.own]

    def solve(self, lams: Host) -> Iterator[Piece]:
        problem = self.problem
        if problem.setup.class_weight != "balanced":
            folds = Folds(self.draws, lambda k: (self.counts(k), self.none))
            yield from solve_lanes(problem, folds, lams)
            return
        # Every draw balances its own classes, so each target has its own weights on the rows.
        for part in slices(problem.targets, 1):
            one = problem.only(part)
            folds, grid = self._balanced(one), for_targets(lams, part)
            for piece in solve_lanes(one, folds, grid):
                yield piece._replace(targets=part)

    def _balanced(self, problem: Problem) -> Folds:
        """Counts, times what turns the whole data's class weights into the draw's."""
        codes = problem.response.values[:, 0].astype(np.intp)
        weight = problem.sample_weight
        whole = problem.class_totals(weight) / problem.hosts.total(weight)

        def pair(draw: int) -> tuple[Host, Host]:
            counts = self.counts(draw)
            totals = problem.class_totals(weight * counts)
            change = whole * totals.sum() / np.where(totals > 0, totals, 1)
            return counts * change[codes], self.none

        return Folds(self.draws, pair)


def _warn_failed(problem: Problem, lams: Host, status: Host) -> None:
    lacking = status == Status.NO_MINIMUM
    # With no other free column, only the intercept can run off.
    lacking &= bool(lams.all() and problem.penalty_factor.all() and problem.likelihood.rate)
    if lacking.any():
        what = (
            "lack a class of y"
            if problem.likelihood.classifies
            else "have only zeros, or only ones, in y"
            if problem.likelihood.domain.high == 1
            else "have only zeros in y"
        )
        warn(
            f"{lacking.any(axis=1).sum()} of {len(lacking)} draws {what}, and so have no minimum. "
            "They are NaN, `converged` says which, and intervals leave them out. With so few "
            "rows or groups of that outcome, the other draws are a rough guide at best.",
            ConvergenceWarning,
        )
    warn_unconverged(problem, lams, np.where(lacking, Status.CONVERGED, status)[:, None])
