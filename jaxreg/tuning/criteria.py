"""What tuning minimises: a held-out loss, by the cheapest way to its value and gradient."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from jaxreg.design.folds import Folds
from jaxreg.design.passes import Data
from jaxreg.engine.problem import Problem
from jaxreg.runtime.sizes import slices
from jaxreg.selection.leave_one_out import left_out_rows, single_rows
from jaxreg.selection.validation import Validation
from jaxreg.tuning.groups import Bands
from jaxreg.tuning.kernels import ByKernel, Kernels
from jaxreg.tuning.moments import ByMoments, targets_that_fit
from jaxreg.tuning.refitted import ByRefitting
from jaxreg.tuning.search import Criterion


class HeldOut(NamedTuple):
    """Which rows are held out, and how. With `one_step`, each is left out by one Newton step."""

    problem: Problem
    folds: Folds
    one_step: bool

    @staticmethod
    def of(validation: Validation, cv: Any) -> "HeldOut":
        problem = validation.problem
        if not validation.by_rows:
            return HeldOut(problem, validation.folds, False)
        # One Newton step is exact for squares, unless each fold has its own standardisation.
        if cv == "alo" or (problem.closed_form and not problem.standardize):
            return HeldOut(problem, validation.folds, True)
        return HeldOut(problem, single_rows(problem, left_out_rows(problem)), False)

    def criteria(self, bands: Bands) -> Iterator[tuple[slice, Criterion]]:
        """The targets in batches, each with its criterion."""
        problem, folds, one_step = self
        linear = problem.closed_form and not one_step
        if linear and not problem.wide:
            for part in slices(problem.targets, targets_that_fit(problem, folds, len(bands))):
                yield part, ByMoments(problem, folds, bands, part)
            return
        data = Kernels(problem, bands) if problem.by_kernel else self._rows()
        for t in range(problem.targets):
            if linear and isinstance(data, Kernels):
                yield slice(t, t + 1), ByKernel(problem, folds, data, t)
            else:
                yield slice(t, t + 1), ByRefitting(problem, folds, bands, data, t, one_step)

    def _rows(self) -> Data:
        problem = self.problem
        index = problem.merged.rows if problem.merged and not self.one_step else None
        return Data(problem.occupied, problem.budget.copies, index, problem.beside(self.folds.size))
