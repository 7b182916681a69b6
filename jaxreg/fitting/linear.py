"""The linear family, in closed form: one spectrum per fold serves every λ and target."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxreg.data.arrays import (
    EPS,
    Host,
    add_gram,
    bucket,
    even,
    padded,
    product,
    slices,
    tile_size,
)
from jaxreg.data.design import Frame, row_blocks
from jaxreg.data.folds import Folds
from jaxreg.fitting.budget import careful_bytes
from jaxreg.fitting.paths import Path, Piece, RidgePath, for_targets, is_deficient
from jaxreg.fitting.problem import Problem
from jaxreg.objective import matmul
from jaxreg.solvers.kernel import Kernel, KernelSpectrum
from jaxreg.solvers.orthogonal import orthogonal_spectrum
from jaxreg.solvers.refinement import refine
from jaxreg.solvers.spectral import Spectrum, gram_spectrum, squared_errors

# A loss from moments is a difference of large sums. Below this share of Σy² the rows are scored.
CANCELLATION = 1e-4


class Moments(NamedTuple):
    gram: Any  # AᵀWA
    cross: Any  # yᵀWA, (targets, width)
    squares: Any  # Σ w·y², (targets,)


@jax.jit
def _add_targets(cross: Array, squares: Array, matrix: Array, y: Array, weight: Array) -> Any:
    return cross + matmul(y.T * weight, matrix), squares + matmul(weight, y * y)


def add_moments(total: Moments, matrix: Array, y: Any, weight: Any) -> Moments:
    gram = None if total.gram is None else add_gram(total.gram, matrix, weight)
    return Moments(gram, *_add_targets(total.cross, total.squares, matrix, y, weight))


@jax.jit
def _add_cells(cells: list[Moments], member: Array) -> Moments:
    return jax.tree.map(
        lambda *parts: sum(member[i] * part for i, part in enumerate(parts)), *cells
    )


class Targets:
    """Some columns of y − offset, about their means, so that a large mean cancels no digits."""

    def __init__(self, problem: Problem, part: slice) -> None:
        self.problem, self.part = problem, part
        self.count = part.stop - part.start
        self.shift = np.zeros(self.count)
        if problem.setup.fit_intercept:
            # Starting from one row's value makes a constant target exactly zero.
            self.shift = self.take(problem.weight.argmax(0, keepdims=True))[0]
            blocks = row_blocks(np.arange(problem.rows), self.count)
            total = sum(problem.weight[rows] @ self.take(rows) for rows, _ in blocks)
            mean = total / problem.weight.sum()
            grid = np.ldexp(1.0, np.frexp(mean)[1] - 12)
            self.shift = self.shift + np.round(mean / grid) * grid

    def take(self, rows: Host) -> Host:
        """(rows, targets)."""
        y = self.problem.y(self.part, rows).T - self.shift
        offset = self.problem.offsets(self.part, rows)
        return y if offset is None else y - offset[0].T

    def moments(self, frame: Frame, weight: Host, gram: bool = True) -> Moments:
        """One pass over the rows that have weight."""
        return self.moments_of(frame, weight, [np.flatnonzero(weight)], gram)[0]

    def moments_of(
        self, frame: Frame, weight: Host, cells: list[Host], gram: bool = True
    ) -> list[Moments]:
        """The moments of each of several sets of rows, in one pass."""
        layout, width = frame.layout, frame.shape[1]
        most = max(tile_size() // 2 // (width + self.count), 1024)
        size = layout.size(max(map(len, cells)), width + self.count, most)
        parts = [(i, part) for i, cell in enumerate(cells) for part in layout.parts(cell, size)]
        square = np.zeros((width, width)) if gram else None
        latest = Moments(square, np.zeros((self.count, width)), np.zeros(self.count))
        totals = [latest] * len(cells)
        for i, part in sorted(parts, key=lambda pair: layout.turn(pair[1])):
            block = (
                frame.load(part.rows).matrix,
                layout.put(padded(self.take(part.rows), size), 0),
                layout.put(part.masked(weight[part.rows]), 0),
            )
            # The next block is read while this one is summed, and no more pile up.
            jax.block_until_ready(latest)
            totals[i] = latest = add_moments(totals[i], *block)
            self.problem.tick()
        return layout.add_up(totals)


class Spectra:
    """Finds a fold's axes by the fastest route that keeps enough digits."""

    def __init__(self, problem: Problem, lams: Host, tol: float) -> None:
        problem.require_squares("This method")
        self.problem, self.lams, self.tol = problem, lams, tol

    @cached_property
    def _kernel(self) -> Kernel:
        return Kernel(self.problem.design, self.problem.factor(self.problem.weight))

    def fast(
        self, weight: Host, factor: Host, gram: Any = None
    ) -> Spectrum | KernelSpectrum | None:
        design = self.problem.design
        if gram is not None:
            return gram_spectrum(design, gram, factor, self.lams, self.tol)
        kernel = Kernel(design, factor) if self.problem.setup.standardize else self._kernel
        return kernel.spectrum(weight, self.lams.min(), self.tol)

    def careful(self, weight: Host, factor: Host) -> Spectrum:
        what = "X is too ill-conditioned for the fast route at this λ, and the careful route"
        self.problem.budget.require(careful_bytes(self.problem.design.shape), what, "or λ")
        return orthogonal_spectrum(self.problem.design, weight, factor)

    def find(self, weight: Host, gram: Any) -> tuple[Any, Host, bool]:
        """The spectrum, its penalty factors, and whether it is known to meet `tol`."""
        factor = self.problem.factor(weight, self._variance(gram))
        spectrum = self.fast(weight, factor, gram)
        if spectrum is None:
            return self.careful(weight, factor), factor, False
        return spectrum, factor, True

    def of_all_rows(self, weight: Host) -> Any:
        """The spectrum alone, for a caller that has no moments."""
        problem = self.problem
        gram = (
            None
            if problem.wide
            else Targets(problem, slice(0, 1)).moments(problem.design, weight).gram
        )
        return self.find(weight, gram)[0]

    def _variance(self, gram: Any) -> Host | None:
        """The columns' variances from a Gram matrix, which saves a pass unless they cancel."""
        design = self.problem.design
        if gram is None or not (self.problem.setup.standardize and design.intercept):
            return None
        gram = np.asarray(gram)
        squares = np.diagonal(gram)[1:] / gram[0, 0]
        variance = squares - (gram[0, 1:] / gram[0, 0]) ** 2
        return variance * design.scale**2 if np.all(variance >= 1e-2 * squares) else None


