"""Held-out losses and scores along a grid, for any form of `cv`."""

import copy
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from jaxreg.design.folds import Folds
from jaxreg.design.memory import check_result
from jaxreg.engine.by_targets import ByTargets
from jaxreg.engine.held_out import METRIC_PER_ROW, Tiles, tally, worst_row
from jaxreg.engine.problem import Problem
from jaxreg.engine.solutions import Accuracy, Piece, Solver, outer_index
from jaxreg.engine.solvers import solver_for
from jaxreg.engine.status import Status
from jaxreg.inputs.metrics.scorers import Scorer
from jaxreg.inputs.preparation import remembered
from jaxreg.inputs.setup import Setup
from jaxreg.runtime.arrays import Host, weighted
from jaxreg.selection import leave_one_out
from jaxreg.selection.metric import scoring_into
from jaxreg.selection.splits import is_consecutive, warn_kept, with_folds

Collect = Callable[[Piece], object]


# The fields of `Curves` for a fold that does not count.
BLANK = np.nan, np.nan, np.nan, Status.CONVERGED, False


class Curves(NamedTuple):
    """Each is (folds, λ, targets). Leave-one-out counts as one fold."""

    loss: Host
    squared_loss: Host  # known where there is a single fold
    score: Host
    status: Host
    deficient: Host

    @property
    def converged(self) -> Host:
        return self.status == Status.CONVERGED

    def join(self, other: "Curves", order: Host) -> "Curves":
        pairs = zip(self, other, strict=True)
        return Curves(*(np.concatenate(pair, axis=1)[:, order] for pair in pairs))


def is_by_rows(cv: Any, groups: Any) -> bool:
    """Whether `cv` names a form of leave-one-out."""
    by_rows = isinstance(cv, str) and cv in ("loo", "alo")
    if by_rows and groups is not None:
        raise ValueError(
            f"cv={cv!r} leaves out single rows and cannot honour groups. To leave out one group at "
            "a time, pass the groups as cv."
        )
    return by_rows


