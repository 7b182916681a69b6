"""The search along λ: down the grid, until going lower is of no use."""

from collections.abc import Callable
from enum import StrEnum
from typing import Any, NamedTuple

import numpy as np

from jaxreg.engine.grid import PER_DECADE, default_span, lattice
from jaxreg.engine.solutions import LOSS_ERROR, Accuracy, Piece
from jaxreg.engine.status import Status
from jaxreg.runtime.arrays import Host
from jaxreg.selection.choice import choose, costs
from jaxreg.selection.validation import Curves, Validation

# The walk starts at so many times the strongest axis's curvature, with a nearly constant model.
ABOVE = 30
# The walk goes on for so many points of the grid past the best one, or half as many if the loss
# has then risen by this share.
PAST, RISEN = 4, 1e-2
# It goes on for so many points past the last one that converged.
PATIENCE = 2 * PER_DECADE
# A change of less than this share of the loss, or of all that it has gained, counts as none.
FLAT = 1e-5
# A loss below this share of the first is negligible. For classes, so is one nat in all, if that is
# under the second share.
EXACT, SEPARATED = 1e-12, 5e-3
# A score or a loss is clearly worse once it is so many standard errors from its best.
CLEARLY = 3
# A basin may be so many times as deep as it looks from afar.
DEEPER = 3
# No look ahead can follow a curve whose standard error is this share of its first loss, or that
# rests on so few rows of equal weight. It is walked to the last axis, as `_ragged` says.
RAGGED, FEW_ROWS = 0.05, 100
# The grid never goes more points than this above the default one.
FURTHEST = 24 * PER_DECADE


class Reason(StrEnum):
    GIVEN = "the grid was given"
    ROSE = "the loss rose again"
    FLAT = "the loss stopped changing"
    CONSTANT = "no model beat the constant one"
    SEPARABLE = "the classes are separable"
    EXACT = "the fit is exact"
    FAILED = "lower values gave no converged fit with a finite loss"
    NONE = "no value converged in every fold"
    LEAST = "the search reached its lower limit"


class Searched(NamedTuple):
    grid: Host  # rising
    curves: Curves
    reason: Reason
    pieces: list[Piece]  # of the fit on all rows, if it was asked for, as accurate as the folds
    # For each data set of a stack: the places of its own grid and why it ends, if it has an end.
    own: list[tuple[slice, Reason] | None] | None = None


def first_point(ceiling: Any, bottom: Any, top: Any) -> Any:
    """Where a walk starts, from the λ that frees the first axis and the default grid's ends."""
    highest = np.ceil(PER_DECADE * np.log10(ABOVE * ceiling))
    return np.clip(highest, np.minimum(bottom + 1, top), top).astype(int)


