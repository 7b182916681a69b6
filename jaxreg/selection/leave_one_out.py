"""Leave-one-out: in closed form for the linear family, by lanes or by one Newton step otherwise.

Each is a `Solver` of two folds. Fold 0 predicts every row from the others, and fold 1 is the fit on
all rows.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from jaxreg.design.dense import DenseBlock
from jaxreg.design.folds import Folds, all_rows
from jaxreg.design.kernel import KernelSpectrum
from jaxreg.design.layout import Layout
from jaxreg.design.passes import Data
from jaxreg.design.spectral import FACTORED, Axes, GramSpectrum
from jaxreg.engine.closed_form import ClosedForm, Targets
from jaxreg.engine.held_out import predictions
from jaxreg.engine.hessian import Hessians
from jaxreg.engine.problem import Problem
from jaxreg.engine.solutions import (
    LOSS_ERROR,
    Accuracy,
    Path,
    Piece,
    RidgePath,
    Solver,
    for_targets,
)
from jaxreg.engine.solvers import solver_for
from jaxreg.engine.status import Status
from jaxreg.runtime.arrays import Host, Tensor, namespace
from jaxreg.runtime.programs import staged
from jaxreg.runtime.sizes import batches, row_blocks

# Limits on leave-one-out by refitting: rows, and rows × targets.
MOST_ROWS, MOST_FITS = 2_000, 20_000
# How many rows the closed form may hand over to refitting.
MOST_REFITS = 200


def scheme(problem: Problem, name: str) -> Callable[..., Solver]:
    """The method for `cv="loo"` or `cv="alo"`, or a refusal."""
    likelihood, rows = problem.likelihood, problem.counted
    if rows < 2:
        raise ValueError(f"cv={name!r} needs at least two rows with a positive weight.")
    if likelihood.quadratic and (name == "alo" or not problem.standardize):
        return ByLeverage
    if name == "alo" and likelihood.joint:
        raise ValueError("cv='alo' is not available for softmax. Use a number of folds.")
    if name == "loo" and (rows > MOST_ROWS or rows * problem.targets > MOST_FITS):
        raise ValueError(
            f"cv='loo' refits this model once per row, and is limited to {MOST_ROWS:,} rows and "
            f"{MOST_FITS:,} rows × targets; you have {rows:,} × {problem.targets:,}. Use "
            + ("a number of folds." if likelihood.joint else "cv='alo', its fast approximation.")
        )
    return ByLanes if name == "loo" else OneStep


def can_leave(problem: Problem) -> Host:
    """Which rows may be left out: any but the only one of a class."""
    if not problem.labelled:
        return np.ones(problem.rows, bool)
    return (problem.class_totals(problem.weight > 0) != 1)[problem.response.values[:, 0]]


def left_out_rows(problem: Problem) -> Host:
    """Those that are, numbered among all the hosts'. A metric counts a class without weight too."""
    return problem.hosts.numbers(np.flatnonzero(problem.sample_weight * can_leave(problem)))


@dataclass
class Table(Path):
    """Predictions that are already known: `coords` is η, (classes, λ, targets, rows)."""

    one_model = False

    @property
    def layout(self) -> Layout:
        return self.frame.layout.in_memory()

    def rows(self, index: Host) -> Host:
        return index

    def predictor(self, lams: slice, targets: slice) -> Callable[[Host], Host]:
        return lambda index: self.coords[:, lams, targets][..., index]


class _Scheme:
    def __init__(self, problem: Problem, solver: Solver) -> None:
        self.problem, self.solver = problem, solver
        self.pace, self.ceiling, self.floor = solver.pace, solver.ceiling, solver.floor
        self.audit, self.prove_below = solver.audit, solver.prove_below


def single_rows(problem: Problem, rows: Host) -> Folds:
    """A fold that holds out each of these rows, which are numbered among all the hosts'."""
    every = np.r_[problem.hosts.own]
    return Folds(len(rows), lambda k: (every != rows[k], every == rows[k]))


def _tabulate(piece: Piece, row: int | None, place: Any, eta: Host, status: Host) -> None:
    """`row` is None where it is another host's."""
    where = piece.where
    if row is not None:
        eta[..., place][:, *where] = predictions(piece, np.array([row]))[..., 0]
    status[where] = np.where(piece.converged, status[where], piece.status)


