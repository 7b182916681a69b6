"""The search along λ for a stack. The data sets share its steps, and each stops at its own end."""

from typing import Any

import numpy as np

from jaxreg.engine.grid import PER_DECADE, lattice
from jaxreg.runtime.arrays import Host
from jaxreg.selection.search import Reason, Search, Searched
from jaxreg.selection.validation import Validation

# A look ahead takes every lane, so it waits until this share of those that walk are due for one.
DUE = 0.7


class StackSearch(Search):
    def __init__(self, validation: Validation, refit: bool) -> None:
        super().__init__(validation, True, refit)
        solver: Any = validation.solver()
        self.solver, count = solver, len(solver.problem.shifts)
        # Each target's data set. With outer splits, they come round once for each.
        numbers = np.arange(count).repeat(solver.problem.single.targets)
        self.sets = np.resize(numbers, self.curves.loss.shape[2])
        self.members = np.argsort(self.sets, kind="stable").reshape(count, -1)
        self.low, self.high = np.full(count, -np.inf), np.full(count, float(self.start))

    def _limit(self) -> None:
        self.solver.window[:] = lattice(self.low - 0.5), lattice(self.high + 0.5)

    def _any(self, mask: Any) -> Any:
        """(..., targets) → (..., sets)."""
        return mask[..., self.members].any(axis=-1)

    def _walk(self) -> None:
        """As `down`, until each data set has a `low` point or the least λ is reached."""
        walking, looked = np.ones(len(self.low), bool), np.zeros(len(self.low), bool)
        promised, ragged_to = np.full((2, len(self.low)), float(self.top))
        here = self.start + 2
        while walking.any() and here >= self.least:
            self.add(np.array([here := here - 2]))
            ends, open_, _ = self.needs()
            going = self._any((ends < here) | (open_ & self.falling())) | (promised < here)
            # The floor sinks with the curvature, so one that has walked down to it asks anew.
            ragged = self._any(self._ragged())
            looked &= ~going & ~(ragged & (ragged_to >= here))
            due = walking & ~going & ~looked & self._any(open_)
            if due.any() and due.sum() >= DUE * np.count_nonzero(walking & ~looked):
                floor, looked = self._floor(), looked | due
                ragged_to[due] = np.maximum(floor - PER_DECADE, self.least)[due]
                if (due := due & (floor < np.inf)).any():
                    points, better = self._better(floor[due].min())
                    better = self._any(better) & (points[:, None] + PER_DECADE > floor)
                    highest = points[len(points) - 1 - better[::-1].argmax(axis=0)]
                    promised = np.where(due & better.any(axis=0), highest, promised)
                going |= promised < here
            else:
                going |= due
            going |= (ragged_to < here) & ragged
            # One that has failed so far will not mend.
            going &= ~self._any(~self.curves.converged[:, -1].all(axis=0))
            self.low[walking & ~going] = here
            walking &= going
            self._limit()

    def extend(self, wanted: Host, points: Host) -> None:
        self.high[self.sets[wanted]] = points[-1]
        self._limit()
        self.add(points)

    def _prove(self, sets: Host) -> None:
        """Solve their folds again at every point, to `tol`."""
        self.keep(self.low.min())
        self.solver.window[:, ~sets] = 0
        proved, own = self.validation.curves(lattice(self.points)), sets[self.sets]
        for part, better in zip(self.curves, proved, strict=True):
            part[..., own] = better[..., own]
        self._limit()

    @np.errstate(invalid="ignore", divide="ignore")
    def searched(self) -> Searched:
        self._walk()
        self.add(self._beside_dips(self.needs()[0]))
        ends = self.needs()[0][self.members].min(axis=1)
        ended = np.isfinite(self.low) & (ends >= self.low)
        self.low = np.where(ended, ends, self.start)
        misled = ended & self.solver.audit_each(lattice(self.low - 1.5))
        self._limit()
        self.up()
        self.add(np.arange(end := int(self.low.min()), self.points[-1]))
        if misled.any():
            self._prove(misled)
            ended &= ~misled | (self.needs()[0][self.members].min(axis=1) >= self.low)
        reason, found = self.needs()[2], self.down_to(end, Reason.FLAT)
        places = (np.stack([self.low, self.high + 1], axis=1) - end).astype(int).tolist()
        rows = zip(places, self.members, ended, strict=True)
        return found._replace(
            own=[(slice(*x), reason(some)) if ok else None for x, some, ok in rows]
        )
