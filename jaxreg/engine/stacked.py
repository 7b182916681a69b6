"""Small data sets as the targets of one problem, so that they share every step of the loop.

Each has its own rows, penalty and grid. Its penalty takes in the top of that grid, so that a walk
from λ = 1 starts each data set at its own nearly constant model.
"""

from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple

import numpy as np

from jaxreg.design.layout import Layout
from jaxreg.design.stack import Scaled, Stack
from jaxreg.engine.grid import PER_DECADE, Span, lattice, spans
from jaxreg.engine.plan import NARROW
from jaxreg.engine.problem import Problem
from jaxreg.runtime.arrays import F64, Host
from jaxreg.runtime.feedback import Progress

# With more columns, or more rows × columns × classes, a data set's own call is as quick.
WIDEST, LARGEST, MOST_ROWS = 160, 2e5, 6000
# The coordinates are proved to no finer a tolerance than this.
FINEST = 1e-12
# A stack has about so many numbers in η, which repays the calls from Python.
NUMBERS = 4e5
# All wait for the slowest lane, so one with a small Hessian takes Newton's steps after so many.
# A program would factorise every lane's Hessian for it, so only the eager runner does.
FEW_PASSES = 8


class DataSet(NamedTuple):
    """One of those in a problem."""

    problem: Problem  # which it would be on its own, but for X
    targets: slice
    shift: int = 0  # its λ lie so many points of the lattice above the problem's
    number: int | None = None  # in a stack

    def lams(self, grid: Host) -> Host:
        """Its own, for those of the problem."""
        return lattice(np.round(PER_DECADE * np.log10(grid)) + self.shift) if self.shift else grid


@dataclass(frozen=True)
class Stacked(Problem):
    single: Any = None  # the `Problem` of one data set
    shifts: Any = None  # (sets,): as a `DataSet` has it
    spans: Any = None  # each one's default grid, as a `Span` of the problem's points

    wide = closed_form = matrix_free = False  # type: ignore[assignment]

    @property
    def stack(self) -> Stack:
        return vars(self)["design"]

    def shifted(self, points: Host) -> Any:
        """The same problem, in which each data set's point 0 is what this one of its points was."""
        own = Span(*(ends - points for ends in self.spans))
        span = Span(int(own.least.min()), int(own.bottom.min()), int(own.top.max()))
        return self._on_same_design(shifts=self.shifts + points, spans=own, span=span)

    @property
    def strengths(self) -> Host:
        """(sets, axes): each axis's variance over its penalty, or 0 for an empty one."""
        return self.stack.scaled.axes / lattice(self.shifts)[:, None]

    @property
    def weakest(self) -> Host:
        return np.where((strengths := self.strengths) > 0, strengths, np.inf).min(axis=1)

    def factors(self, weights: Host) -> Host:
        stack, each = self.stack, len(weights) // len(self.shifts)
        factor = np.zeros((len(self.shifts), each, stack.shape[1]))
        factor[..., stack.first :] = (lattice(self.shifts) / stack.scaled.size**2)[:, None, None]
        for k, weight in enumerate(weights[:each] if self.standardize else ()):
            factor[:, k, stack.first :] *= stack.variance_ratios(weight)
        return factor.reshape(len(weights), -1)


def data_sets(problem: Problem) -> list[DataSet]:
    if not isinstance(problem, Stacked):
        return [DataSet(problem, slice(0, problem.targets))]
    count = problem.single.targets
    return [
        DataSet(problem.single, slice(i * count, (i + 1) * count), shift, i)
        for i, shift in enumerate(problem.shifts.tolist())
    ]


def stack_size(problem: Problem, folds: int) -> int:
    """How many data sets like this one to stack, for so many folds. 0 if it takes calls apart."""
    (m, n), setup, workspace = problem.X.shape, problem.setup, problem.workspace
    width = (n if problem.standardize else min(m, n)) + 1
    plain = not (setup.encoding or setup.kernel or problem.rotation or problem.likelihood.units)
    plain &= problem.target_factor is None and bool(problem.penalty_factor.all())
    plain &= problem.tol > problem.finest and len(workspace.devices or ()) < 2
    if not plain or width > WIDEST or m > MOST_ROWS or m * n * problem.columns > LARGEST:
        return 0
    lanes = folds * problem.targets * problem.columns
    numbers = 6 * m * (n + width) + lanes * (24 * m + 120 * width + 8 * width**2 / folds)
    numbers += 8 * (problem.columns * width) ** 2 * problem.targets
    most = problem.room_for(numbers, workspace.side_by_side_share)
    return int(most if workspace.accelerated else min(most, NUMBERS / (lanes * m)))


def stacked(single: Problem, X: Host, own_grids: bool, size: int) -> tuple[Stacked | None, Host]:
    """The problem of those of X (sets, rows, features) that can be stacked, and their places.

    For a program, repeats fill the stack up to `size`, so that every stack has its shape.
    """
    options = single.penalty_factor, single.fit_intercept, single.standardize
    scaled = Scaled.of(X, single.weight, *options)
    places = np.flatnonzero(scaled.usable & (single.aim >= FINEST * scaled.unevenness))
    if not len(places):
        return None, places
    places = np.resize(places, size) if single.workspace.jit else places
    scaled, count = scaled.only(places), len(places)
    ends = Span(*np.transpose(spans(single, [x[x > 0] for x in scaled.strength])))

    def tiled(array: Host | None, axis: int, shared: int = 0) -> Any:
        same = array is None or array.shape[axis] == shared
        return array if same else np.concatenate([array] * count, axis)  # type: ignore[list-item]

    workspace, offset = single.workspace, single.offset
    devices = workspace.devices if workspace.jit else None
    stack = Stack(scaled, single.fit_intercept, Layout.on(devices, single.hosts, np.inf, 1, True))
    route = workspace.route._replace(leading=stack.shape[1], large=None)
    if (
        route.lbfgs_passes is None
        and not workspace.jit
        and stack.shape[1] * single.columns <= NARROW
    ):
        route = route._replace(lbfgs_passes=FEW_PASSES)
    changed = {
        "workspace": replace(workspace, X=scaled.columns_first[0].T, route=route),
        "response": single.response._replace(
            values=tiled(single.response.values, 1), many=True, unit=np.tile(single.unit, count)
        ),
        "offset": offset if single.likelihood.joint else tiled(offset, 1, shared=1),
        "class_weight": tiled(single.class_weight, 0, shared=1),
        "target_weight": tiled(single.target_weight, 1),
        "strictness": scaled.unevenness.max() * single.tol / single.aim,
    }
    changed |= {"dtype": F64, "patterns": None, "init": None, "progress": Progress(False)}
    kept = {field.name: getattr(single, field.name) for field in fields(Problem)}
    own = {"single": single, "shifts": 0 * ends.top, "spans": ends}
    problem = Stacked(**(kept | changed | own))
    vars(problem)["design"] = stack
    return problem.shifted(ends.top * own_grids), places
