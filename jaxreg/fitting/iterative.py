"""The families without a closed form: batch the lanes to fit the memory, and solve each batch.

The last resort for a lane that the ladder of methods cannot verify is its fold's own orthogonal
axes, in float64, where collinear columns do no harm.
"""

import math
from collections.abc import Generator, Iterator
from itertools import product
from typing import Any

import numpy as np

from jaxreg.data.arrays import Host, even, slices
from jaxreg.data.blocks import Blocks, SparseBlocks
from jaxreg.data.folds import Folds
from jaxreg.fitting.budget import FOLD_PER_ROW
from jaxreg.fitting.grid import typical_curvature
from jaxreg.fitting.ladder import climb, ladder, lanes_that_fit, least_wave
from jaxreg.fitting.linear import Spectra
from jaxreg.fitting.paths import Path, Piece, for_targets, is_deficient
from jaxreg.fitting.problem import Problem
from jaxreg.fitting.start import intercept_only
from jaxreg.solvers.lanes import Lanes, some_problems
from jaxreg.solvers.orthogonal import orthogonal_spectrum


def solve_iterative(
    problem: Problem, folds: Folds, lams: Host, near: Host | None
) -> Iterator[Piece]:
    m, kernel = problem.rows, problem.wide and not problem.budget.matrix_free
    width = m if kernel else problem.design.shape[1]
    method = ladder(problem, width, len(lams) * folds.size * problem.targets)[0]
    most = min(
        lanes_that_fit(problem, width, method) / least_wave(problem, len(lams)),
        problem.scratch / 2 / (8 * FOLD_PER_ROW * m),
    )
    # Standardised wide data has a kernel for each set of weights.
    apart = kernel and problem.setup.standardize
    fold_count = 1 if apart else even(folds.size, most)
    target_count = even(
        problem.targets, 1 if apart and problem.class_weight is not None else most / fold_count
    )
    solutions = 8 * fold_count * target_count * problem.columns * width
    segments = slices(len(lams), even(len(lams), problem.scratch / 3 / solutions))

    data = None if apart else _blocks(problem, problem.weight, lams)
    # Among many folds or draws, the last batch's mean solution is a good start for the next.
    start = None
    for target_part, fold_part in product(
        slices(problem.targets, target_count), slices(folds.size, fold_count)
    ):
        batch = _Batch(problem, folds, fold_part, target_part, (fold_count, target_count))
        if near is not None and not (fold_part.start or kernel):
            start = near[:, batch.targets[:target_count]]
        if apart:
            data = _blocks(problem, batch.weight[0], lams)
        for segment in segments:
            grid = for_targets(lams, batch.targets)[segment]
            mean = yield from batch.solve(data, grid, segment.start, start)
            start = (
                mean if fold_part.stop < folds.size and len(segments) == 1 and not apart else None
            )


def _blocks(problem: Problem, weight: Host, lams: Host) -> Blocks | None:
    """The data in the frame where its lanes start: its own if tall, the kernel's axes if wide."""
    if problem.budget.compressed:
        return SparseBlocks(problem.design, np.float64)
    if problem.budget.matrix_free or not problem.wide:
        return Blocks(problem.design, problem.dtype, problem.columns)
    # The kernel's rounding counts for more against λ where the loss is more curved.
    spectrum = Spectra(problem, lams / typical_curvature(problem), problem.tol).of_kernel(
        weight, problem.factor(weight)
    )
    return None if spectrum is None else Blocks(spectrum, np.float64, problem.columns)