class ByLanes(_Scheme):
    def __init__(self, problem: Problem, lams: Host | None) -> None:
        self.rows = left_out_rows(problem)
        folds = single_rows(problem, self.rows).and_all_rows(problem.rows)
        super().__init__(problem, solver_for(problem, folds, lams, scored=False))

    def solve(self, lams: Host, folds: range, accuracy: Accuracy) -> Iterator[Piece]:
        problem, rows, last = self.problem, self.rows, len(self.rows)
        own = range(0 if 0 in folds else last, last + (1 in folds))
        most = problem.room_for(problem.columns * problem.targets * problem.hosts.most, 1 / 2)
        for part in batches(len(lams), most if 0 in folds else np.inf):
            shape = part.stop - part.start, problem.targets
            eta, status = np.zeros((problem.columns, *shape, problem.rows)), np.zeros(shape, int)
            for piece in self.solver.solve(lams[part], own, accuracy):
                if piece.fold < last:
                    row = problem.hosts.place(rows[piece.fold])
                    _tabulate(piece, row, row, eta, status)
                else:
                    yield piece._replace(fold=1, lams=piece.lams + part.start)
            if 0 in folds:
                table, targets = Table(problem.design, eta, np.zeros(0)), slice(0, problem.targets)
                yield Piece(0, np.r_[part], targets, table, status, 0 * status, False)


class OneStep(_Scheme):
    def __init__(self, problem: Problem, lams: Host | None) -> None:
        super().__init__(problem, solver_for(problem, all_rows(problem.rows), lams))
        self.hessians = Hessians(problem)

    def solve(self, lams: Host, folds: range, accuracy: Accuracy) -> Iterator[Piece]:
        # The step assumes a minimum, so it is never taken from a rough one.
        accuracy = Accuracy.TOL if accuracy == Accuracy.LOSS else accuracy
        for piece in self.solver.solve(lams, range(1), accuracy):
            if 1 in folds:
                yield piece._replace(fold=1)
            for t in range(piece.status.shape[1] * (0 in folds)):
                most = self.problem.room_for(8 * self.problem.hosts.most)
                for part in batches(len(piece.lams), most):
                    yield self._left_out(piece, part, t, lams)

    def _left_out(self, piece: Piece, part: slice, t: int, lams: Host) -> Piece:
        problem, target, where = self.problem, piece.targets.start + t, (part, slice(t, t + 1))
        path = replace(piece.path, coords=piece.path.coords[where], shift=np.zeros(1))
        status, n_iter = piece.status[where], piece.n_iter[where]
        some = Piece(0, piece.lams[part], slice(target, target + 1), path, status, n_iter, False)
        blocks = row_blocks(np.arange(problem.rows), path.frame.shape[1] + len(status))
        eta = np.concatenate([predictions(some, rows) for rows in blocks], axis=-1)
        offsets = problem.offsets([target])
        offset = 0 if offsets is None else offsets[0, 0]
        for i, lam in enumerate(for_targets(lams, [target])[some.lams, 0]):
            eta[:, i, 0] = self.hessians.left_out(eta[:, i, 0] + offset, target, lam) - offset
            problem.tick()
        wild = (
            problem.hosts.total(~np.isfinite(eta[0][..., problem.weight * can_leave(problem) > 0]))
            > 0
        )
        status = np.where(wild & some.converged, Status.ROUNDING, status)
        return some._replace(path=Table(path.frame, eta, path.shift), status=status)


class LeftOut(RidgePath):
    """Row i's residual, left out, is eᵢ / (1 − hᵢ): its residual over one minus its leverage.

    Where a row can be fitted exactly, both vanish with λ and would cancel. Exact axes avoid that:
    each is written as its value at λ = 0, which is known to be zero for such a row, plus a sum
    that is proportional to λ.
    """

    one_model = False

    def __init__(self, targets: Targets, axes: Axes, coords: Host, lams: Host, exact: bool) -> None:
        super().__init__(axes, coords, targets.shift, lams)
        self.targets, self.exact, self.weight = targets, exact, targets.problem.weight
        self.refitted: dict[int, Host] = {}
        self.gap = np.ones(len(self.weight)) * (not isinstance(axes, KernelSpectrum))
        if exact and self.gap.any():
            self.gap -= self._leverage(1 / axes.fit[None])[0]
            self.gap[self.gap <= np.minimum(axes.inexact(np.zeros(())), 1e-9)] = 0

    def _leverage(self, filters: Host) -> Host:
        """(filters, rows)."""
        data = Data(self.frame, beside=len(filters))
        return self.weight * data.join(data.squares(filters))

    def _filters(self, lams: Host) -> Host:
        """(*λ, axes): what each axis adds to the residual and the gap, per unit of its own."""
        fit, penalty = self.frame.fit, self.frame.penalty
        if not self.exact:
            return -1 / self.frame.curvature(lams)
        # At λ = 0 only the ratio matters, so any λ too small to change the fit will do.
        least = 1e-40 / ((penalty / fit).max(initial=0) or 1)
        ridge = np.maximum(lams, least)[..., None] * penalty
        return ridge / (fit + ridge) / fit

    def doubtful(self, lam: float, tol: float) -> Host:
        """The rows whose gap is too close to its own rounding error at this λ."""
        filters = self._filters(np.array([lam]))
        gap, error = self.gap + self._leverage(filters)[0], self.frame.inexact(np.array(lam))
        if self.exact:
            shrunk, rounding = filters[0] * self.frame.fit, FACTORED * self.frame.rounding[1]
            kept = (rounding * (1 - shrunk)).max(initial=0) + FACTORED
            error = np.where(self.gap == 0, (rounding * shrunk).max(initial=0), kept)
        return self.frame.layout.hosts.numbers(
            np.flatnonzero(~(gap * tol > error) & (self.weight > 0))
        )

    def rows(self, index: Host) -> Any:
        block, put = self.frame.load(index), self.layout.put
        y, gap = np.ascontiguousarray(self.targets.take(index)), self.gap[index]
        fitted = self.coords / self.frame.fit if self.exact and self.gap.any() else None
        rows = put(y, 1), put(gap, 0), put(self.weight[index], 0)
        return index, staged(_prepared)(block, *rows, self.shift, fitted)

    def predictor(self, lams: slice, targets: slice) -> Callable[[Any], Tensor]:
        filters = self._filters(for_targets(self.lams[lams], targets))
        changes = self.coords[targets] * filters

        def predict(rows: Any) -> Tensor:
            index, own = rows
            own = own._replace(y=own.y[targets], residual=own.residual[targets])
            with np.errstate(all="ignore"):
                eta = staged(_left_out)(own, filters, changes)
            if self.refitted:
                eta = np.array(eta)
                for place in np.flatnonzero(np.isin(index, list(self.refitted))):
                    eta[..., place] = self.refitted[index[place]][:, lams, targets]
            return eta

        return predict