def target_parts(problem: Problem, copies: int) -> list[slice]:
    """Batches of targets for which so many (targets, width) arrays fit."""
    width = min(problem.design.shape)
    return slices(
        problem.targets, even(problem.targets, problem.scratch / (8 * width * copies + 8 * 2048))
    )


def solve_linear(problem: Problem, folds: Folds, lams: Host, want_loss: bool) -> Iterator[Piece]:
    design = problem.design
    square = 8 * min(design.shape) ** 2
    # Where the folds partition the rows, each row is read once and a fold is a sum of cells.
    by_cells = folds.labels is not None and folds.size <= 32
    by_cells &= folds.size * square <= problem.scratch / 2 + problem.budget.spare_squares * square
    parts = target_parts(problem, 10 + folds.size * by_cells)
    spectra = Spectra(problem, lams, problem.tol)
    found: dict[int, tuple[Any, Host, bool]] = {}
    for part in parts:
        targets = Targets(problem, part)
        sums = _fold_moments(targets, folds, by_cells, want_loss)
        for k in range(folds.size):
            train, test = (problem.weight * multiplicity for multiplicity in folds.pair(k))
            trained, tested = (None, None) if problem.wide else next(sums)
            route = found.get(k) or spectra.find(train, trained and trained.gram)
            if len(parts) > 1 and 2 * square * len(found) <= problem.scratch / 2:
                found[k] = route
            spectrum, factor, trusted = route
            grid = for_targets(lams, part)
            if trusted and trained:
                coords = product(trained.cross, spectrum.basis)
            else:
                coords = targets.moments(spectrum, train, gram=False).cross
            path = RidgePath(spectrum, coords, targets.shift, grid)
            shape = len(lams), targets.count
            deficient = not (trusted and trained) and is_deficient(spectrum, factor, grid)
            piece = Piece(
                k,
                np.arange(len(lams)),
                part,
                path,
                np.ones(shape, bool),
                np.ones(shape, int),
                deficient,
            )
            # Plain least squares is refined too: there, users expect every digit.
            if not trusted or (trained and not grid.any()):
                yield from _refined(piece, path, targets, train, factor)
            else:
                yield piece._replace(loss=_loss(path, tested, test.sum()))


def _fold_moments(
    targets: Targets, folds: Folds, by_cells: bool, want_loss: bool
) -> Iterator[tuple[Moments, Moments | None]]:
    """Each fold's moments over its training rows and, if wanted, its held-out rows."""
    design, weight = targets.problem.design, targets.problem.weight
    if by_cells:
        labels, sample = np.unique(np.asarray(folds.labels), return_index=True)
        members = [np.flatnonzero((folds.labels == label) & (weight > 0)) for label in labels]
        cells = targets.moments_of(design, weight, members)

    def over(multiplicity: Host) -> Moments:
        if by_cells:
            return _add_cells(cells, multiplicity[sample].astype(float))
        return targets.moments(design, weight * multiplicity)

    for k in range(folds.size):
        train, test = folds.pair(k)
        yield over(train), over(test) if want_loss else None


def _loss(path: RidgePath, tested: Moments | None, total: float) -> Host | None:
    if tested is None or path.lams.shape[1] > 1:
        return None
    axes, count = path.frame, len(path.lams)
    lams = np.resize(path.lams, bucket(count))
    sums = squared_errors(axes.basis, axes.fit, axes.penalty, path.coords, lams, tested)
    sums = np.asarray(sums)[:count]
    return sums / total if np.all(sums >= CANCELLATION * np.asarray(tested.squares)) else None


def _refined(
    piece: Piece, path: RidgePath, targets: Targets, weight: Host, factor: Host
) -> Iterator[Piece]:
    """The piece with its error measured against the data, and reduced."""
    problem, spectrum = targets.problem, path.frame
    most = problem.scratch / (8 * 8 * (len(factor) + 1024) * targets.count)
    for part in slices(len(piece.lams), even(len(piece.lams), most)):
        lams = path.lams[part]
        coords = np.asarray(path.coords) / (
            np.asarray(spectrum.fit) + lams[..., None] * np.asarray(spectrum.penalty)
        )
        theta = coords @ np.asarray(spectrum.basis).T
        goal = problem.tol if lams.any() else max(problem.tol**2, EPS)
        theta, error = refine(spectrum, theta, lams, factor, weight, targets.take, goal)
        yield piece._replace(
            lams=piece.lams[part],
            path=Path(problem.design, theta[:, :, None], path.shift),
            converged=error <= problem.tol,
            n_iter=piece.n_iter[part] + 1,
        )
