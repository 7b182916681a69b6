"""Which search suits the shapes, and taking every batch of targets through it."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from jaxreg.design.passes import Data
from jaxreg.runtime.arrays import Host
from jaxreg.runtime.sizes import slices
from jaxreg.selection.leave_one_out import left_out_rows, single_rows
from jaxreg.selection.validation import Validation
from jaxreg.tuning.general import Refitting
from jaxreg.tuning.groups import Bands
from jaxreg.tuning.linear import BandedRidge, Refit, targets_that_fit
from jaxreg.tuning.pooling import Pooled, Prior, needs_pooling
from jaxreg.tuning.search import Found, Objective, search
from jaxreg.tuning.sharing import Space, search_together
from jaxreg.tuning.together import GroupKernels, Together
from jaxreg.tuning.wide import KernelRidge, Kernels

# From so many targets of wide data on, they are tuned together and pulled, whatever their groups.
MANY_TARGETS = 48

Report = Callable[[int], object]


class Routes:
    """`rows` is each target's effective number of held-out rows."""

    def __init__(self, validation: Validation, cv: Any, bands: Bands, rows: Host) -> None:
        self.problem, self.folds, self.bands = validation.problem, validation.folds, bands
        self.rows, self.prior = rows, Prior(bands)
        self.pooling = needs_pooling(self.prior.count, rows)
        problem, self.one_step = self.problem, False
        if validation.by_rows:
            # One Newton step is exact for squares, unless each fold has its own standardisation.
            self.one_step = cv == "alo" or (problem.closed_form and not problem.standardize)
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
        if self.pooling and problem.targets < MANY_TARGETS:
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
            rows, many = self.rows[part], self.problem.targets >= MANY_TARGETS
            pull = self.prior.least(rows)
            space = Space(low, high, self.prior, kernels.points(count))
            enough = start_loss[part] * np.exp(-self.prior.optimism(pull, rows) / rows * many)
            found = search_together(batch.expand, space, start[part], enough, pull / rows * many)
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
                found = self._pulled(objective, found, start[part], start_loss[part], part, report)
            if isinstance(objective, BandedRidge):
                final.store(part, objective.refit(found.lams))
            del objective  # Or two would count against the memory.
            yield found

    def _pulled(
        self,
        objective: Objective,
        free: Found,
        start: Host,
        loss: Host,
        part: slice,
        report: Report,
    ) -> Found:
        """A second search. It starts afresh, as a free one may end in a pit that only noise dug,
        unless the groups' units make the single λ no guide.
        """
        rows, least = self.rows[part], objective(free.lams, np.arange(len(start)))[0]
        dispersion = np.abs(least) if self.prior.unlike else np.sqrt(np.abs(least * loss))
        unit = np.where(self.problem.likelihood.classifies, 0.5, dispersion) / rows
        pull = self.prior.pull((loss - least) / (unit + 1e-300), rows)
        pooled = Pooled(objective, self.prior, unit * pull)
        first = free.lams if self.prior.unlike else start
        found = search(pooled, first, *self.bands.limits(start), report)
        gain = loss - objective(found.lams, np.arange(len(start)))[0]
        chance = gain < unit * self.prior.optimism(pull, rows)
        found.lams[chance] = start[chance]
        return found._replace(n_iter=free.n_iter + found.n_iter)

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
                problem.occupied, problem.budget.copies, index, beside=problem.beside(folds.size)
            )
        )
        for t in range(problem.targets):
            if linear and isinstance(data, Kernels):
                yield slice(t, t + 1), KernelRidge(problem, folds, data, t)
            else:
                yield slice(t, t + 1), Refitting(problem, folds, bands, data, t, one_step)


def _silent(count: int) -> None:
    pass