class _Rows(NamedTuple):
    """What all λ share."""

    block: DenseBlock
    squares: DenseBlock
    weight: Tensor
    gap: Tensor
    y: Tensor
    residual: Tensor


def _prepared(
    block: DenseBlock, y: Tensor, gap: Tensor, weight: Tensor, shift: Tensor, fitted: Tensor
) -> _Rows:
    residual = (y if fitted is None else y - block.predict(fitted)) * (gap != 0)
    return _Rows(block, block.squared(), weight, gap, y + shift[:, None], residual)


def _left_out(rows: _Rows, filters: Tensor, changes: Tensor) -> Tensor:
    gap, eta = rows.gap + rows.weight * rows.squares.predict(filters), rows.block.predict(changes)
    eta += rows.residual
    eta *= namespace(gap).where(rows.weight > 0, -1 / gap, 0)
    eta += rows.y
    return eta[None]


class ByLeverage(_Scheme):
    def __init__(self, problem: Problem, lams: Host | None) -> None:
        self.closed = ClosedForm(problem, all_rows(problem.rows))
        super().__init__(problem, self.closed)

    @cached_property
    def _exact(self) -> Axes:
        return self.closed.spectra.careful(self.problem.weight)

    def solve(self, lams: Host, folds: range, accuracy: Accuracy) -> Iterator[Piece]:
        problem = self.problem
        tol = problem.tol if accuracy == Accuracy.TOL else LOSS_ERROR
        for piece in self.solver.solve(lams, range(1), accuracy):
            if 1 in folds:
                yield piece._replace(fold=1)
            if 0 not in folds:
                continue
            targets, path = Targets(problem, piece.targets), piece.path
            grid = for_targets(lams, piece.targets)[piece.lams]
            if isinstance(path, RidgePath):
                exact = problem.wide or not isinstance(path.frame, GramSpectrum)
                path = LeftOut(targets, path.frame, path.coords, grid, exact)
            if not isinstance(path, LeftOut) or (
                accuracy != Accuracy.AHEAD and len(path.doubtful(grid.min(), tol))
            ):
                coords = targets.moments(self._exact, problem.weight, gram=False).cross
                path = LeftOut(targets, self._exact, coords, grid, exact=True)
                status = _refit_doubtful(problem, path, tol)
                piece = piece._replace(status=np.where(piece.converged, status, piece.status))
            yield piece._replace(path=path, loss=None)


def _refit_doubtful(problem: Problem, path: LeftOut, tol: float) -> Host:
    """Refit the few rows that the closed form cannot resolve. Returns the lanes' status."""
    part, lams = path.targets.part, path.lams
    doubtful = [path.doubtful(lam, tol) for lam in lams.min(axis=1)]
    few = np.array([len(rows) <= MOST_REFITS for rows in doubtful])
    status = np.where(few, Status.CONVERGED, Status.ROUNDING)[:, None].repeat(path.targets.count, 1)
    rows = np.unique(
        np.concatenate([rows[: len(rows) * ok] for rows, ok in zip(doubtful, few, strict=True)])
    )
    if len(rows):
        eta, own = np.zeros((1, *status.shape, len(rows))), list(map(problem.hosts.place, rows))
        solver = ClosedForm(problem.only(part), single_rows(problem, rows), scored=False)
        for piece in solver.solve(lams, range(len(rows)), Accuracy.TOL):
            _tabulate(piece, own[piece.fold], piece.fold, eta, status)
        path.refitted = {row: eta[..., k] for k, row in enumerate(own) if row is not None}
    return status
