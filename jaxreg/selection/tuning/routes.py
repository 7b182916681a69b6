"""Which search suits the shapes, and taking every batch of targets through it."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from jaxreg.data.passes import Data
from jaxreg.runtime.arrays import Host, slices
from jaxreg.selection.leave_one_out import left_out_rows, single_rows
from jaxreg.selection.tuning.general import Refitting
from jaxreg.selection.tuning.groups import Bands
from jaxreg.selection.tuning.linear import BandedRidge, Refit, targets_that_fit
from jaxreg.selection.tuning.pooling import Pooled, needs_pooling
from jaxreg.selection.tuning.search import Found, Objective, search
from jaxreg.selection.tuning.sharing import LEAST_POINTS, search_together
from jaxreg.selection.tuning.together import GroupKernels, Together
from jaxreg.selection.tuning.wide import KernelRidge, Kernels
from jaxreg.selection.validation import Validation

# Where groups are many, so many targets to a set of λ keep it from fitting the folds of any one.
SHARERS = 4

Report = Callable[[int], object]


class Routes:
    def __init__(self, validation: Validation, cv: Any, bands: Bands, held_out: int) -> None:
        self.problem, self.folds, self.bands = validation.problem, validation.folds, bands
        self.held_out, self.pooling = held_out, needs_pooling(len(bands), held_out)
        problem, self.one_step = self.problem, False
        if validation.by_rows:
            # One Newton step is exact for squares, unless each fold has its own standardisation.
            self.one_step = cv == "alo" or (problem.closed_form and not problem.setup.standardize)
            if not self.one_step:
                self.folds = single_rows(problem, left_out_rows(problem))

    def search(self, start: Host, start_loss: Host, final: Refit, report: Report) -> Found:
        """Every target's λ. The final fits that come cheaply are stored in `final`."""
        kernels = self._group_kernels()
        route = partial(self._together, kernels) if kernels else self._apart
        parts = list(route(start, start_loss, final, report))
        return Found(*map(np.concatenate, zip(*parts, strict=True)))

    def _group_kernels(self) -> GroupKernels | None:
        problem = self.problem
        if not (problem.closed_form and problem.wide):
            return None
        if self.pooling and problem.targets < SHARERS * LEAST_POINTS:
            return None
        kernels = GroupKernels(problem, self.folds, self.bands, self.one_step)
        return kernels if kernels.suitable else None

    def _together(
        self, kernels: GroupKernels, start: Host, start_loss: Host, final: Refit, report: Report
    ) -> Iterator[Found]:
        movable = self.bands.movable
        low, high = np.where(movable, self.bands.span(), 1)
        for part in kernels.parts():
            batch, count = Together(kernels, part), part.stop - part.start
            points = kernels.points(count)
            points = min(points, count // SHARERS) if self.pooling else points
            found = search_together(batch.expand, start[part], start_loss[part], low, high, points)
            found.lams[:, ~movable] = start[part][:, ~movable]
            moved = np.flatnonzero((found.lams != start[part]).any(axis=1))
            report(count - len(moved))
            if len(moved):
                lams = np.where(movable, found.lams[moved], 1)
                final.store(part.start + moved, batch.refit(lams, moved, report))
            yield found

    def _apart(
        self, start: Host, start_loss: Host, final: Refit, report: Report
    ) -> Iterator[Found]:
        """Each target follows its own gradient."""
        for part, objective in self.objectives():
            limits = self.bands.limits(start[part])
            found = search(objective, start[part], *limits, _silent if self.pooling else report)
            if self.pooling:
                loss = objective(found.lams, np.arange(len(found.lams)))[0]
                dispersion = np.where(self.problem.likelihood.classifies, 0.5, np.abs(loss))
                gain, unit = start_loss[part] - loss, dispersion / self.held_out
                pooled = Pooled.after(objective, gain, unit, self.bands.movable)
                again = search(pooled, found.lams, *limits, report)
                found = again._replace(n_iter=found.n_iter + again.n_iter)
                del pooled
            if isinstance(objective, BandedRidge):
                final.store(part, objective.refit(found.lams))
            del objective  # Or two would count against the memory.
            yield found

    def objectives(self) -> Iterator[tuple[slice, Objective]]:
        """The targets in batches, each with the cheapest way to its held-out loss and gradient."""
        problem, folds, bands, one_step = self.problem, self.folds, self.bands, self.one_step
        linear = problem.closed_form and not one_step
        if linear and not problem.wide:
            for part in slices(problem.targets, targets_that_fit(problem, folds, len(bands))):
                yield part, BandedRidge(problem, folds, bands, part)
            return
        index = problem.merged.rows if problem.merged and not one_step else None
        data = (
            Kernels(problem, bands)
            if problem.by_kernel
            else Data(
                problem.design, problem.budget.copies, index, beside=problem.beside(folds.size)
            )
        )
        for t in range(problem.targets):
            if linear and isinstance(data, Kernels):
                yield slice(t, t + 1), KernelRidge(problem, folds, data, t)
            else:
                yield slice(t, t + 1), Refitting(problem, folds, bands, data, t, one_step)


def _silent(count: int) -> None:
    pass
