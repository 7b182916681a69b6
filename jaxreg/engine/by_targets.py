"""Targets that differ in their weights or penalty factors. Those that agree share one solver."""

from collections.abc import Callable, Iterator
from itertools import groupby

import numpy as np

from jaxreg.design.folds import Folds
from jaxreg.engine.problem import Problem
from jaxreg.engine.solutions import Accuracy, Path, Piece, Solver, for_targets
from jaxreg.engine.status import Status
from jaxreg.runtime.arrays import Host


class ByTargets:
    """`make` gives the solver of these folds for some of the targets.

    Where the solvers cannot all be kept, each is made anew for a call, and proves its fits.
    """

    def __init__(self, problem: Problem, folds: Folds, make: Callable[[Problem], Solver]) -> None:
        self.problem, self.folds, self.make = problem, folds, make
        self.sets = [(targets, own.only(targets)) for targets, own in problem.alike()]
        side = min(problem.design.shape)
        each = folds.size * (3 * side**2 + 8 * problem.hosts.most)
        each += 2 * problem.hosts.most * side * (not problem.closed_form)
        self.keep = problem.room_for(each, 1 / 2) >= len(self.sets)
        self.kept = [make(own) for _, own in self.sets] if self.keep else []
        self.least = np.inf
        self.pace = self.kept[0].pace if self.keep else (1, 50 if problem.closed_form else 15)

    def solve(self, lams: Host, folds: range, accuracy: Accuracy) -> Iterator[Piece]:
        if not (self.keep or self.problem.closed_form):
            accuracy = Accuracy.TOL
        for i, (targets, problem) in enumerate(self.sets):
            solver, own = (
                self.kept[i] if self.keep else self.make(problem),
                for_targets(lams, targets),
            )
            trains = {
                k: problem.hosts.any(problem.weight @ self.folds.pair(k)[0] > 0) for k in folds
            }
            for has_rows, run in groupby(folds, trains.get):
                some = list(run)
                if not has_rows:
                    yield from (_unfitted(problem, k, len(own), targets) for k in some)
                    continue
                for piece in solver.solve(own, range(some[0], some[-1] + 1), accuracy):
                    yield piece._replace(targets=targets[piece.targets])
            if not self.keep and self.problem.closed_form:
                self.least = min(self.least, solver.floor(own.min()))

    def ceiling(self) -> float:
        return max((solver.ceiling() for solver in self.kept), default=np.inf)

    def floor(self, lam: float) -> float:
        if not (self.keep or self.problem.closed_form):
            return min(self.make(problem).floor(lam) for _, problem in self.sets)
        return min([self.least, *(solver.floor(lam) for solver in self.kept)])

    def audit(self, lowest: float) -> float:
        return max((solver.audit(lowest) for solver in self.kept), default=0)

    def prove_below(self, lam: float) -> None:
        for solver in self.kept:
            solver.prove_below(lam)


def _unfitted(problem: Problem, fold: int, count: int, targets: Host) -> Piece:
    """For a fold in whose training rows these targets have only gaps."""
    shape = count, len(targets)
    theta = np.zeros((*shape, problem.columns, problem.design.shape[1]))
    path, status = (
        Path(problem.design, theta, np.zeros(shape[1])),
        np.full(shape, Status.NO_MINIMUM),
    )
    loss = np.full(shape, np.nan)
    return Piece(fold, np.arange(count), targets, path, status, 0 * status, False, loss)
