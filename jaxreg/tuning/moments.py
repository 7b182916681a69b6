"""The held-out loss of tall banded ridge, and its gradient, without a pass over the rows.

A fold is its moments: G and c of its training rows, G′ and c′ of its held-out rows. With the
penalty R, θ solves (G + R)·θ = c, and the adjoint v solves (G + R)·v = G′θ − c′. The loss's
derivative in log Rⱼ is −2·Rⱼ·θⱼ·vⱼ, so two solves serve any number of groups.

A few targets each factorise G + R. Many share G, and take conjugate gradient steps together as
one matrix product. Each group's columns are first rotated until its block of G is diagonal, which
makes the diagonal a good preconditioner at every target's own λ.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from scipy import linalg, sparse

from jaxreg.design.folds import Folds
from jaxreg.design.moments import Moments
from jaxreg.engine.closed_form import MOST_CELLS, FoldMoments, Targets
from jaxreg.engine.conjugate import conjugate_gradients
from jaxreg.engine.problem import Problem
from jaxreg.engine.status import Status
from jaxreg.runtime.arrays import EPS, Host
from jaxreg.runtime.sizes import PRODUCT_ROWS, even, in_cache, row_blocks, slices
from jaxreg.tuning.groups import Bands
from jaxreg.tuning.result import Refit

# From this many targets on, conjugate gradients beat a factorisation for each.
MANY = 8
# The error of a solve, relative to the residuals. That of the loss is about its square.
ACCURACY = 1e-4
# The error of a correction is a random sample, so it is multiplied by this.
SAFETY = 10.0


class Fold(NamedTuple):
    """In the coordinates φ, with θ = basis·φ."""

    train: Moments
    test: Moments
    basis: Any
    factor: Host
    floor: Host
    diagonal: Host
    starts: Host  # (2, targets, width): the last θ and adjoint


def _iterate(
    fold: Fold, ridge: Host, rhs: Host, reduction: float, ceiling: Host
) -> tuple[Host, Host]:
    gram, ridge, inverse = fold.train.gram, ridge[:, None], 1 / (fold.diagonal + ridge[:, None])
    found, done = conjugate_gradients(
        lambda x, _: (x[:, 0] @ gram)[:, None] + ridge * x,
        lambda x: x * inverse,
        rhs[:, None],
        reduction,
        # By then a factorisation is cheaper.
        limit=max(len(gram) // 2, 100),
        ceiling=ceiling,
    )
    return found[:, 0], done


def targets_that_fit(problem: Problem, folds: Folds, groups: int) -> int:
    width = problem.design.shape[1]
    numbers = (5 * min(folds.size, 32) + 12) * width + 50 * groups + 3 * PRODUCT_ROWS
    return even(problem.targets, problem.room_for(numbers, 1 / 4))


class ByMoments:
    """Some targets. Folds that do not fit in memory are summed again when they are needed."""

    def __init__(self, problem: Problem, folds: Folds, bands: Bands, targets: slice) -> None:
        self.problem, self.bands, self.size = problem, bands, folds.size
        # The last fold trains on every row.
        self.folds, self.targets = folds.and_all_rows(problem.rows), Targets(problem, targets)
        count, width = self.targets.count, problem.design.shape[1]
        self.many = count >= MANY
        # Tiles stay in the cache, and let a target that is done stop costing anything.
        self.tile = even(count, max(in_cache(4 * width), 64)) if self.many else 1
        totals = np.array([np.sum(self._weights(k), axis=1) for k in range(folds.size)])
        self.totals, held_out = problem.hosts.sum(totals).T
        self.held_out = held_out.sum()

        each = width * ((2 + 2 * self.many) * width + 5 * count)
        self.room = problem.budget.for_moments(width) // each
        self.kept: dict[int, Fold] = {}
        self.sums = FoldMoments(self.targets, folds, folds.size <= min(self.room, MOST_CELLS))
        # The mean squared residual, as far as it is known.
        self.level = np.full(count, np.inf)

    def _weights(self, k: int) -> list[Host]:
        return [self.problem.weight * multiplicity for multiplicity in self.folds.pair(k)]

    def _fold(self, k: int) -> Fold:
        if k in self.kept:
            return self.kept[k]
        train, test = map(self.sums.over, self.folds.pair(k))
        factor, floor = self.problem.factor(self._weights(k)[0], train.gram), self.bands.floor
        basis = sparse.identity(len(factor), format="csr")
        if self.many:
            basis, factor, floor = _block_axes(train.gram, factor, self.bands)
            dense = basis.toarray()
            train, test = (
                Moments(dense.T @ gram @ dense, cross @ basis, squares)
                for gram, cross, squares in (train, test)
            )
        starts = np.zeros((2, *train.cross.shape))
        fold = Fold(train, test, basis, factor, floor, np.diagonal(train.gram), starts)
        if k < min(self.room, self.size):
            self.kept[k] = fold
        return fold

    def _solver(self, fold: Fold, ridge: Host) -> Callable[..., Host]:
        """Solves (G + R)·x = rhs for a tile of targets. NaN where the matrix is singular."""
        ridge = ridge + fold.floor

        @lru_cache(1)
        def factorise(i: int) -> Host:
            matrix = np.array(fold.train.gram)
            matrix.flat[:: len(matrix) + 1] += ridge[i]
            lower, failed = linalg.lapack.dpotrf(matrix.T, lower=1, clean=0, overwrite_a=1)
            return lower * np.nan if failed else lower

        def solve(rhs: Host, reduction: float, ceiling: Host) -> Host:
            found, done = np.zeros_like(rhs), np.zeros(len(rhs), bool)
            if self.many:
                found, done = _iterate(fold, ridge, rhs, reduction, ceiling)
            for i in np.flatnonzero(~done):
                found[i] = linalg.lapack.dpotrs(factorise(i), rhs[i], lower=1)[0]
            return found

        return solve

    def __call__(self, lams: Host, targets: Host) -> tuple[Host, Host]:
        """The mean held-out loss at λ (targets, groups), and its gradient in log λ."""
        loss, grad = np.zeros(len(lams)), np.zeros((len(lams), self.problem.design.shape[1]))
        for k in range(self.size):
            fold, total = self._fold(k), self.totals[k]
            for part in slices(len(lams), self.tile):
                ridge = self.bands.ridge(fold.factor, lams[part])
                squares, slopes = self._evaluate(fold, total, ridge, targets[part])
                loss[part] += squares
                grad[part] += slopes
            self.problem.tick()
        loss /= self.held_out
        self.level[targets] = np.fmin(self.level[targets], np.abs(loss))
        return loss, self.bands.total(grad) / self.held_out

    def _evaluate(self, fold: Fold, total: float, ridge: Host, some: Host) -> tuple[Host, Host]:
        solve, (train, test) = self._solver(fold, ridge), fold[:2]
        squares = train.squares[some]
        known = np.where(np.isfinite(self.level[some]), self.level[some] * total, 1e-4 * squares)
        ceiling = ACCURACY * np.sqrt(known + 1e4 * EPS * squares)

        def residual(x: Host, rhs: Host) -> Host:
            return rhs - x @ train.gram - (ridge + fold.floor) * x

        theta, adjoint = fold.starts[:, some]
        theta += solve(residual(theta, train.cross[some]), 0.03, ceiling)
        slope = theta @ test.gram - test.cross[some]
        adjoint += solve(residual(adjoint, slope), 0.03, ceiling)
        fold.starts[:, some] = np.nan_to_num([theta, adjoint])
        # The adjoint takes out the first-order effect of what error is left in θ.
        terms = theta * (slope - test.cross[some]) + 2 * adjoint * residual(
            theta, train.cross[some]
        )
        return test.squares[some] + terms.sum(axis=1), -2 * ridge * theta * adjoint

    def refit(self, lams: Host) -> Refit:
        """Every fold, and then all the rows, to `tol`. A loss from moments may cancel, so this one
        is taken from the rows.
        """
        problem, design = self.problem, self.problem.design
        loss, verified = np.zeros(len(lams)), np.ones(len(lams), bool)
        for k in range(self.size + 1):
            fold, (train, test) = self._fold(k), self._weights(k)
            factor = problem.factor(train)
            parts = [
                self._polish(fold, factor, lams, part) for part in slices(len(lams), self.tile)
            ]
            theta, converged = (np.concatenate(found) for found in zip(*parts, strict=True))
            verified &= converged
            for rows in row_blocks(np.flatnonzero(test * (k < self.size)), sum(theta.shape)):
                loss += (theta @ design.take(rows).T - self.targets.take(rows)) ** 2 @ test[rows]
        coef, intercept = design.in_user_units(theta[:, None])
        unit = problem.coef_unit[self.targets.part, None]
        coef, intercept = coef * unit[..., None], (intercept + self.targets.shift[:, None]) * unit
        sound = np.stack([converged, verified]) & (problem.tol >= problem.finest)
        status = np.where(sound, Status.CONVERGED, Status.ROUNDING)
        loss = problem.hosts.sum(loss) / self.held_out
        return Refit(loss, coef, intercept, *status, np.ones(len(lams), int))  # type: ignore[call-arg]

    def _polish(self, fold: Fold, factor: Host, lams: Host, part: slice) -> tuple[Host, Host]:
        """θ in the design's coordinates, and whether it met `tol`.

        Each correction also answers a fresh sample of the moments' rounding, so it becomes small
        only where that rounding is harmless too.
        """
        basis, units = fold.basis, np.vstack([self.problem.design.units, np.ones(len(factor))])
        solve = self._solver(fold, self.bands.ridge(fold.factor, lams[part]))
        ridge, coords = self.bands.ridge(factor, lams[part]), fold.starts[0, part].copy()
        rng, total = np.random.default_rng(0), self.problem.total
        theta = coords @ basis.T
        for _ in range(6):
            size = total * np.linalg.norm(theta, axis=1) + np.sqrt(total * fold.train.squares[part])
            rounding = EPS * size[:, None] * rng.standard_normal(theta.shape) * units.all(axis=0)
            rhs = fold.train.cross[part] - coords @ fold.train.gram
            step = solve(rhs + (rounding - ridge * theta) @ basis, 1e-4, np.full(len(rhs), np.inf))
            coords += step
            theta = coords @ basis.T
            moved, whole = (x**2 @ units.T**2 for x in (step @ basis.T, theta))
            converged = (SAFETY**2 * moved <= self.problem.aim**2 * whole).all(axis=1)
            if converged.all():
                break
        return theta, converged


def _block_axes(gram: Host, factor: Host, bands: Bands) -> tuple[Any, Host, Host]:
    """A basis that diagonalises the penalty and each group's block of G, and the penalty's factor
    and floor in it. An axis takes the place of one of its group's columns.
    """
    basis, rotated = np.zeros_like(gram), np.zeros((2, len(gram)))
    blocks = [(columns, factor, 0) for columns in bands.columns()]
    for columns, penalty, kind in [*blocks, (np.flatnonzero(bands.free), bands.floor, 1)]:
        if not len(columns):
            continue
        where, penalty = np.ix_(columns, columns), penalty[columns]
        diagonal = gram[columns, columns]
        # Any positive anchor will do. This one absorbs the columns' scales, as in `diagonalise`.
        anchor = 1.0 if kind else np.median(diagonal / penalty) or 1.0
        metric = gram[where] + np.diag(anchor * penalty + 1e-12 * diagonal)
        values, basis[where] = linalg.eigh(np.diag(penalty), metric, check_finite=False)
        rotated[kind, columns] = np.maximum(values, 0)
    return sparse.csr_array(basis), rotated[0], rotated[1]