class Validation:
    """With `refit`, the fit on all rows is solved beside the folds, as fold number `folds.size`.

    Its `problem` has allowed for the memory that `cv` takes, so use that one from then on.
    """

    score_accuracy = 1e-7  # Scores that agree to this share are a tie. A search's are rougher.

    def __init__(
        self,
        problem: Problem,
        cv: Any,
        groups: Any,
        seed: int,
        scorer: Scorer | None = None,
        refit: bool = False,
    ) -> None:
        self.scorer, self.with_refit = scorer, refit
        self.by_rows = is_by_rows(cv, groups)
        self.consecutive = is_consecutive(problem.in_time, cv, groups)
        self.scheme = None
        if self.by_rows:
            problem = problem.factorising(f"cv={cv!r}")
            self.scheme = leave_one_out.scheme(problem, cv)
            every, left = np.ones(problem.rows, bool), leave_one_out.can_leave(problem)
            self.folds = Folds(1, lambda k: (every, left))
            if problem.labelled:
                warn_kept(problem, problem.class_totals(~left * problem.weight) > 0)
        else:
            problem, self.folds = with_folds(problem, cv, groups, seed)
        self.problem = problem
        totals = [_held_out_totals(problem, *self.folds.pair(k)) for k in range(self.folds.size)]
        # The held-out weight, (folds, 1, targets or 1), and that without the class weights.
        self.weight, self.score_weight = (
            problem.hosts.sum(np.reshape(part, (len(part), 1, -1)))
            for part in zip(*totals, strict=True)
        )
        for t in np.flatnonzero(~self.weight.any(axis=(0, 1)))[:1]:
            name = (problem.response.names or range(problem.targets))[t]
            raise ValueError(
                f"cv has no fold in which target {name!r} has weight in both the training and the "
                "held-out rows. Use other folds, or drop the target."
            )
        self._solver: Solver | None = None
        if scorer and problem.likelihood.joint:
            rows = max(
                problem.hosts.total(self.folds.pair(k)[1] > 0) for k in range(self.folds.size)
            )
            size = 8 * METRIC_PER_ROW * (len(problem.present) - 1) * rows
            what = f"A metric of {rows:,} held-out rows × {len(problem.present):,} classes"
            problem.budget.require_beside(size, what, "or use more folds, or no metric")

    @property
    def remembered(self) -> Setup:
        """The setup for a result."""
        return remembered(self.problem)._replace(consecutive_folds=self.consecutive)

    def on(self, problem: Problem) -> "Validation":
        """The same folds for another problem on these rows, with its fit on all of them."""
        other = copy.copy(self)
        other.problem, other.with_refit, other._solver = problem, True, None
        return other

    def solver(self, lams: Host | None = None) -> Solver:
        """It is chosen for the first λ that are asked for, or without any for a search."""
        if self._solver is None:
            problem = self.problem
            folds = self.folds.and_all_rows(problem.rows) if self.with_refit else self.folds
            if self.scheme and problem.is_mixed:
                self._solver = ByTargets(problem, folds, partial(self.scheme, lams=lams))
            else:
                self._solver = (
                    self.scheme(problem, lams) if self.scheme else solver_for(problem, folds, lams)
                )
        return self._solver

    @cached_property
    def held_out_rows(self) -> int:
        """How many rows with weight the folds hold out, all told."""
        counts = (np.count_nonzero(self._held_out(k)) for k in range(self.folds.size))
        return int(self.problem.hosts.sum(sum(counts)))

    def _held_out(self, k: int, scored: bool = False) -> Host:
        weight = self.problem.sample_weight if scored else self.problem.weight
        return self.folds.pair(k)[1] * (weight > 0)

    def blank(self, count: int) -> Curves:
        shape = self.folds.size, count, self.problem.targets
        # Choosing from them takes a few copies.
        check_result(
            80 * np.prod(shape, dtype=float), "The curves", "Use fewer folds, λ or targets."
        )
        return Curves(*(np.zeros(shape, kind) for kind in (float, float, float, np.int8, bool)))

    def curves(
        self,
        lams: Host,
        refit: Collect | None = None,
        accuracy: Accuracy = Accuracy.TOL,
        folds: range | None = None,
    ) -> Curves:
        """At `lams` (λ,) or (1, targets). `refit` gets the pieces of the fit on all rows."""
        problem, size, found = self.problem, self.folds.size, self.blank(len(lams))
        sinks = [
            scoring_into(self.scorer.into(scores)) if self.scorer else None
            for scores in found.score
        ]
        folds = folds or range(size + bool(refit))
        for piece in self.solver(lams).solve(lams.reshape(len(lams), -1), folds, accuracy):
            problem.tick(piece.status.size * (accuracy != Accuracy.AHEAD))
            if refit and piece.fold == size:
                refit(piece)
                continue
            where = piece.fold, *piece.where
            found.status[where], found.deficient[where] = piece.status, piece.deficient
            known = piece.loss is not None and size > 1
            if self.scorer or not known:
                rows = self._held_out(piece.fold, bool(self.scorer))
                means = tally(problem, piece, rows, sinks[piece.fold], not known)
                found.loss[where], found.squared_loss[where] = means
            if known:
                found.loss[where] = piece.loss
        if not self.weight.all():
            idle = np.broadcast_to(self.weight == 0, found.loss.shape)
            for part, blank in zip(found, BLANK, strict=True):
                part[idle] = blank
        return found

    def refit(self, lams: Host) -> Iterator[Piece]:
        """The fit on all rows alone, to `tol`, at `lams` (λ, targets or 1)."""
        last = range(self.folds.size, self.folds.size + 1)
        for piece in self.solver(lams).solve(lams, last, Accuracy.TOL):
            yield piece
            self.problem.tick(piece.status.size)

    def mean_loss(self, curves: Curves) -> Host:
        """(λ, targets), by held-out weight."""
        return weighted(curves.loss, self.weight).sum(axis=0) / self.weight.sum(axis=0)

    def worst_row(self, lam: float, k: int, target: int) -> int:
        """That of the greatest loss among those that fold k holds out."""
        pieces = list(self.solver().solve(np.full((1, 1), lam), range(k, k + 1), Accuracy.TOL))
        piece = next(piece for piece in pieces if target in np.r_[piece.targets])
        return worst_row(self.problem, piece, self._held_out(k), target)

    def pooled(self, values: Host, scored: bool = False) -> Host:
        """The mean over the folds, by held-out weight, of losses or scores (folds, λ, targets).

        A fold that is NaN at every λ is left out. One that fails at some λ must not favour them.
        """
        defined = ~np.isnan(values).all(axis=1, keepdims=True)
        weight = (self.score_weight if scored else self.weight) * defined
        with np.errstate(invalid="ignore"):
            return np.where(weight > 0, weight * values, 0).sum(axis=0) / weight.sum(axis=0)

    def std_error(self, values: Host, squares: Host | None = None, scored: bool = False) -> Host:
        """Of `pooled(values)`: over the folds, or with one fold, over its rows' `squares`."""
        with np.errstate(all="ignore"):
            if len(values) > 1:
                apart = values - self.pooled(values, scored)
                size = np.fmax.reduce(np.abs(apart), axis=0) + 1e-300  # Its square may overflow.
                folds = np.count_nonzero(self.weight, axis=0)
                return size * np.sqrt(self.pooled((apart / size) ** 2, scored) / (folds - 1))
            assert squares is not None
            rows = self.problem.hosts.total(
                self._held_out(0) * self.problem.shares(slice(None)) > 0
            )
            return np.sqrt(np.maximum(squares[0] - values[0] ** 2, 0) / (rows - 1))

    def predictions(self, lam: Host) -> Host:
        """(rows, targets, classes): the mean at one λ, or one per target, over the folds that
        hold each row out. NaN for a row that none does.
        """
        problem = self.problem
        total = np.zeros((problem.rows, problem.targets, problem.columns))
        for piece in self.solver().solve(lam.reshape(1, -1), range(self.folds.size), Accuracy.TOL):
            tiles = Tiles(problem, piece, self._predicted(piece.fold))
            for part in tiles.parts:
                own = tiles.tiles(part, tiles.groups)
                for (_, some), tile in zip(tiles.groups, own, strict=True):
                    means = problem.likelihood.means(np.asarray(tile.eta))[:, 0].T
                    total[outer_index(part.rows[part.real], piece.among(some))] += means[part.real]
        times = np.c_[sum(self._predicted(k).astype(int) for k in range(self.folds.size))]
        if self.by_rows:  # A row without weight is never left out.
            times = times * np.transpose(problem.shares(slice(None)) > 0)
        total = problem.for_all_classes(total, 0)
        total *= problem.unit[:, None] / np.where(times, times, np.nan)[..., None]
        return problem.hosts.gather(total)

    def _predicted(self, k: int) -> Host:
        return (self._held_out(k, scored=True) if self.by_rows else self.folds.pair(k)[1]) > 0


def _held_out_totals(problem: Problem, train: Host, test: Host) -> tuple[Host, Any]:
    """A fold's, with the class weights and without. It counts for the targets that it trains."""
    if problem.target_weight is None:
        return problem.totals(test), problem.sample_weight @ test
    trained, tested = (problem.sample_weight * np.stack([train, test])) @ problem.target_weight
    trained = problem.hosts.any(trained > 0)
    return problem.totals(test) * trained, tested * trained