class Search:
    """The curves at the points so far. A point is the number k of λ = 10^(k / PER_DECADE)."""

    def __init__(self, validation: Validation, per_target: bool, refit: bool) -> None:
        self.validation, self.per_target, self.refit = validation, per_target, refit
        validation.score_accuracy = FLAT
        self.pieces: list[Piece] = []  # with points in place of places in a grid
        self.least, self.bottom, self.top = default_span(validation.problem)
        self.start = int(first_point(validation.solver().ceiling(), self.bottom, self.top))
        self.points, self.curves = np.zeros(0, int), validation.blank(0)

    def add(self, points: Host) -> None:
        if len(points := np.setdiff1d(points, self.points)):

            def collect(piece: Piece) -> None:
                self.pieces.append(piece._replace(lams=points[piece.lams]))

            more = self.validation.curves(
                lattice(points), collect if self.refit else None, Accuracy.LOSS
            )
            self.points, order = np.unique(np.append(self.points, points), return_index=True)
            self.curves = self.curves.join(more, order)

    def keep(self, lowest: int) -> None:
        """Forget the points below this one."""
        kept = self.points >= lowest
        self.points, self.curves = self.points[kept], Curves(*(x[:, kept] for x in self.curves))
        pieces = (piece.only(piece.lams >= lowest) for piece in self.pieces)
        self.pieces = [piece for piece in pieces if len(piece.lams)]

    def loss(self, curves: Curves) -> Host:
        """(λ, targets or 1), and infinite where it is not known."""
        return costs(self.validation, curves, self.per_target, False)

    def costs(self, curves: Curves) -> list[Host]:
        """That, and then the negative of any score."""
        scored = [False, True][: 1 + bool(self.validation.scorer)]
        return [costs(self.validation, curves, self.per_target, score) for score in scored]

    def needed(self) -> tuple[int, Reason]:
        """The lowest point that any target needs, as far as can be seen, and why no lower."""
        ends, _, reason = self.needs()
        return int(ends.min()), reason(np.arange(len(ends)))

    def needs(self) -> tuple[Host, Host, Callable[[Host], Reason]]:
        """Each target's point, whether a lower one might yet gain, and some targets' reason."""
        loss = self.loss(self.curves)
        classifies = self.validation.problem.likelihood.classifies
        best, first = loss.min(axis=0), np.where(np.isfinite(loss[-1]), loss[-1], 0)
        margin = FLAT * np.minimum(np.abs(best), np.abs(first - best)) + 1e-14 * np.abs(first)
        top = self._highest(loss <= best + margin)
        known, points = np.isfinite(loss), self.points[:, None]
        risen = known & (loss > best + RISEN * np.abs(best)) & (points <= top - PAST // 2)
        ends = np.maximum(top - PAST, np.where(risen.any(axis=0), self._highest(risen), top - PAST))
        lowest = self.points[known.argmax(axis=0)]
        ends = np.where(lowest > np.maximum(ends, points[0]), lowest - PATIENCE, ends)
        small = self._negligible(loss, first)
        ends = np.where(small.any(axis=0), np.maximum(self._highest(small), ends), ends)
        if self.validation.scorer:
            ends = np.where(small.any(axis=0), ends, np.minimum(ends, self._score_end()))

        def of(targets: Host) -> Reason:
            t = targets[ends[targets].argmin()]
            beyond = loss[known[:, t] & (points[:, 0] <= ends[t]), t]
            if small[:, t].any():
                reason = Reason.SEPARABLE if classifies else Reason.EXACT
            elif not len(beyond):
                reason = Reason.FAILED
            elif beyond[-1] > best[t] + FLAT * abs(first[t]):
                reason = Reason.ROSE if (best < first)[targets].any() else Reason.CONSTANT
            else:
                reason = Reason.FLAT
            return reason

        return ends, ~small.any(axis=0) & (known & (points <= ends)).any(axis=0), of

    def _negligible(self, loss: Host, first: Host) -> Host:
        """Where too little of the loss is left for a lower λ to gain anything."""
        validation, curves = self.validation, self.curves
        if not validation.problem.likelihood.classifies:
            return (loss >= 0) & (loss <= EXACT * first)
        # No λ helps a fold that has no minimum, as when it holds out a label's only row.
        left = validation.pooled(curves.loss * (curves.status != Status.NO_MINIMUM))
        mean, total = (
            (left, left) if self.per_target else (x(left, 1)[:, None] for x in (np.mean, np.sum))
        )
        return (
            np.isfinite(loss) & (total * validation.held_out_rows < 1) & (mean <= SEPARATED * first)
        )

    def _highest(self, mask: Host) -> Host:
        return self.points[len(mask) - 1 - mask[::-1].argmax(axis=0)]

    def _score_end(self) -> Host:
        """A score is ragged, so it is followed to the default grid's end, or a clear fall.

        It leads further only while the fit still changes, which every fold's loss shows.
        """
        validation, score = self.validation, self.curves.score
        best = self.points[choose(validation, self.curves, self.per_target).best]
        loss = self.curves.loss
        moves = np.any(abs(loss - loss[:, :1]) > LOSS_ERROR * abs(loss[:, -1:]), axis=0)
        moves = moves if self.per_target else np.any(moves, axis=1, keepdims=True)
        settled = self._highest(~np.logical_or.accumulate(moves))
        ends = np.minimum(np.maximum(best, settled) - PAST, self.bottom)
        if len(score) > 1:
            score = score if self.per_target else np.mean(score, axis=2, keepdims=True)
            place = np.searchsorted(self.points, best)[None, None]
            drop = np.take_along_axis(score, place, axis=1) - score
            fallen = validation.pooled(drop, True) > CLEARLY * validation.std_error(
                drop, scored=True
            )
            fallen = fallen[:, : len(best)] & (self.points[:, None] <= best - PAST)
            ends = np.where(fallen.any(axis=0), self._highest(fallen), ends)
        return ends

    def falling(self) -> Host:
        """Whether each target's loss is on its way down again, where the walk has got to."""
        last, before = self.loss(self.curves)[[0, min(len(self.points) - 1, 1)]]
        return last < before - LOSS_ERROR * np.abs(before)

    def _ragged(self) -> Host:
        """For each target, whether its rows are so few that chance may yet dig a basin.

        With more than a few, it cannot once the loss has clearly risen.
        """
        validation, curves = self.validation, self.curves
        if validation.problem.closed_form:  # Its look ahead is the curve itself.
            return np.zeros(1, bool)
        loss, error = validation.pooled(curves.loss), validation.std_error(*curves[:2])
        at_best = np.take_along_axis(error, np.fmin(loss, np.inf).argmin(axis=0)[None], 0)
        at_best *= curves.converged.all(axis=0).any(axis=0)
        problem = validation.problem
        evenness = problem.total**2 / problem.hosts.total(problem.weight**2) / problem.counted
        few = evenness * validation.held_out_rows < FEW_ROWS
        risen = loss[0] > np.fmin.reduce(loss) + CLEARLY * at_best[0]
        return few | ((at_best[0] > RAGGED * abs(loss[-1])) & ~risen)

    def promising(self) -> int | None:
        """The highest point below the walk where a look ahead may have found a better loss."""
        last, floor = self.points[0], self._floor()
        if floor == np.inf:
            return None
        # The floor sinks with the curvature, so it is asked for anew at each decade.
        if (bottom := int(max(floor - PER_DECADE, self.least))) < last and self._ragged().any():
            return max(bottom, last - PER_DECADE)
        points, better = self._better(floor)
        return int(points[better.any(axis=1)].max()) if better.any() else None

    def _floor(self) -> Any:
        """A decade below the point that frees the last axis. A stack has one for each data set."""
        lam = float(lattice(self.points[0]))
        return PER_DECADE * np.log10(self.validation.solver().floor(lam) / 10)

    def _better(self, floor: float) -> tuple[Host, Host]:
        """Points down to the floor, and (points, targets): where a look ahead promises a gain.

        One step sees only the start of a distant basin, so a new fall counts several times.
        """
        last = self.points[0]
        floor = np.clip(floor, self.least, last - 1)
        points = np.arange(last - PER_DECADE, floor - PER_DECADE, -PER_DECADE, dtype=int)[::-1]
        guessed = self.validation.curves(lattice(points), accuracy=Accuracy.AHEAD)
        better: Any = False
        for ahead, seen in zip(self.costs(guessed), self.costs(self.curves), strict=True):
            best = seen.min(axis=0)
            peak = np.maximum.accumulate(np.nan_to_num(ahead[::-1], posinf=0))[::-1]
            hoped = ahead - (DEEPER - 1) * np.maximum(peak - ahead, 0)
            better |= hoped < best - LOSS_ERROR * np.abs(best)
        return points, better

    def _beside_dips(self, end: Any) -> Host:
        """The points next to each local minimum below this one, where its bottom may lie."""
        loss = self.loss(self.curves)
        dips = (loss[1:-1] < (1 - LOSS_ERROR) * np.maximum(loss[:-2], loss[2:])) & (
            loss[1:-1] <= np.minimum(loss[:-2], loss[2:])
        )
        dips &= self.points[1:-1, None] < end
        points = self.points[1:-1][dips.any(axis=1)]
        return np.r_[points - 1, points + 1]

    def down(self) -> tuple[int, Reason]:
        (stride, count), promised = self.validation.solver().pace, self.top
        while True:
            start = self.points[0] - stride if len(self.points) else self.start
            self.add(start - stride * np.arange(count))
            end, reason = self.needed()
            open_ = reason in (Reason.ROSE, Reason.FLAT, Reason.CONSTANT)
            if not self.curves.converged.all(axis=0).any():
                if self.points[0] <= self.bottom:
                    return self.points[0], Reason.NONE
            elif self.points[0] < self.least:
                return max(end, self.points[0]), Reason.LEAST
            elif min(end, promised) >= self.points[0] and not (open_ and self.falling().any()):
                if not open_:
                    return end, reason
                if (lower := self.promising()) is not None:
                    promised = lower
                else:
                    self.add(self._beside_dips(end))
                    end, reason = self.needed()
                    if end >= self.points[0]:
                        return end, reason

    def up(self) -> None:
        """While some chosen λ is the largest, and its curve is still changing."""
        while self.points[-1] < np.max(self.top) + FURTHEST:
            cost = self.costs(self.curves)[-1]
            cost = np.where(np.isfinite(cost), cost, np.nan)
            change = np.abs(
                cost[-1] - cost[max(np.searchsorted(self.points, self.points[-1] - PAST), 0)]
            )
            wanted = cost[-1] == np.fmin.reduce(cost)
            if np.any(inside := self.points[-1] < self.top):
                choice = choose(self.validation, self.curves, self.per_target)
                wanted |= inside & (choice.one_se == len(cost) - 1)
            if not np.any(wanted := wanted & (change > FLAT * np.abs(cost[-1]))):
                return
            self.extend(wanted, self.points[-1] + np.arange(1, 7))

    def extend(self, wanted: Host, points: Host) -> None:
        self.add(points)

    def down_to(self, end: int, reason: Reason) -> Searched:
        self.keep(end)
        pieces = [piece._replace(lams=piece.lams - self.points[0]) for piece in self.pieces]
        return Searched(lattice(self.points), self.curves, reason, pieces)


def search(validation: Validation, per_target: bool, refit: bool = False) -> Searched:
    walk, solver = Search(validation, per_target, refit), validation.solver()
    with np.errstate(invalid="ignore", divide="ignore"):
        end, reason = walk.down()
        while misled := solver.audit(float(lattice(end - 1.5))):
            # The point above that node came from it, so it is solved again too.
            point = round(PER_DECADE * np.log10(misled)) + 1
            solver.prove_below(float(lattice(point + 0.5)))
            walk.keep(point + 1)
            end, reason = walk.down()
        walk.up()
        went_up = walk.points[-1] > walk.start
        if reason == Reason.CONSTANT and went_up and walk.needed()[1] == Reason.ROSE:
            reason = Reason.ROSE
        walk.add(np.arange(end, walk.points[-1]))
    return walk.down_to(end, reason)
