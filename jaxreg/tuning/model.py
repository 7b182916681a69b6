"""A problem's model in memory, with the form of its Hessian, and the size that this allows."""

from functools import cached_property

import numpy as np
from scipy.linalg import lapack

from jaxreg.design.held import PER_ENTRY, Held, Parts
from jaxreg.design.kinds import entries
from jaxreg.engine.grouped import ByColumns, ByRows, Curved, Form, Groups
from jaxreg.engine.problem import Problem
from jaxreg.runtime.arrays import Host
from jaxreg.tuning.groups import Bands
from jaxreg.tuning.kernels import WORTH_KEEPING

# The longest side of a matrix that is factorised at each step.
MOST_SIDE = 5000
# A step holds so many such matrices.
SQUARES = 8
# Fewer levels than this do not repay their elimination.
MANY_LEVELS = 32
FOLDS = "choose λ by folds, as with cv=5"


def obstacle(problem: Problem) -> str | None:
    """Why the problem has no marginal likelihood here, whatever its size."""
    if problem.likelihood.joint:
        return "is not available for softmax"
    if problem.likelihood.rate is None:
        return "needs a likelihood, and a custom Family's loss need not be one"
    return None if problem.hosts.has_all_rows else "needs all the rows in one process"


def _entry_bytes(problem: Problem) -> float:
    """What it takes to find the form of a sparse X."""
    return PER_ENTRY * (entries(problem.X) or 0)


class GroupedModel:
    """For targets that share their weights and factors. X is copied only when `matrix` is read."""

    def __init__(self, problem: Problem, bands: Bands) -> None:
        self.problem, self.bands = problem, bands
        problem.budget.memory.require(_entry_bytes(problem), "cv='reml'", f"or {FOLDS}")
        self.held = held = Held(problem.design, problem.X, problem.weight)
        factor = problem.factor(problem.weight)[held.columns]
        self._groups = Groups(factor, bands.member[held.columns], len(bands))
        levels = held.levels(factor > 0)
        self._levels = levels & (levels.sum() >= MANY_LEVELS)
        rows, width = len(held.rows), np.count_nonzero(~self._levels)
        self.wide = width > rows > np.count_nonzero(factor == 0)
        self.side = rows if self.wide else width
        self.eliminates = bool(self._levels.any()) and not self.wide
        copies = 1 + self.wide
        self.nbytes = problem.budget.least + copies * held.nbytes + SQUARES * 8 * self.side**2
        self._worth_keeping = self.wide and width >= WORTH_KEEPING * len(bands)
        # Whether the groups' kernels would pay, but there is no room for them and their products.
        kernels = 3 * 8 * len(bands) * rows**2
        self.cramped = self._worth_keeping and self.nbytes + kernels > problem.budget.memory.host

    @staticmethod
    def within(problem: Problem, bands: Bands, work: float) -> "GroupedModel | None":
        """None unless it fits in memory, and a Hessian takes at most so many multiplications."""
        room = problem.budget.memory.host / 2
        if (
            not problem.hosts.has_all_rows
            or problem.budget.streamed
            or _entry_bytes(problem) > room
        ):
            return None
        model = GroupedModel(problem, bands)
        rows, full = len(model.held.rows), len(model.held.full)
        cheap = model.side**3 + rows * full * model.side <= work and model.side <= MOST_SIDE
        return model if cheap and model.nbytes <= room else None

    def require_room(self) -> None:
        if self.side > MOST_SIDE:
            raise ValueError(
                f"cv='reml' is limited to {MOST_SIDE:,} rows or {MOST_SIDE:,} features, not "
                f"counting the column with the most levels, but X has {len(self.held.rows):,} and "
                f"{np.count_nonzero(~self._levels):,}. Instead {FOLDS}."
            )
        self.problem.budget.memory.require(self.nbytes, "cv='reml'", f"or {FOLDS}")

    @cached_property
    def _independent(self) -> tuple[Parts, Host]:
        """Without the free columns that others determine, and a mask of those that are left."""
        matrix, free = self.held.parts(), self._groups.factor == 0
        kept = np.ones(len(free), bool)
        if free.sum() > 1:
            gram = matrix.only(free).gram(self.problem.weight[self.held.rows])
            scale = np.sqrt(np.maximum(np.diagonal(gram), 1e-300))
            scale[: self.problem.design.first] /= 2  # So the intercept is the first pivot.
            rounding = len(gram) * np.sqrt(matrix.shape[0]) * np.finfo(float).eps
            _, order, rank, _ = lapack.dpstrf(gram / scale / scale[:, None], tol=rounding)
            kept[np.flatnonzero(free)[order[rank:] - 1]] = False
        return matrix.only(kept), kept

    @property
    def matrix(self) -> Parts:
        return self._independent[0]

    @property
    def kept(self) -> Host:
        return self._independent[1]

    @cached_property
    def groups(self) -> Groups:
        return self._groups.only(self.kept)

    @cached_property
    def masks(self) -> Host:
        return self.groups.masks()

    @cached_property
    def features(self) -> Host:
        """Which columns are not the intercept."""
        return self.held.columns[self.kept] >= self.problem.design.first

    @cached_property
    def form(self) -> Form:
        if not self.wide:
            return ByColumns(self.matrix, self.groups, self._levels[self.kept])
        keep = bool(self._worth_keeping and not self.cramped)
        return ByRows(
            self.matrix, self.groups, self.bands.apart[self.held.columns[self.kept]], keep
        )

    @cached_property
    def weighted(self) -> Curved:
        """The Hessians of the linear family, whose targets all have the same."""
        return self.form(self.problem.weight[self.held.rows])

    def lift(self, theta: Host) -> Host:
        """In the design's coordinates."""
        whole = np.zeros(len(self.kept))
        whole[self.kept] = theta
        return self.held.lift(whole)