class _Batch:
    """Some folds × some targets. The last batch is filled up with repeats, which are not solved."""

    def __init__(
        self,
        problem: Problem,
        folds: Folds,
        fold_part: slice,
        target_part: slice,
        shape: tuple[int, int],
    ) -> None:
        self.problem, self.shape, self.target_part = problem, shape, target_part
        self.folds = range(fold_part.start, fold_part.stop)
        targets = np.resize(np.arange(target_part.start, target_part.stop), shape[1])
        self.targets = np.tile(targets, shape[0])
        real = np.zeros(shape, bool)
        real[: len(self.folds), : target_part.stop - target_part.start] = True

        weights = [
            problem.weights(folds.pair(k)[0], targets) for k in np.resize(self.folds, shape[0])
        ]
        factors = [np.stack([problem.factor(row) for row in weight]) for weight in weights]
        self.weight, self.factor = (
            np.concatenate([np.broadcast_to(part, (shape[1], part.shape[1])) for part in parts])
            for parts in (weights, factors)
        )
        del weights
        distinct = self.targets if shape[1] > 1 else targets
        self.y, self.offset = problem.y(distinct), problem.offsets(distinct)
        self.intercept, solvable = intercept_only(problem, self.y, self.weight, self.offset)
        self.wanted = real.ravel() & solvable

    def _lanes(self, frame: Any, lams: Host, some: Any) -> Lanes:
        """These problems at their intercept-only start."""
        factor = self.factor[some]
        if frame is not self.problem.design:
            factor = np.broadcast_to(frame.penalty, (len(factor), frame.shape[1]))
        shape = len(lams), len(factor)
        theta = np.zeros((*shape, self.problem.columns, frame.shape[1]))
        if self.problem.setup.fit_intercept:
            theta[..., 0] = self.intercept[some]
        return Lanes(
            np.broadcast_to(lams, shape),
            some_problems(self.y, some),
            self.weight[some],
            some_problems(self.offset, some),
            factor,
            np.broadcast_to(self.wanted[some], shape),
            theta,
            np.zeros(shape, bool),
            np.zeros(shape, np.int32),
        )

    def _mean(self, lanes: Lanes) -> Host:
        """(λ, targets, classes, width), over the folds that converged. NaN where none did."""
        sound = lanes.converged.reshape(-1, *self.shape, 1, 1)
        theta = lanes.theta.reshape(len(sound), *self.shape, *lanes.theta.shape[2:])
        with np.errstate(invalid="ignore"):
            return theta.sum(axis=1, where=sound) / sound.sum(axis=1)

    def solve(
        self, data: Blocks | None, lams: Host, first: int, start: Host | None
    ) -> Generator[Piece, None, Host]:
        """Yields the pieces, and returns their `_mean`."""
        problem, design = self.problem, self.problem.design
        places = first + np.arange(len(lams))
        count = self.target_part.stop - self.target_part.start
        frame = design if data is None else data.frame
        lanes = self._lanes(frame, lams, slice(None))
        if start is not None:
            start = np.tile(start, (1, self.shape[0], 1, 1))
            np.copyto(lanes.theta, start, where=lanes.wanted[..., None, None] & ~np.isnan(start))
        if data is not None:
            climb(problem, data, lanes)
        retry = lanes.wanted & ~lanes.converged & (lanes.passes < problem.max_iter)
        retry &= problem.budget.has_room_for_care(design.shape)
        deficient = problem.wide and not lams.all()

        def piece(k: int, p: slice, lanes: Lanes, where: Any, frame: Any, deficient: bool) -> Piece:
            start = self.targets[p.start]
            theta, converged, passes = (
                x[where] for x in (lanes.theta, lanes.converged, lanes.passes)
            )
            path = Path(frame, theta, np.zeros(p.stop - p.start))
            return Piece(
                k,
                places,
                slice(start, start + p.stop - p.start),
                path,
                converged,
                passes,
                deficient,
            )

        for i, k in enumerate(self.folds):
            whole = slice(i * self.shape[1], i * self.shape[1] + count)
            if not retry[:, whole].any():
                yield piece(k, whole, lanes, np.s_[:, whole], frame, deficient)
                continue
            axes = None
            for p in range(whole.start, whole.stop):
                one, again = slice(p, p + 1), retry[:, p]
                if not again.all():
                    yield piece(k, one, lanes, np.s_[~again, one], frame, deficient)._replace(
                        lams=places[~again]
                    )
                if again.any():
                    if axes is None or problem.class_weight is not None:
                        spectrum = orthogonal_spectrum(design, self.weight[p], self.factor[p])
                        small = 8 * math.prod(spectrum.shape) <= problem.scratch / 2
                        axes = Blocks(spectrum, np.float64, problem.columns, keep=small)
                    rest = self._lanes(spectrum, lanes.lams[again, one], one)
                    rest.passes += lanes.passes[again, one]
                    climb(problem, axes, rest)
                    open_ = is_deficient(spectrum, self.factor[p], rest.lams)
                    yield piece(k, one, rest, np.s_[:], spectrum, open_)._replace(
                        lams=places[again]
                    )
        return self._mean(lanes)
