"""The search along λ for a stack. The data sets share its steps, and each stops at its own end.

As in `Search`, a point is the number k of λ = 10^(k / 5), and the walk takes every second one.
"""

from typing import Any

import numpy as np

from jaxreg.design.folds import Folds
from jaxreg.engine.grid import PER_DECADE, lattice
from jaxreg.engine.stack_solvers import stack_solver
from jaxreg.engine.stacked import Stacked
from jaxreg.runtime.arrays import Host
from jaxreg.selection.search import Reason, Search, Searched, first_point
from jaxreg.selection.validation import Validation

# One look ahead serves many data sets, so it waits until this share of the active ones need it.
LOOK_AHEAD_SHARE = 0.7


def at_first_points(problem: Stacked, folds: Folds) -> Stacked:
    """The same stack, with point 0 where each data set's own search would start."""
    if problem.likelihood.quadratic:  # A closed form starts at the top of its grid.
        return problem
    ceilings = stack_solver(problem, folds, None).ceilings()
    return problem.shifted(first_point(ceilings, problem.spans.bottom, problem.spans.top))


class StackSearch(Search):
    """For a stack from `at_first_points`. Each data set's grid runs from `low` to `high`."""

    def __init__(self, validation: Validation, refit: bool) -> None:
        super().__init__(validation, True, refit)
        solver: Any = validation.solver()
        self.solver, spans, count = solver, solver.problem.spans, len(solver.problem.shifts)
        # Each target's data set. The pattern repeats for each outer split.
        numbers = np.arange(count).repeat(solver.problem.single.targets)
        self.sets = np.resize(numbers, self.curves.loss.shape[2])
        self.members = np.argsort(self.sets, kind="stable").reshape(count, -1)
        self.start, self.bottom, self.top = 0, spans.bottom[self.sets], spans.top[self.sets]
        self.low, self.high = np.full(count, -np.inf), np.zeros(count)

    def _update_window(self) -> None:
        """The solver leaves out each data set's λ beyond its grid."""
        self.solver.window[:] = lattice(self.low - 0.5), lattice(self.high + 0.5)

    def _any(self, mask: Any) -> Any:
        """(..., targets) → (..., sets)."""
        return mask[..., self.members].any(axis=-1)

    def _walk(self) -> None:
        """Lower λ until every data set has stopped, and record where in `low`."""
        active, looked = np.ones(len(self.low), bool), np.zeros(len(self.low), bool)
        # The points that a look ahead has found better, and to which a noisy curve must be walked.
        better, noisy_until = np.full((2, len(self.low)), np.inf)
        here = 2
        while active.any() and here >= self.least:
            self.add(np.array([here := here - 2]))
            (ends, may_gain, _), noisy = self.needs(), self._any(self._ragged())
            going = self._any((ends < here) | (may_gain & self.falling())) | (better < here)
            # The least λ that matters falls with the curvature, so it is found anew once reached.
            looked &= ~going & ~(noisy & (noisy_until >= here))
            due = active & ~going & ~looked & self._any(may_gain)
            if due.any() and due.sum() >= LOOK_AHEAD_SHARE * np.count_nonzero(active & ~looked):
                floor, looked = self._floor(), looked | due
                noisy_until[due] = np.maximum(floor - PER_DECADE, self.least)[due]
                better = np.minimum(better, self._highest_better(floor, due & (floor < np.inf)))
                going |= better < here
            else:
                going |= due
            going |= noisy & (noisy_until < here)
            # One whose first fit did not converge is left to its own call.
            going &= ~self._any(~self.curves.converged[:, -1].all(axis=0))
            self.low[active & ~going] = here
            active &= going
            self._update_window()

    def _highest_better(self, floor: Host, sets: Host) -> Any:
        """For these data sets, the highest point where a look ahead gains, or else infinity."""
        if not sets.any():
            return np.inf
        points, gains = self._better(floor[sets].min())
        gains = self._any(gains) & (points[:, None] + PER_DECADE > floor) & sets
        highest = points[len(points) - 1 - gains[::-1].argmax(axis=0)]
        return np.where(gains.any(axis=0), highest, np.inf)

    def extend(self, wanted: Host, points: Host) -> None:
        self.high[self.sets[wanted]] = points[-1]
        self._update_window()
        self.add(points)

    def _solve_to_tol(self, sets: Host) -> None:
        """Solve these data sets' folds again at every point."""
        self.keep(self.low.min())
        self.solver.window[:, ~sets] = 0
        proved, own = self.validation.curves(lattice(self.points)), sets[self.sets]
        for part, better in zip(self.curves, proved, strict=True):
            part[..., own] = better[..., own]
        self._update_window()

    def _ends(self) -> Host:
        return self.needs()[0][self.members].min(axis=1)

    @np.errstate(invalid="ignore", divide="ignore")
    def searched(self) -> Searched:
        self._walk()
        self.add(self._beside_dips(self.needs()[0]))
        ended = np.isfinite(self.low) & ((ends := self._ends()) >= self.low)
        self.low = np.where(ended, ends, 0)
        # The audit takes the node at each one's end, or the one just below it.
        failed_audit = ended & self.solver.audit_each(lattice(self.low - 1.5))
        self._update_window()
        self.up()
        self.add(np.arange(end := int(self.low.min()), self.points[-1]))
        if failed_audit.any():
            self._solve_to_tol(failed_audit)
            ended &= ~failed_audit | (self._ends() >= self.low)
        reason, found = self.needs()[2], self.down_to(end, Reason.FLAT)
        places = (np.stack([self.low, self.high + 1], axis=1) - end).astype(int).tolist()
        rows = zip(places, self.members, ended, strict=True)
        return found._replace(own=[(slice(*x), reason(own)) if ok else None for x, own, ok in rows])
