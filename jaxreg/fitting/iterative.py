"""The other families: batch the lanes to fit the memory, and climb a ladder of methods.

A lane that one method cannot verify goes on to a dearer one. The last resort is a fold's own
orthogonal axes, in float64, where collinear columns do no harm.
"""

from collections.abc import Iterator
from itertools import product
from typing import Any

import numpy as np

from jaxreg.data.arrays import Host, even, slices, tile_size
from jaxreg.data.blocks import Blocks
from jaxreg.data.folds import Folds
from jaxreg.fitting.grid import typical_curvature
from jaxreg.fitting.linear import Spectra
from jaxreg.fitting.paths import Path, Piece, for_targets, is_deficient
from jaxreg.fitting.problem import Problem
from jaxreg.fitting.start import intercept_only
from jaxreg.solvers.orthogonal import orthogonal_spectrum
from jaxreg.solvers.preconditioners import Exact, Shared
from jaxreg.solvers.waves import HISTORY, Lanes, Method, Waves

WAVE = 8
# The most classes × features for which softmax may form a whole Hessian.
JOINT_HESSIAN = 1500

SHARED = Method(Shared, newton=False, patience=60)
ANCHORED = Method(Exact, newton=False, patience=60)
NEWTON = Method(Exact, newton=True, patience=100)
LAST_SHARED = SHARED._replace(patience=1 << 30)


def ladder(m: int, width: int, classes: int, lanes: int) -> list[Method]:
    """The methods to try, from the cheapest for this shape to the surest."""
    size = classes * width
    if classes > 1 and size > JOINT_HESSIAN:
        return [SHARED, LAST_SHARED]
    if size <= 12 or min(lanes, 48) * m * size**2 <= 1e8:
        return [NEWTON]
    return [SHARED, ANCHORED, NEWTON]


def lanes_that_fit(problem: Problem, width: int, method: Method) -> int:
    classes, block = problem.columns, min(problem.rows, tile_size() // 1024)
    numbers = classes * ((4 * HISTORY + 12) * width + 6 * block)
    if method.kind is Exact:
        numbers += 5 * (classes * width) ** 2 + 2 * classes**2 * block
    # Beyond about a thousand columns, wider products are no faster.
    return max(int(min(problem.scratch / 2 / (8 * numbers), tile_size() / 2048 / classes)), 1)


def solve_iterative(problem: Problem, folds: Folds, lams: Host) -> Iterator[Piece]:
    m, width = problem.rows, min(problem.design.shape)
    count = len(lams) * folds.size * problem.targets
    room = lanes_that_fit(problem, width, ladder(m, width, problem.columns, count)[0])
    most = min(room / min(WAVE, len(lams)), problem.scratch / 4 / (8 * 6 * m))
    # Standardised wide data has a kernel for each set of weights.
    apart = problem.wide and problem.setup.standardize
    fold_count = 1 if apart else even(folds.size, most)
    target_count = even(
        problem.targets, 1 if apart and problem.class_weight is not None else most / fold_count
    )
    solutions = 8 * 2 * fold_count * target_count * problem.columns * width
    segments = slices(len(lams), even(len(lams), problem.scratch / 4 / solutions))

    data = None if apart else _blocks(problem, problem.weight, lams)
    for fold_part, target_part in product(
        slices(folds.size, fold_count), slices(problem.targets, target_count)
    ):
        batch = _Batch(problem, folds, fold_part, target_part, (fold_count, target_count))
        if apart:
            data = _blocks(problem, batch.weight[0], lams)
        for segment in segments:
            yield from batch.solve(data, for_targets(lams, batch.targets)[segment], segment.start)


def _blocks(problem: Problem, weight: Host, lams: Host) -> Blocks | None:
    """The data in the frame where its lanes start: its own if tall, the kernel's axes if wide."""
    if not problem.wide:
        return Blocks(problem.design, problem.dtype)
    # The kernel's rounding counts for more against λ where the loss is more curved.
    spectrum = Spectra(problem, lams / typical_curvature(problem), problem.tol).fast(
        weight, problem.factor(weight)
    )
    return None if spectrum is None else Blocks(spectrum, np.float64)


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
        lanes = Lanes(
            np.broadcast_to(lams, shape),
            _some(self.y, some),
            self.weight[some],
            _some(self.offset, some),
            factor,
            np.broadcast_to(self.wanted[some], shape),
            theta,
            np.zeros(shape, bool),
            np.zeros(shape, np.int32),
        )
        return lanes

    def solve(self, data: Blocks | None, lams: Host, first: int) -> Iterator[Piece]:
        problem, design = self.problem, self.problem.design
        places = first + np.arange(len(lams))
        count = self.target_part.stop - self.target_part.start
        frame = design if data is None else data.frame
        lanes = self._lanes(frame, lams, slice(None))
        if data is not None:
            _climb(problem, data, lanes)
        retry = lanes.wanted & ~lanes.converged & (lanes.passes < problem.max_iter)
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
                        axes = Blocks(spectrum, np.float64)
                    rest = self._lanes(spectrum, lanes.lams[again, one], one)
                    rest.passes += lanes.passes[again, one]
                    _climb(problem, axes, rest)
                    open_ = is_deficient(spectrum, self.factor[p], rest.lams)
                    yield piece(k, one, rest, np.s_[:], spectrum, open_)._replace(
                        lams=places[again]
                    )


def _some(array: Any, problems: Any) -> Any:
    """Some problems' part of an array (..., problems or 1, rows)."""
    return array if array is None or array.shape[-2] == 1 else array[..., problems, :]


def _climb(problem: Problem, data: Blocks, lanes: Lanes) -> None:
    """Run the first method on all the problems together, and the others on each that needs them."""
    m, width = data.frame.shape
    if not width:
        lanes.converged[:] = True
        return

    def run(method: Method, lanes: Lanes, most: int) -> None:
        if (lanes.wanted & ~lanes.converged).any():
            room = lanes_that_fit(problem, width, method) // lanes.wanted.shape[1]
            waves = Waves(
                problem.likelihood, data, lanes, method, problem.tol, problem.max_iter, problem.tick
            )
            waves.solve(max(min(most, len(lanes.lams), room), 1))

    first, *others = ladder(m, width, problem.columns, lanes.wanted.size)
    run(first, lanes, WAVE)
    for method, p in product(others, range(lanes.wanted.shape[1])):
        one = slice(p, p + 1)
        # Views, so that what the method finds lands in `lanes`.
        single = Lanes(
            *(
                lanes.lams[:, one],
                _some(lanes.y, one),
                lanes.weight[one],
                _some(lanes.offset, one),
                lanes.factor[one],
            ),
            *(x[:, one] for x in (lanes.wanted, lanes.theta, lanes.converged, lanes.passes)),
        )
        run(method, single, 1 if method.newton else WAVE)
