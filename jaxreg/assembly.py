"""Gather the pieces of a fit on all rows into a result in the caller's units."""

import copy

import numpy as np

from jaxreg.design.memory import check_result
from jaxreg.engine.batch import FAR
from jaxreg.engine.held_out import mean_loss
from jaxreg.engine.problem import Problem
from jaxreg.engine.solutions import Piece, RidgePath, outer_index
from jaxreg.engine.stacked import DataSet, Stacked
from jaxreg.engine.status import Status
from jaxreg.inputs.preparation import remembered
from jaxreg.inputs.setup import Setup
from jaxreg.results import Factored, Sweep, holds
from jaxreg.runtime.arrays import Host
from jaxreg.runtime.sizes import batches


def setup_of(problem: Problem, one: DataSet) -> Setup:
    """What the result for one of its data sets remembers."""
    if not isinstance(problem, Stacked):
        return remembered(problem)
    scaled = problem.stack.scaled
    mean, variance = scaled.mean[one.number], scaled.variance[one.number]
    std = np.sqrt(variance) if problem.standardize else None
    return problem.setup.with_moments(mean, variance)._replace(feature_std=std)


class SweepBuilder:
    def __init__(self, problem: Problem, count: int, scored: bool = True) -> None:
        self.problem, self.scored = problem, scored
        shape = count, problem.targets
        # A linear sweep keeps its coefficients factored.
        factored = problem.closed_form and not problem.is_mixed
        kept = min(count, 1 + min(problem.X.shape) / problem.targets) if factored else count
        size = (kept * problem.X.shape[1] + 4 * count) * problem.targets * problem.columns
        check_result(8 * size, "The coefficients", "Use fewer λ or targets, or refit=False.")
        self.coef: Host | Factored | None = None
        self.intercept = np.zeros((*shape, problem.columns))
        self.status, self.n_iter = np.zeros(shape, np.int8), np.zeros(shape, int)
        self.train_loss = np.zeros(shape)
        self.deficient = False
        self.setup: Setup | None = None

    def add(self, piece: Piece) -> None:
        problem, path = self.problem, piece.path
        where = piece.where
        self.status[where], self.n_iter[where] = piece.status, piece.n_iter
        if problem.tol < problem.finest:
            self.status[where] = np.where(piece.converged, Status.ROUNDING, piece.status)
        self.deficient |= piece.deficient
        if self.scored:
            self.train_loss[where] = mean_loss(problem, piece, np.ones(problem.rows))
        count, targets = self.status.shape
        whole = isinstance(path, RidgePath) and len(piece.lams) == count and not problem.is_mixed
        if whole and (count - 1) * targets > path.frame.shape[1] and self._add_factored(piece):
            return
        coef, n = self._expanded(), problem.X.shape[1]
        most = problem.room_for(4 * n * problem.columns)
        count, targets = piece.status.shape
        for some in batches(targets, most):
            chosen = piece.among(some)
            unit = problem.coef_unit[chosen, None]
            for part in batches(count, most / (some.stop - some.start)):
                found, intercept = problem.design.in_user_units(
                    path.frame.lift(path.at(part, some))
                )
                found, own = found * unit[..., None], outer_index(piece.lams[part], chosen)
                if not holds(coef.dtype, found, axis=3):
                    self.coef = coef = coef.astype(np.float64)
                np.moveaxis(coef, 1, 3)[own] = found
                intercept = (intercept + path.shift[some, None]) * unit
                if coef.dtype != found.dtype:  # Or a column's mean would magnify their rounding.
                    intercept += (found - found.astype(coef.dtype)) @ problem.design.origin
                self.intercept[own] = intercept

    def _expanded(self) -> Host:
        """The coefficients as an array (λ, features, targets, classes), with those found so far."""
        if not isinstance(self.coef, np.ndarray):
            count, *outputs = self.intercept.shape
            shape = count, self.problem.X.shape[1], *outputs
            check_result(8 * np.prod(shape), "The coefficients", "Use fewer λ or targets.")
            factored, self.coef = self.coef, np.zeros(shape, self.problem.dtype)
            if factored is not None:
                self.coef = np.stack([factored.at(lam) for lam in self.factored.lams[:, 0]])[
                    ..., None
                ]
        return self.coef

    def _add_factored(self, piece: Piece) -> bool:
        """Whether it could be added: every target must be in the same axes."""
        problem, path = self.problem, piece.path
        assert isinstance(path, RidgePath)
        axes, unit = path.frame, problem.coef_unit[piece.targets]
        if self.coef is None:
            basis, self.intercepts = problem.design.in_user_units(axes.lift(np.eye(axes.shape[1])))
            coords, self.factored = np.zeros((len(basis), problem.targets)), path
            self.coef = Factored(basis.T, coords, axes.fit, axes.penalty, problem.dtype.name)
        if not isinstance(self.coef, Factored) or axes is not self.factored.frame:
            return False
        self.coef.coords[:, piece.targets] = coords = path.coords.T * unit
        shrunk = self.intercepts / axes.curvature(path.lams[:, 0])
        self.intercept[:, piece.targets, 0] = shrunk @ coords + path.shift * unit
        return True

    def of(self, one: DataSet) -> "SweepBuilder":
        """That of one of the problem's data sets, in its own units."""
        if not isinstance(problem := self.problem, Stacked) or (i := one.number) is None:
            return self
        twin, scaled, single = copy.copy(self), problem.stack.scaled, one.problem
        coef = scaled.coefficients(i, np.moveaxis(self._expanded()[:, :, one.targets], 1, 3))
        coef = coef.astype(single.dtype) if holds(single.dtype, coef, axis=3) else coef
        twin.problem, twin.coef = single, np.moveaxis(coef, 3, 1)
        twin.intercept = (
            self.intercept[:, one.targets] - coef @ scaled.mean[i] * single.fit_intercept
        )
        for name in ("status", "n_iter", "train_loss"):
            setattr(twin, name, getattr(self, name)[:, one.targets])
        twin.setup = setup_of(problem, one)
        return twin

    def build(self, lams: Host, order: Host) -> Sweep:
        """`order` gives the place of each of the caller's `lams` among those that were solved."""
        problem, coef = self.problem, self.coef
        assert coef is not None
        same = np.array_equal(order, np.arange(len(self.status)))
        targets = (problem.targets,) if problem.response.many else ()
        outputs = (len(problem.present),) if problem.likelihood.joint else targets

        def shaped(array: Host, *shape: int) -> Host:
            return (array if same else array[order]).reshape(len(lams), *shape)

        return Sweep(
            lams,
            coef
            if isinstance(coef, Factored)
            else shaped(problem.for_all_classes(coef, 0), -1, *outputs),
            shaped(problem.for_all_classes(self.intercept, -FAR), *outputs),
            shaped(self.status == Status.CONVERGED, *targets),
            shaped(self.n_iter, *targets),
            shaped(problem.reported(self.train_loss), *targets),
            self.setup or remembered(problem),
            shaped(self.status, *targets),
        )
