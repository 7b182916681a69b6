"""The linear family, in closed form: one spectrum per fold serves every λ and target."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, reduce
from itertools import compress
from typing import Any

import jax
import numpy as np

from jaxreg.design.design import CANCELLATION
from jaxreg.design.folds import Folds
from jaxreg.design.frame import Frame
from jaxreg.design.kernel import KernelSpectrum
from jaxreg.design.moments import Moments, moments
from jaxreg.design.spectral import Axes, Spectrum, error_curve, squared_errors
from jaxreg.engine.problem import Problem
from jaxreg.engine.refinement import refine
from jaxreg.engine.solutions import (
    LOSS_ERROR,
    Accuracy,
    Path,
    Piece,
    RidgePath,
    for_targets,
    is_deficient,
)
from jaxreg.engine.spectra import Spectra
from jaxreg.engine.status import Status
from jaxreg.runtime.arrays import EPS, Host, add_trees, as_slice
from jaxreg.runtime.sizes import PRODUCT_ROWS, batches, row_blocks

# The most folds whose rows are summed apart, so that each row is read once.
MOST_CELLS = 32
# Refinement in a Gram matrix's axes needs them to be at least this exact.
REFINABLE = 1e-3
# The partial fractions of a pair of axes cost as much as so many products.
PER_PAIR = 1000


class Targets:
    """Some columns of y − offset, about their means, so that a large mean cancels no digits."""

    def __init__(self, problem: Problem, part: slice) -> None:
        self.problem, self.part = problem, part
        self.count = part.stop - part.start
        self.shift = np.zeros(self.count)
        if problem.fit_intercept:
            # Starting from one row's value makes a constant target exactly zero.
            heaviest, hosts = problem.weight.argmax(0, keepdims=True), problem.hosts
            firsts = hosts.collect((problem.weight[heaviest], self.take(heaviest)[:, 0]))
            self.shift = max(firsts, key=lambda pair: pair[0])[1]
            blocks = row_blocks(np.arange(problem.rows), self.count)
            mean = hosts.sum(sum(self.take(rows) @ problem.weight[rows] for rows in blocks))
            mean /= problem.total
            grid = np.ldexp(1.0, np.frexp(mean)[1] - 12)
            self.shift = self.shift + np.round(mean / grid) * grid

    def take(self, rows: Host) -> Host:
        """(targets, rows)."""
        y = self.problem.y(self.part, as_slice(rows)) - self.shift[:, None]
        offset = self.problem.offsets(self.part, as_slice(rows))
        return y if offset is None else y - offset[0]

    def moments(self, frame: Frame, weight: Host, gram: bool = True) -> Moments:
        """One pass over the rows that have weight."""
        cells = [np.flatnonzero(weight)]
        return moments(frame, self.take, weight, cells, gram, self.problem.tick)[0]


class FoldMoments:
    """Those of some targets on any of the folds' rows.

    Where the folds partition the rows, each row is read once, and a fold is a sum of cells.
    """

    def __init__(self, targets: Targets, folds: Folds, by_cells: bool) -> None:
        self.targets, self.problem, self.cells = targets, targets.problem, []
        if by_cells and folds.labels is not None:
            weight, self.cell = self.problem.weight, folds.labels + 1
            self.size = folds.size + 1
            self.present = np.flatnonzero(self._counts(weight > 0))
            rows = [np.flatnonzero((self.cell == k) & (weight > 0)) for k in self.present]
            self.cells = moments(
                self.problem.design, targets.take, weight, rows, True, self.problem.tick
            )

    def _counts(self, rows: Host) -> Host:
        return self.problem.hosts.sum(np.bincount(self.cell, rows, self.size))

    def over(self, multiplicity: Host) -> Moments:
        if not self.cells:
            return self.targets.moments(self.problem.design, self.problem.weight * multiplicity)
        used = list(compress(self.cells, self._counts(multiplicity)[self.present]))
        return reduce(add_trees, used) if used else jax.tree.map(np.zeros_like, self.cells[0])


@dataclass
class _Fold:
    """What is kept of a fold: its axes, and the moments in them of the last batch of targets."""

    fast: Axes | None
    careful: Spectrum | None = None
    part: slice | None = None
    trained: Any = None
    curve: Any = None  # for wide data, their held-out loss by λ, and that of 0


class ClosedForm:
    def __init__(self, problem: Problem, folds: Folds, scored: bool = True) -> None:
        self.problem, self.folds, self.scored = problem, folds, scored
        self.spectra, width = Spectra(problem), min(problem.design.shape)
        self.room = problem.budget.squares_that_fit(width, 1 / 2) / 2
        self.by_cells = not problem.wide and folds.size <= min(2 * self.room, MOST_CELLS)
        copies = 10 + (2 + problem.wide) * min(folds.size, MOST_CELLS)
        # With its targets in one batch, a search sums them only once.
        share = problem.budget.without_hessians if problem.wide else 1
        self.parts = batches(problem.targets, problem.room_for(width * copies + 2048, share))
        self.kept: dict[int, _Fold] = {}
        self.sums: FoldMoments | None = None
        self.least = np.inf
        kept = len(self.parts) == 1 and folds.size <= min(self.room, MOST_CELLS)
        self.pace = 1, 20 if kept else 50

    def ceiling(self) -> float:
        return np.inf  # A higher λ costs it nothing.

    def floor(self, lam: float) -> float:
        return min(self.least, self._hidden_floor)

    @cached_property
    def _hidden_floor(self) -> float:
        """That of the orthogonal axes, if the fast ones hide some, and otherwise infinite."""
        problem, k = self.problem, max(self.kept, default=0)
        room = problem.budget.has_room_for_care(problem.rows, problem.design.shape, 0)
        if problem.is_kernel or not (room and k in self.kept and (axes := self.kept[k].fast)):
            return np.inf
        weight = problem.weight * self.folds.pair(k)[0]
        if not self.spectra.hides_axes(axes, weight):
            return np.inf
        self.kept[k].careful = careful = self.kept[k].careful or self.spectra.careful(weight)
        return careful.floor()

    def kernel_axes(self) -> Axes | None:
        """Those of some fold of wide data, if any are at hand."""
        kept = (fold.fast for fold in self.kept.values() if self.problem.wide)
        return next(filter(None, kept), None)

    def audit(self, lowest: float) -> float:
        return 0

    def prove_below(self, lam: float) -> None:
        """Its losses rest on no estimate."""

    def solve(self, lams: Host, folds: range, accuracy: Accuracy) -> Iterator[Piece]:
        # A search will go on to other λ.
        span = np.array([0, np.inf]) if accuracy != Accuracy.TOL else lams
        for part in self.parts:
            if self.sums is None or self.sums.targets.part != part:
                self.sums = FoldMoments(Targets(self.problem, part), self.folds, self.by_cells)
            for group in self.problem.design.layout.rounds(len(folds)):
                for k, fold in self._prepared(self.sums, folds[group], span):
                    pieces = self._pieces(self.sums, k, fold, for_targets(lams, part), accuracy)
                    with np.errstate(all="ignore"):
                        found = list(pieces)
                    yield from found

    def _prepared(self, sums: FoldMoments, folds: range, span: Host) -> Iterator[tuple[int, _Fold]]:
        """These folds with their axes, which are found side by side, and their moments."""
        problem, part = self.problem, sums.targets.part
        stale = [k for k in folds if k not in self.kept or self.kept[k].part != part]
        train = {k: self.folds.pair(k)[0] for k in stale}
        trained = {k: None if problem.wide else sums.over(train[k]) for k in stale}
        new = [k for k in stale if k not in self.kept]
        grams = [(trained[k] or [None])[0] for k in new]
        weights = [problem.weight * train[k] for k in new]
        axes = self.spectra.fast(weights, grams, span) if new else []
        found = self.kept | dict(zip(new, map(_Fold, axes), strict=True))
        for k in folds:
            fold = found[k]
            if k in stale and fold.fast:
                fold.part, fold.curve, self.least = part, None, min(self.least, fold.fast.floor())
                if (own := trained[k]) is None:
                    fold.trained = sums.targets.moments(fold.fast, problem.weight * train[k], False)
                else:
                    assert isinstance(fold.fast, Spectrum)
                    fold.trained = Moments(None, own.cross @ fold.fast.basis, own.squares)
            if len(self.kept) < min(self.room, MOST_CELLS) or k == self.folds.size - 1:
                self.kept[k] = fold
            yield k, fold

    def _pieces(
        self, sums: FoldMoments, k: int, fold: _Fold, lams: Host, accuracy: Accuracy
    ) -> Iterator[Piece]:
        """The λ that the fast axes resolve, and then the others, refined against the data."""
        targets, (train, test) = sums.targets, self.folds.pair(k)
        weight, sound = self.problem.weight * train, np.zeros(len(lams), bool)

        def piece(some: Host, axes: Axes, coords: Host) -> Piece:
            shape = some.sum(), targets.count
            path = RidgePath(axes, coords, targets.shift, lams[some])
            status, deficient = np.full(shape, Status.CONVERGED), axes is not fold.fast
            deficient = (deficient or self.problem.wide) and is_deficient(axes, lams[some])
            return Piece(
                k, np.flatnonzero(some), targets.part, path, status, 1 + 0 * status, deficient
            )

        if fold.fast:
            sound = self._resolved(fold, lams, accuracy)
            if sound.any():
                found = piece(sound, fold.fast, fold.trained.cross)
                yield found._replace(loss=self._loss(sums, fold, found.path, train, test))
            rough = ~sound & (fold.fast.inexact(lams) <= REFINABLE).all(axis=1)
            if rough.any() and isinstance(fold.fast, Spectrum):
                yield from _refined(piece(rough, fold.fast, fold.trained.cross), targets, weight)
                sound |= rough
        if not sound.all() and fold.fast and self.problem.is_kernel:  # which has no careful route
            found = piece(~sound, fold.fast, fold.trained.cross)
            yield found._replace(status=np.full_like(found.status, Status.ROUNDING))
        elif not sound.all():
            fold.careful = fold.careful or self.spectra.careful(weight)
            self.least = min(self.least, fold.careful.floor())
            found = piece(~sound, fold.careful, targets.moments(fold.careful, weight, False).cross)
            yield from _refined(found, targets, weight) if accuracy == Accuracy.TOL else [found]

    def _resolved(self, fold: _Fold, lams: Host, accuracy: Accuracy) -> Host:
        assert fold.fast
        if accuracy == Accuracy.AHEAD and self._hidden_floor == np.inf:
            return np.ones(len(lams), bool)
        _, coords, squares = fold.trained
        tol = self.problem.aim if accuracy == Accuracy.TOL else LOSS_ERROR
        # Plain least squares is always refined: there, users expect every digit.
        wanted = np.full(len(lams), lams.any() or self.problem.wide)
        sound = wanted & (fold.fast.errors(coords, lams, squares, False) <= tol).all(axis=1)
        if (open_ := wanted & ~sound & (fold.fast.inexact(lams) < 0.5).all(axis=1)).any():
            sound[open_] = (fold.fast.errors(coords, lams[open_], squares, True) <= tol).all(axis=1)
        return sound

    def _loss(
        self, sums: FoldMoments, fold: _Fold, path: Any, train: Host, test: Host
    ) -> Host | None:
        """From the held-out rows' moments. That is a difference of large sums, which may cancel."""
        if not self.scored or path.lams.shape[1] > 1:
            return None
        if not (total := self.problem.hosts.sum(self.problem.weight @ test)):
            return None
        axes, coords, lams = path.frame, path.coords, path.lams[:, 0]
        if isinstance(axes, KernelSpectrum) and not self.problem.hosts.differ(train, test):
            return axes.unexplained(coords, lams) / total
        if not self.problem.wide:
            tested = sums.over(test)
            found, squares = squared_errors(axes, coords, lams, tested), tested.squares
        else:
            if fold.curve is None:
                rows, width = self.problem.hosts.total(test > 0), axes.shape[1]
                few = len(coords) * (len(lams) * rows - width) < width * (rows + PER_PAIR)
                if few and not axes.layout.factorises:
                    return None  # The predictions themselves are cheaper.
                tested = sums.targets.moments(axes, self.problem.weight * test)
                fold.curve = error_curve(axes, coords, tested), tested.squares
            found, squares = fold.curve[0](lams), fold.curve[1]
        sound = np.all(found >= CANCELLATION * squares)
        return found / total if sound else None


def _refined(piece: Piece, targets: Targets, weight: Host) -> Iterator[Piece]:
    """The piece with its error measured against the data, and reduced."""
    problem, path = targets.problem, piece.path
    assert isinstance(path, RidgePath) and isinstance(path.frame, Spectrum)
    most = problem.room_for(8 * (problem.design.shape[1] + PRODUCT_ROWS) * targets.count)
    for part in batches(len(piece.lams), most):
        lams, theta = path.lams[part], path.frame.lift(path.at(part, slice(None))[:, :, 0])
        goal = problem.aim if lams.any() else max(problem.aim**2, EPS)
        theta, error = refine(path.frame, theta, lams, weight, targets.take, goal)
        yield piece._replace(
            lams=piece.lams[part],
            path=Path(problem.design, theta[:, :, None], path.shift),
            status=np.where(error + EPS <= problem.aim, Status.CONVERGED, Status.ROUNDING),
            n_iter=piece.n_iter[part] + 1,
        )
