"""The held-out loss of tall banded ridge, and its gradient, without a pass over the rows.

A fold is its moments: G and c of its training rows, G′ and c′ of its held-out rows. With the
penalty R, θ solves (G + R)·θ = c, and the adjoint v solves (G + R)·v = G′θ − c′. The loss's
derivative in log Rⱼ is −2·Rⱼ·θⱼ·vⱼ, so two solves serve any number of groups.

A few targets each factorise G + R. Many share G, and take conjugate gradient steps together as
one matrix product. Each group's columns are first rotated until its block of G is diagonal, which
makes the diagonal a good preconditioner at every target's own λ.
"""

from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from scipy import linalg, sparse

from jaxreg.data.arrays import EPS, Host, even, padded, product, slices
from jaxreg.data.design import row_blocks
from jaxreg.data.folds import Folds
from jaxreg.fitting.budget import SQUARES
from jaxreg.fitting.linear import Moments, add_moments
from jaxreg.fitting.problem import Problem
from jaxreg.objective import matmul
from jaxreg.solvers.conjugate import conjugate_gradients
from jaxreg.tuning.groups import Bands
from jaxreg.tuning.passes import spare_bytes

# From this many targets on, conjugate gradients beat a factorisation for each.
MANY = 8
# The error of a solve, relative to the residuals. That of the loss is about its square.
ACCURACY = 1e-4
# The error of a correction is a random sample, so it is multiplied by this.
SAFETY = 10.0


class Refit(NamedTuple):
    """Some targets at their final λ."""

    loss: Host  # (targets,): held out
    coef: Host  # (targets, classes, features), on all rows
    intercept: Host  # (targets, classes)
    converged: Host  # (targets,): on all rows
    verified: Host  # (targets,): in every fold too
    n_iter: Host  # (targets,)


class Fold(NamedTuple):
    """In the coordinates φ, with θ = basis·φ."""

    train: Moments
    test: Moments
    basis: Any
    factor: Host
    floor: Host
    diagonal: Host
    starts: Host  # (2, targets, width): the last θ and adjoint


