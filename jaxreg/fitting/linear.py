"""The linear family, in closed form: one spectrum per fold serves every λ and target."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial, reduce
from itertools import islice
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxreg.data.arrays import (
    EPS,
    Host,
    add_gram,
    add_trees,
    bucket,
    even,
    padded,
    product,
    slices,
    tile_size,
)
from jaxreg.data.design import Frame, row_blocks
from jaxreg.data.folds import Folds
from jaxreg.data.layout import Part
from jaxreg.data.threads import shares, side_by_side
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


class Route(NamedTuple):
    spectrum: Any
    factor: Host  # the penalty factors
    trusted: bool  # whether it is known to meet `tol`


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
        zero = Moments(square, np.zeros((self.count, width)), np.zeros(self.count))

        def sum_over(some: list[tuple[int, Part]]) -> dict[int, Moments]:
            sums: dict[int, Moments] = {}
            latest = zero
            for i, part in some:
                block = (
                    frame.load(part.rows).matrix,
                    layout.put(padded(self.take(part.rows), size), 0),
                    layout.put(part.masked(weight[part.rows]), 0),
                )
                # The next block is read while this one is summed, and no more pile up.
                jax.block_until_ready(latest)
                sums[i] = latest = add_moments(sums.get(i, zero), *block)
                self.problem.tick()
            return sums

        parts.sort(key=lambda pair: layout.turn(pair[1]))
        tasks = (partial(sum_over, parts[share]) for share in shares(len(parts), layout.threads))
        found = side_by_side(tasks, layout.threads)
        by_cell = ([sums[i] for sums in found if i in sums] or [zero] for i in range(len(cells)))
        return layout.add_up([reduce(add_trees, some) for some in by_cell])


class Spectra:
    """Finds a fold's axes by the fastest route that keeps enough digits."""

    def __init__(self, problem: Problem, lams: Host, tol: float) -> None:
        problem.require_squares("This method")
        self.problem, self.lams, self.tol = problem, lams, tol

    @cached_property
    def _kernel(self) -> Kernel:
        return Kernel(self.problem.design, self.problem.factor(self.problem.weight))

    def of_kernel(self, weight: Host, factor: Host) -> KernelSpectrum | None:
        """The fast route alone, for wide data."""
        return self._task(weight, factor, None)()

    def _task(self, weight: Host, factor: Host, gram: Any) -> Callable[[], Any]:
        """The fast route, with whatever the folds share already worked out."""
        design = self.problem.design
        if gram is not None:
            return partial(gram_spectrum, design, gram, factor, self.lams, self.tol)
        kernel = Kernel(design, factor) if self.problem.setup.standardize else self._kernel
        return partial(kernel.spectrum, weight, self.lams.min(), self.tol)

    def careful(self, weight: Host, factor: Host) -> Spectrum:
        what = "X is too ill-conditioned for the fast route at this λ, and the careful route"
        self.problem.budget.require(careful_bytes(self.problem.design.shape), what, "or λ")
        return orthogonal_spectrum(self.problem.design, weight, factor)

    def find(self, weights: Sequence[Host], grams: Sequence[Any]) -> Iterator[Route]:
        """Of several folds at once."""
        factors = list(map(self.problem.factor, weights, map(self._variance, grams)))
        tasks = map(self._task, weights, factors, grams)
        spectra = side_by_side(tasks, self.problem.design.layout.threads)
        for weight, factor, fast in zip(weights, factors, spectra, strict=True):
            yield Route(
                self.careful(weight, factor) if fast is None else fast, factor, fast is not None
            )

    def of_all_rows(self, weight: Host) -> Any:
        """The spectrum alone, for a caller that has no moments."""
        problem = self.problem
        gram = (
            None
            if problem.wide
            else Targets(problem, slice(0, 1)).moments(problem.design, weight).gram
        )
        return next(self.find([weight], [gram])).spectrum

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
    found: dict[int, Route] = {}
    for part in parts:
        targets = Targets(problem, part)
        sums = _fold_moments(targets, folds, by_cells, want_loss)
        for k, fold, route in _with_routes(spectra, sums, found):
            train, held_out, trained, tested = fold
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
                yield piece._replace(loss=_loss(path, tested, held_out))


class _Fold(NamedTuple):
    train: Host  # the rows' weights
    held_out: float  # the total weight
    trained: Moments | None  # None for wide data
    tested: Moments | None


def _with_routes(
    spectra: Spectra, folds: Iterator[_Fold], known: dict[int, Route]
) -> Iterator[tuple[int, _Fold, Route]]:
    """Finds the spectra that are not `known`, for as many folds at a time as there are threads."""
    numbered = enumerate(folds)
    while group := list(islice(numbered, spectra.problem.design.layout.threads)):
        new = [fold for k, fold in group if k not in known]
        routes = spectra.find([f.train for f in new], [f.trained and f.trained.gram for f in new])
        for k, fold in group:
            yield k, fold, known.get(k) or next(routes)


def _fold_moments(
    targets: Targets, folds: Folds, by_cells: bool, want_loss: bool
) -> Iterator[_Fold]:
    """Each fold, with the moments of its training rows and, if wanted, its held-out rows."""
    design, weight, tall = targets.problem.design, targets.problem.weight, not targets.problem.wide
    if by_cells and tall:
        labels, sample = np.unique(np.asarray(folds.labels), return_index=True)
        members = [np.flatnonzero((folds.labels == label) & (weight > 0)) for label in labels]
        cells = targets.moments_of(design, weight, members)

    def over(multiplicity: Host) -> Moments:
        if by_cells:
            return _add_cells(cells, multiplicity[sample].astype(float))
        return targets.moments(design, weight * multiplicity)

    for k in range(folds.size):
        train, test = folds.pair(k)
        yield _Fold(
            weight * train,
            float(weight @ test),
            over(train) if tall else None,
            over(test) if tall and want_loss else None,
        )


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
