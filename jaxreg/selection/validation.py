"""Held-out losses and scores along a grid, for any form of `cv`."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxreg.data.arrays import Host
from jaxreg.data.folds import all_rows
from jaxreg.fitting.assembly import SweepBuilder
from jaxreg.fitting.lanes import solve_lanes
from jaxreg.fitting.paths import Piece
from jaxreg.fitting.problem import Problem
from jaxreg.fitting.scoring import Tiles, tally
from jaxreg.metrics import Scorer
from jaxreg.selection import leave_one_out
from jaxreg.selection.splits import make_folds


class Curves(NamedTuple):
    """Each is (folds, λ, targets). Leave-one-out counts as one fold."""

    loss: Host
    squared_loss: Host  # known where there is a single fold
    score: Host
    converged: Host
    n_iter: Host
    deficient: Host

    def join(self, other: "Curves", order: Host) -> "Curves":
        pairs = zip(self, other, strict=True)
        return Curves(*(np.concatenate(pair, axis=1)[:, order] for pair in pairs))


class Validation:
    def __init__(
        self, problem: Problem, cv: Any, groups: Any, seed: int, scorer: Scorer | None = None
    ) -> None:
        self.problem, self.scorer = problem, scorer
        self.by_rows = isinstance(cv, str) and cv in ("loo", "alo")
        if self.by_rows and groups is not None:
            raise ValueError(
                f"cv={cv!r} leaves out single rows and cannot honour groups. To leave out one "
                "group at a time, pass the groups as cv."
            )
        self.scheme = leave_one_out.scheme(problem, cv) if self.by_rows else None
        self.folds = (
            all_rows(problem.rows) if self.by_rows else make_folds(problem, cv, groups, seed)
        )
        totals = [
            problem.weights(self._held_out(k), slice(None)).sum(axis=1)
            for k in range(self.folds.size)
        ]
        self.weight = np.stack(totals)[:, None]  # (folds, 1, targets or 1): held-out weight

    def _held_out(self, k: int) -> Host:
        return self.folds.pair(k)[1] * (self.problem.weight > 0)

    def _pieces(self, lams: Host, refit: bool) -> Iterator[Piece]:
        """Those of the fit on all rows have the fold number `folds.size`."""
        if self.scheme:
            return self.scheme(self.problem, lams)
        folds = self.folds.and_all_rows(self.problem.rows) if refit else self.folds
        return solve_lanes(self.problem, folds, lams, want_loss=True)

    def curves(self, lams: Host, refit: SweepBuilder | None = None) -> Curves:
        size = self.folds.size
        shape = size, len(lams), self.problem.targets
        found = Curves(
            *(np.zeros(shape, kind) for kind in (float, float, float, bool, np.int32, bool))
        )
        for piece in self._pieces(lams[:, None], refit is not None):
            if piece.fold == size:
                if refit:
                    refit.add(piece)
                continue
            where = piece.fold, piece.lams, piece.targets
            found.converged[where], found.n_iter[where] = piece.converged, piece.n_iter
            found.deficient[where] = piece.deficient
            if piece.loss is not None and self.scorer is None and size > 1:
                found.loss[where] = piece.loss
            else:
                means = tally(self.problem, piece, self._held_out(piece.fold), self.scorer)
                found.loss[where], found.squared_loss[where], found.score[where] = means
        return found

    def pooled(self, values: Host) -> Host:
        """The mean over the folds, by held-out weight, of those whose value is defined."""
        weight = self.weight * ~np.isnan(values)
        with np.errstate(invalid="ignore"):
            return np.where(weight > 0, weight * values, 0).sum(axis=0) / weight.sum(axis=0)

    def std_error(self, values: Host, squares: Host | None = None) -> Host:
        """Of `pooled(values)`: over the folds, or with one fold, over its rows' `squares`."""
        with np.errstate(all="ignore"):
            if len(values) > 1:
                return np.sqrt(self.pooled((values - self.pooled(values)) ** 2) / (len(values) - 1))
            assert squares is not None
            rows = np.count_nonzero(self._held_out(0))
            return np.sqrt(np.maximum(squares[0] - values[0] ** 2, 0) / (rows - 1))

    def predictions(self, lam: Host) -> Host:
        """(rows, targets, classes): the mean at one λ, or one per target, over the folds that
        hold each row out. NaN for a row that none does.
        """
        problem = self.problem
        total = np.zeros((problem.rows, problem.targets, problem.columns), problem.dtype)
        for piece in self._pieces(lam.reshape(1, -1), refit=False):
            if piece.fold < self.folds.size:
                held_out = self._predicted(piece.fold)
                tiles = Tiles(problem, piece, held_out)
                for _, some, scored in tiles:
                    targets = slice(
                        piece.targets.start + some.start, piece.targets.start + some.stop
                    )
                    found = np.zeros_like(total[:, targets])
                    for (rows, real), tile in zip(tiles.parts, scored, strict=True):
                        mean = np.asarray(problem.likelihood.family.mean(tile.eta))
                        found[rows[real]] = mean[:, 0].T[real]
                    total[:, targets] += tiles.layout.add_up(found)
        times = sum(self._predicted(k).astype(int) for k in range(self.folds.size))
        total /= np.where(times, times, np.nan)[:, None, None]
        return total

    def _predicted(self, k: int) -> Host:
        return (self._held_out(k) if self.by_rows else self.folds.pair(k)[1]) > 0
