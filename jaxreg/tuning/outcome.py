"""What tuning has found for some targets, before it is put in the caller's shapes."""

from typing import Any, NamedTuple

import numpy as np

from jaxreg.assembly import SweepBuilder
from jaxreg.design.folds import all_rows
from jaxreg.design.memory import check_result
from jaxreg.engine.problem import Problem
from jaxreg.engine.solutions import Accuracy
from jaxreg.engine.solvers import solver_for
from jaxreg.engine.status import Status
from jaxreg.runtime.arrays import Host
from jaxreg.tuning.marginal import Expansion, Marginal
from jaxreg.tuning.result import Refit


class Outcome(NamedTuple):
    """Each array's first axis is the targets. What is not known is NaN."""

    final: Refit
    lams: Host  # (targets, groups)
    single_lam: Host
    single_loss: Host
    status: Host  # of the fits
    rested: Host  # whether the search came to rest
    n_iter: Host
    dispersion: Host
    freedom: Host  # (targets, groups)
    spread: Host  # (targets, groups)
    predictions: Host | None  # (targets, rows, classes)

    @staticmethod
    def blank(problem: Problem, groups: int, keep_predictions: bool) -> "Outcome":
        targets, n, classes = problem.targets, problem.X.shape[1], problem.columns
        rows = problem.hosts.rows * keep_predictions
        what = "The coefficients" + " and predictions" * keep_predictions
        check_result(8 * (n + rows) * targets * classes, what, "Tune fewer targets in one call.")
        final = Refit(
            np.full(targets, np.nan),
            np.zeros((targets, classes, n)),
            np.zeros((targets, classes)),
            *np.full((3, targets), Status.UNKNOWN),
        )
        return Outcome(
            final,
            lams=np.ones((targets, groups)),
            single_lam=np.ones(targets),
            single_loss=np.full(targets, np.nan),
            status=np.full(targets, Status.UNKNOWN),
            rested=np.zeros(targets, bool),
            n_iter=np.zeros(targets, int),
            dispersion=np.full(targets, np.nan),
            freedom=np.full((targets, groups), np.nan),
            spread=np.full((targets, groups), np.nan),
            predictions=np.full((targets, rows, len(problem.present)), np.nan) if rows else None,
        )

    def store(self, targets: Any, found: "Outcome") -> None:
        self.final.store(targets, found.final)
        for array, part in zip(self[1:], found[1:], strict=True):
            if array is not None:
                array[targets] = part

    def describe(
        self, t: int, marginal: Marginal, at: Expansion, dispersion: float | None = None
    ) -> None:
        """Note a target's terms at its final λ, and its φ, which by default is Pearson's."""
        unit = marginal.model.problem.coef_unit[t]
        self.freedom[t], self.spread[t] = marginal.terms(at)
        self.spread[t] *= unit
        self.dispersion[t] = (marginal.pearson(at) if dispersion is None else dispersion) * unit**2


def fits_at(problem: Problem, lam: Host, loss: Host) -> Refit:
    """The fits on all rows at one λ for each target."""
    builder, folds = SweepBuilder(problem, 1, scored=False), all_rows(problem.rows)
    solver = solver_for(problem, folds, lam[None], False)
    for piece in solver.solve(lam[None], range(1), Accuracy.TOL):
        builder.add(piece)
    return fits_of(builder, loss, builder.status[0])


def fits_of(builder: SweepBuilder, loss: Host, of_folds: Host) -> Refit:
    problem, status = builder.problem, builder.status[0]
    fit = builder.build(np.ones(1), np.zeros(1, int))[0]
    coef = fit.coef.T.reshape(problem.targets, -1, len(fit.coef))[:, problem.present]
    intercept = np.reshape(fit.intercept, (problem.targets, -1))[:, problem.present]
    return Refit(loss, coef, intercept, status, np.maximum(status, of_folds), builder.n_iter[0])
