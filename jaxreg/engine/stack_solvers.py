"""The solvers of a stack. A data set that needs more care is left to its own call."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from jaxreg.design.folds import Folds
from jaxreg.design.layout import Layout
from jaxreg.design.spectral import FACTORED
from jaxreg.design.stack import Sets, StackData
from jaxreg.engine.adjoint import audit_failed
from jaxreg.engine.build import Frames, shape_of
from jaxreg.engine.iterative import Iterative
from jaxreg.engine.lanes import Lanes
from jaxreg.engine.solutions import LOSS_ERROR, Accuracy, Iterate, Piece
from jaxreg.engine.stacked import Stacked
from jaxreg.engine.status import Status
from jaxreg.runtime.arrays import F64, Host


@dataclass
class _InStack(Iterate):
    numbers: Host  # each target's data set

    @property
    def layout(self) -> Layout:
        return self.frame.layout.hosted()

    def predictor(self, lams: slice, targets: slice) -> Callable[[Any], Host]:
        coords, numbers = self.at(lams, targets), self.numbers[targets]
        return lambda rows: Sets.of(rows, numbers).predict(coords).transpose(2, 0, 1, 3)


class OfStack(Iterative):
    """All the lanes are one batch."""

    problem: Stacked

    def _arrange(self) -> None:
        problem, stack = self.problem, self.problem.stack
        self.shape = shape_of(problem, self.folds.size * problem.targets)
        self.near, self.undetermined, self.careful = None, False, False
        self.most_lanes, self.keep, self.abreast = 2 * self.shape.lanes, True, 1
        self.batches = [(slice(0, problem.targets), slice(0, self.folds.size))]
        data = StackData(stack, self.folds.size * problem.single.targets)
        strengths = problem.strengths
        self.shared = Frames(data, data, strengths[strengths > 0])
        # Each data set's lanes are stepped only between these λ.
        self.window = np.tile([[0.0], [np.inf]], len(strengths))
        (self.batch,) = self._batches(range(self.folds.size))

        def idle(lanes: Lanes, window: Host = self.window, each: int = data.problems) -> Host:
            low, high = window[:, lanes.problem // each]
            return (lanes.lam < low) | (lanes.lam > high)

        self.batch.path.engine.idle = idle

    def ceilings(self) -> Host:
        """(sets,): as `ceiling` has it for one."""
        return self.problem.strengths[:, 0] * self.batch.path.engine.problems.null.curvature.max()

    def floor(self, lam: float) -> Any:
        """(sets,)."""
        self.last = lam
        ahead, count = self.batch.ahead(), len(self.problem.shifts)
        busy, floor = np.reshape(ahead.busy, (count, -1))[:, 0], np.full(count, np.inf)  # type: ignore[arg-type]
        levels, apart = (x.reshape(busy.sum(), -1) for x in (ahead.levels, ahead.apart))
        floor[busy] = np.where(
            apart.all(axis=1), np.inf, self.problem.weakest[busy] * levels.min(axis=1)
        )
        return floor

    def audit_each(self, lowest: Host) -> Any:
        """(sets,): whether the estimated losses fail a check, at the first node from `lowest`."""
        path, count = self.batch.path, len(lowest)
        nodes = np.exp(sorted(path.nodes))
        lams = nodes[nodes.searchsorted(lowest).clip(max=len(nodes) - 1)]
        lams = lams.repeat(self.problem.single.targets)[None]
        lanes, theta = path.lanes(lams, path.every), path.start(lams, path.every).guess
        return audit_failed(path.engine, lanes, theta, LOSS_ERROR).reshape(count, -1).any(axis=1)

    def solve(self, lams: Host, folds: range, accuracy: Accuracy) -> Iterator[Piece]:
        numbers = np.arange(self.problem.targets) // self.problem.single.targets
        for piece in super().solve(lams, folds, accuracy):
            yield piece._replace(path=_InStack(**vars(piece.path), numbers=numbers))


class _Spectra(NamedTuple):
    """One fold of each data set, in the axes where its Gram matrix and penalty are diagonal."""

    axes: Host  # (sets, axes, features)
    values: Host  # (sets, 1, axes)
    coords: Host  # (sets, targets, axes): of AᵀWy
    mean: Host  # (sets, features, 1)
    level: Host  # (targets,): the mean of y
    size: Host  # (targets,): that of y about it
    unevenness: Host  # (sets, 1): of the fold's own penalty


class RidgesOfStack:
    """The linear family's closed form, for targets that share their weights."""

    pace = 1, 20

    def __init__(self, problem: Stacked, folds: Folds) -> None:
        self.problem, self.folds, single = problem, folds, problem.single
        offset = single.offsets(slice(None))
        self.y = single.y(slice(None)).astype(F64) - (0 if offset is None else offset[0])
        self.columns = problem.stack.columns_first(F64)
        weights = np.stack([single.weight * folds.pair(k)[0] for k in range(folds.size)])
        factors = problem.factors(np.tile(weights, (len(self.columns), 1)))
        factors = factors.reshape(len(self.columns), folds.size, -1).swapaxes(0, 1)
        self.spectra = list(map(self._spectra, weights, factors[..., problem.stack.first :]))
        self.window = np.tile([[0.0], [np.inf]], len(self.columns))

    def _spectra(self, weight: Host, factor: Host) -> _Spectra:
        share, root = weight / weight.sum() * self.problem.fit_intercept, np.sqrt(weight)
        columns, unit = self.columns[:, self.problem.stack.first :], factor[:, None] ** -0.5
        mean, level = (columns @ share)[..., None], self.y @ share
        columns, y = (columns - mean) * root, (self.y - level[:, None]) * root
        values, axes = np.linalg.eigh(columns @ columns.mT * unit * unit.mT)
        axes, ratio = axes.mT * unit, unit.max(axis=2) / unit.min(axis=2)
        coords, size = y @ columns.mT @ axes.mT, np.linalg.norm(y, axis=1)
        return _Spectra(axes, np.maximum(values, 0)[:, None], coords, mean, level, size, ratio)

    def solve(self, lams: Host, folds: range, accuracy: Accuracy) -> Iterator[Piece]:
        problem, sets, count = self.problem, len(self.columns), len(lams)
        aim = problem.aim if accuracy == Accuracy.TOL else LOSS_ERROR
        numbers = np.arange(problem.targets) // len(self.y)
        lams = np.broadcast_to(lams, (count, problem.targets)).reshape(count, sets, -1)
        outside = (lams < self.window[0, :, None]) | (lams > self.window[1, :, None])
        for k in folds:
            axes, values, coords, mean, level, size, unevenness = self.spectra[k]
            own = coords / (values + lams[..., None])
            coef = own @ axes
            theta = np.concatenate(
                [level[:, None] - coef @ mean] * problem.fit_intercept + [coef], 3
            )
            # Rounding changes the Gram matrix by a share of its largest eigenvalue, and AᵀWy too.
            length, largest = np.linalg.norm(own, axis=3), values[..., -1]
            error = FACTORED * unevenness * (largest * length + largest**0.5 * size)
            sound = error <= aim * length * (values[..., 0] + lams)
            status = np.where(sound, Status.CONVERGED, Status.ROUNDING)
            status = np.where(outside, Status.UNKNOWN, status).reshape(count, -1)
            weight = problem.weight * self.folds.pair(k)[1]
            rows = np.flatnonzero(weight)
            residuals = theta @ self.columns[..., rows] - self.y[:, rows]
            loss = (residuals**2 @ (weight[rows] / weight.sum())).reshape(count, -1)
            theta = theta.reshape(count, problem.targets, 1, -1)
            path = _InStack(problem.stack, theta, np.zeros(problem.targets), None, numbers)
            everything = np.arange(count), slice(0, problem.targets)
            yield Piece(k, *everything, path, status, 1 + 0 * status, False, loss)

    def ceiling(self) -> float:
        return np.inf

    def floor(self, lam: float) -> Any:
        return self.problem.weakest * self.problem.total

    def audit_each(self, lowest: Host) -> Host:
        """Its losses rest on no estimate."""
        return np.zeros(len(lowest), bool)


def stack_solver(problem: Stacked, folds: Folds, count: int | None) -> Any:
    if problem.likelihood.quadratic and not problem.weighs_by_target and not problem.workspace.jit:
        return RidgesOfStack(problem, folds)
    return OfStack(problem, folds, count)