@jax.jit
def _iterate(
    gram: Array, diagonal: Array, ridge: Array, rhs: Array, reduction: Array, ceiling: Array
) -> tuple[Array, Array]:
    ridge, inverse = ridge[:, None], 1 / (diagonal + ridge[:, None])
    found, done = conjugate_gradients(
        lambda x: matmul(x[:, 0], gram)[:, None] + ridge * x,
        lambda x: x * inverse,
        rhs[:, None],
        reduction,
        # By then a factorisation is cheaper.
        limit=max(len(gram) // 2, 100),
        ceiling=ceiling[:, None, None],
    )
    return found[:, 0], done


def targets_that_fit(problem: Problem, folds: Folds, groups: int) -> int:
    numbers = (5 * min(folds.size, 32) + 12) * problem.design.shape[1] + 50 * groups + 3 * 1024
    return even(problem.targets, problem.scratch / 4 / (8 * numbers))


class BandedRidge:
    """Some targets. Folds that do not fit in memory are summed again when they are needed."""

    def __init__(self, problem: Problem, folds: Folds, bands: Bands, targets: slice) -> None:
        self.problem, self.folds, self.bands, self.targets = problem, folds, bands, targets
        count, width = targets.stop - targets.start, problem.design.shape[1]
        self.many = count >= MANY
        # Tiles stay in the cache, and let a target that is done stop costing anything.
        self.tile = even(count, 64 if jax.default_backend() == "cpu" else 4096) if self.many else 1
        self.shift = np.zeros(count)
        if problem.setup.fit_intercept:
            # About their means, so that a large one cancels no digits. A constant becomes zero.
            self.shift = self._y(np.array([problem.weight.argmax()]))[0]
            parts = (
                problem.weight[rows] @ self._y(rows) for rows, _ in self._blocks(problem.weight)
            )
            self.shift = self.shift + sum(parts) / problem.weight.sum()
        self.held_out = sum(self._weights(k)[1].sum() for k in range(folds.size))

        each = 8 * width * ((2 + 2 * self.many) * width + 5 * count)
        # Half of the budget's square matrices are for the fold that is being worked on.
        squares = SQUARES / 2 + problem.budget.spare_squares
        self.room = (problem.scratch / 2 + spare_bytes(problem) + squares * 8 * width**2) // each
        self.kept: dict[int, Fold] = {}
        self.cells: list[tuple[int, Moments]] = []
        if folds.labels is not None and folds.size <= min(self.room, 32):
            # Each row is read once, and a fold is a sum of cells.
            labels, samples = np.unique(folds.labels, return_index=True)
            cells = [self._sum(problem.weight * (folds.labels == label)) for label in labels]
            self.cells = list(zip(samples, cells, strict=True))
        # The mean squared residual, as far as it is known.
        self.level = np.full(count, np.inf)

    def _weights(self, k: int) -> list[Host]:
        """The last fold trains on every row, and holds out none."""
        every = np.ones(self.problem.rows)
        pair = self.folds.pair(k) if k < self.folds.size else (every, 0 * every)
        return [self.problem.weight * multiplicity for multiplicity in pair]

    def _y(self, rows: Host) -> Host:
        """(rows, targets)."""
        y, offset = self.problem.y(self.targets, rows), self.problem.offsets(self.targets, rows)
        return y.T - self.shift - (0 if offset is None else offset[0].T)

    def _blocks(self, weight: Host) -> Iterator[tuple[Host, int]]:
        index = np.flatnonzero(weight)
        width = self.problem.design.shape[1] + len(self.shift)
        for part in slices(
            len(index), even(len(index), max(self.problem.scratch / 128 / width, 32))
        ):
            yield from row_blocks(index[part], width)

    def _sum(self, weight: Host) -> Moments:
        design = self.problem.design
        total = self._zero()
        for rows, size in self._blocks(weight):
            y, weights = padded(self._y(rows), size), padded(weight[rows], size)
            matrix = jax.device_put(design.take(rows, size))
            total = jax.device_get(add_moments(total, matrix, y, weights))
        return total

    def _zero(self) -> Moments:
        count, width = len(self.shift), self.problem.design.shape[1]
        return Moments(np.zeros((width, width)), np.zeros((count, width)), np.zeros(count))

    def _over(self, k: int, side: int) -> Moments:
        if not self.cells:
            return self._sum(self._weights(k)[side])
        used = self.folds.pair(k)[side] if k < self.folds.size else None
        cells = [cell for row, cell in self.cells if (not side if used is None else used[row])]
        if len(cells) == 1:
            return cells[0]
        total = self._zero()
        for cell in cells:
            _add(total, cell)
        return total

    def _fold(self, k: int) -> Fold:
        if k in self.kept:
            return self.kept[k]
        train, test = self._over(k, 0), self._over(k, 1)
        factor, floor = self.problem.factor(self._weights(k)[0]), self.bands.floor
        basis = sparse.identity(len(factor), format="csr")
        if self.many:
            basis, factor, floor = _block_axes(train.gram, factor, self.bands)
            dense = basis.toarray()
            train, test = (
                Moments(product(dense.T, product(gram, dense)), cross @ basis, squares)
                for gram, cross, squares in (train, test)
            )
        starts = np.zeros((2, *train.cross.shape))
        fold = Fold(train, test, basis, factor, floor, np.diagonal(train.gram), starts)
        if k < min(self.room, self.folds.size):
            self.kept[k] = fold
        return fold

    def _times(self, vectors: Host, gram: Any) -> Host:
        if not self.many:
            return vectors @ gram
        return np.asarray(product(padded(vectors, self.tile), gram))[: len(vectors)]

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
                fill = np.resize(np.arange(len(rhs)), self.tile)
                both = _iterate(
                    fold.train.gram, fold.diagonal, ridge[fill], rhs[fill], reduction, ceiling[fill]
                )
                found, done = (np.array(part)[: len(rhs)] for part in both)
            for i in np.flatnonzero(~done):
                found[i] = linalg.lapack.dpotrs(factorise(i), rhs[i], lower=1)[0]
            return found

        return solve

    def __call__(self, lams: Host, targets: Host) -> tuple[Host, Host]:
        """The mean held-out loss at λ (targets, groups), and its gradient in log λ."""
        loss, grad = np.zeros(len(lams)), np.zeros((len(lams), self.problem.design.shape[1]))
        for k in range(self.folds.size):
            fold, total = self._fold(k), self._weights(k)[0].sum()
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
            return rhs - self._times(x, train.gram) - (ridge + fold.floor) * x

        theta, adjoint = fold.starts[:, some]
        theta += solve(residual(theta, train.cross[some]), 0.03, ceiling)
        slope = self._times(theta, test.gram) - test.cross[some]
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
        for k in range(self.folds.size + 1):
            fold, (train, test) = self._fold(k), self._weights(k)
            factor = problem.factor(train)
            parts = [
                self._polish(fold, factor, lams, part) for part in slices(len(lams), self.tile)
            ]
            theta, converged = (np.concatenate(found) for found in zip(*parts, strict=True))
            verified &= converged
            for rows, size in self._blocks(test):
                predicted = np.asarray(product(design.take(rows, size), theta.T))[: len(rows)]
                loss += test[rows] @ (predicted - self._y(rows)) ** 2
        coef, intercept = design.in_user_units(theta[:, None])
        intercept += self.shift[:, None]
        return Refit(
            loss / self.held_out, coef, intercept, converged, verified, np.ones(len(lams), int)
        )

    def _polish(self, fold: Fold, factor: Host, lams: Host, part: slice) -> tuple[Host, Host]:
        """θ in the design's coordinates, and whether it met `tol`.

        Each correction also answers a fresh sample of the moments' rounding, so it becomes small
        only where that rounding is harmless too.
        """
        basis, units = fold.basis, self.problem.design.units
        solve = self._solver(fold, self.bands.ridge(fold.factor, lams[part]))
        ridge, coords = self.bands.ridge(factor, lams[part]), fold.starts[0, part].copy()
        rng, total = np.random.default_rng(0), self.problem.weight.sum()
        theta = coords @ basis.T
        for _ in range(6):
            size = total * np.linalg.norm(theta, axis=1) + np.sqrt(total * fold.train.squares[part])
            rounding = EPS * size[:, None] * rng.standard_normal(theta.shape) * units.all(axis=0)
            rhs = fold.train.cross[part] - self._times(coords, fold.train.gram)
            step = solve(rhs + (rounding - ridge * theta) @ basis, 1e-4, np.full(len(rhs), np.inf))
            coords += step
            theta = coords @ basis.T
            moved, whole = (x**2 @ units.T**2 for x in (step @ basis.T, theta))
            converged = (SAFETY**2 * moved <= self.problem.tol**2 * whole).all(axis=1)
            if converged.all():
                break
        return theta, converged


def _add(total: Moments, more: Moments) -> None:
    for array, part in zip(total, more, strict=True):
        array += np.asarray(part)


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
