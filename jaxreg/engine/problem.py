"""Everything that defines a fit but λ and the folds, as one immutable record."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from hashlib import sha256
from itertools import chain
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jaxreg.design.budget import Budget
from jaxreg.design.design import Design, KernelDesign, Rotation
from jaxreg.design.merging import Merged, patterns
from jaxreg.design.workspace import Workspace
from jaxreg.model.families import AnyFamily, Likelihood, resolve
from jaxreg.runtime.arrays import Host, as_slice, class_totals, namespace
from jaxreg.runtime.feedback import Progress
from jaxreg.runtime.sizes import batches

if TYPE_CHECKING:
    from jaxreg.design.hosts import Hosts
    from jaxreg.engine.grid import Span
    from jaxreg.inputs.metrics.scorers import Given
    from jaxreg.inputs.setup import Setup


class Response(NamedTuple):
    values: Host  # (rows, targets), in the caller's type
    many: bool  # whether y has an axis of targets
    classes: Host | None
    names: list[Any] | None = None
    unit: Any = 1.0  # for each target or all, what `values` have been divided by


@dataclass(frozen=True)
class Problem:
    """Its penalty is diagonal: a penalty matrix or a kernel has become a change of X's basis."""

    likelihood: Likelihood
    workspace: Workspace  # X, and where and in what memory it is worked on
    response: Response
    sample_weight: Host  # (rows,)
    weight: Host  # the same, with the class weights of a single target
    class_weight: Host | None  # (targets, 2): each one's weight where y = 0, and elsewhere
    offset: Host | None  # (rows, 1 or outputs)
    fit_intercept: bool
    penalty_factor: Host  # (features,)
    standardized: Any  # which features are penalised as z-scores, as a mask or one flag for all
    dtype: np.dtype
    tol: float
    max_iter: int
    in_time: bool  # whether the rows are known to be in the order of time
    patterns: Host | None  # which rows of X are equal, if many are known to be
    progress: Progress
    # The engine reads neither of these.
    setup: Setup  # the call in the caller's terms, for a result to remember
    given: Given  # X and y as they were passed, for the caller's own splitter or metric
    rotation: Rotation | None = None  # for a penalty matrix
    strictness: float = 1  # solvers then aim for tol / strictness
    kernel_slack: float | None = None  # for a kernel, how indefinite rounding may make it
    # Where the targets differ in them: (rows, targets), each one's share of a row's weight, and
    # (features, targets), each one's factors. `penalty_factor` then has the least.
    target_weight: Host | None = None
    target_factor: Host | None = None
    init: Host | None = None  # (targets, classes, width): θ to start from, or NaN
    span: Span | None = None  # of the default grid, if it does not come from X
    kernels: list[Any] | None = None  # the last kernel of X, for problems that may share it

    @cached_property
    def design(self) -> Design:
        """This reads X for the first time, so the cheap checks come before it."""
        source = self.workspace.open()
        if self.kernel_slack:
            return KernelDesign(source, self.weight, self.fit_intercept, self.kernel_slack)
        names = self.setup.feature_names
        return Design(source, self.weight, self.fit_intercept, names, self.rotation)

    # Other problems, made from this one.

    def _on_same_design(self, **fields: Any) -> Problem:
        """As `replace`, for changes that leave X and the rows' weights, and so need no new pass."""
        twin = copy.copy(self)
        vars(twin).update(fields)
        return twin

    def only(self, targets: Any) -> Problem:
        """The same problem for some of its targets."""
        offset, by_class, (values, *_) = self.offset, self.class_weight, self.response
        several = offset is not None and offset.shape[1] > len(self.present)
        twin = self._on_same_design(
            response=self.response._replace(values=values[:, targets], unit=self.unit[targets]),
            offset=np.asarray(offset)[:, targets] if several else offset,
            class_weight=by_class if by_class is None or len(by_class) == 1 else by_class[targets],
            target_weight=None if self.target_weight is None else self.target_weight[:, targets],
            target_factor=None if self.target_factor is None else self.target_factor[:, targets],
            init=None if self.init is None else self.init[targets],
        )
        return twin._as_target(0) if twin.targets == 1 and twin.is_mixed else twin

    def reweighted(self, multiplicity: Host) -> Problem:
        """With each row counted so many times. The design and the classes stay those of all."""
        _ = self.design, self.present
        weight, own = self.weight * multiplicity, self.sample_weight * multiplicity
        twin = self._on_same_design(weight=weight, sample_weight=own)
        for name in ("total", "counted"):
            vars(twin).pop(name, None)
        return twin

    def weighted_as(self, other: Problem) -> Problem:
        """With the weights of another problem on the same rows."""
        twin, names = self.reweighted(np.ones(self.rows)), "weight sample_weight class_weight"
        own = {name: getattr(other, name) for name in [*names.split(), "target_weight"]}
        return twin._on_same_design(**own)

    def within(self, workspace: Workspace) -> Problem:
        """The same problem under another memory budget."""
        if "design" in vars(self) and workspace.budget.matrix_free == self.matrix_free:
            return self._on_same_design(workspace=workspace)
        return replace(self, workspace=workspace)

    def sharing_kernel(self) -> Problem:
        """The same, such that the problems that are made from it build X's kernel only once."""
        _ = self.design
        return self if self.kernels is not None else self._on_same_design(kernels=[])

    @property
    def is_mixed(self) -> bool:
        """Whether the targets differ in their rows' weights or their penalty factors."""
        return self.target_weight is not None or self.target_factor is not None

    def _as_target(self, t: int) -> Problem:
        """With this target's weights and factors for all."""
        _, weight, factor = self.design, self.target_weight, self.target_factor
        twin = self if weight is None else self.reweighted(weight[:, t])
        factor = self.penalty_factor if factor is None else factor[:, t]
        return twin._on_same_design(penalty_factor=factor, target_weight=None, target_factor=None)

    def alike(self) -> Iterator[tuple[Host, Problem]]:
        """Each set of targets that share their weights and factors, and the problem with those."""
        if not self.is_mixed:
            yield np.arange(self.targets), self
            return
        shared, sets = self.sharing_kernel(), dict[bytes, list[int]]()
        arrays = [self.target_weight, self.target_factor]
        for t in range(self.targets):
            own = b"".join(x[:, t].tobytes() for x in arrays if x is not None)
            sets.setdefault(sha256(own).digest(), []).append(t)
        numbers = np.empty(self.targets, int)
        for k, targets in enumerate(sets.values()):
            numbers[targets] = k
        numbers = np.unique(self.hosts.gather(numbers[None]), axis=1, return_inverse=True)[
            1
        ].ravel()
        for k in range(numbers.max() + 1):
            some = np.flatnonzero(numbers == k)
            yield some, shared._as_target(some[0])

    def with_factors(self, multiplier: Host) -> Problem:
        """With each feature's penalty times this: (features,), or (features, targets)."""
        own = self.penalty_factor[:, None] if self.target_factor is None else self.target_factor
        factor = own * multiplier.reshape(len(own), -1)
        each = factor if factor.shape[1] > 1 else None
        return self._on_same_design(penalty_factor=factor.min(axis=1), target_factor=each)

    def starting_from(self, coef: Host, intercept: Any, usable: Any = True) -> Problem:
        """With a start for the targets that have a `usable` one, from a `Fit`'s fields."""
        theta = np.where(np.reshape(usable, (-1, 1, 1)), self.theta_of(coef, intercept), np.nan)
        return self._on_same_design(init=theta)

    def in_family(self, family: AnyFamily) -> Problem:
        """The same data, which must be in y's own unit, in another family."""
        likelihood = resolve(family)
        twin = self._on_same_design(likelihood=likelihood, setup=self.setup._replace(family=family))
        if not likelihood.units:
            return twin
        if len(unit := np.array(likelihood.units)) != self.targets:
            raise ValueError(
                f"family has {len(unit)} values of alpha but y has {self.targets} target(s). "
                "Give one, or one per target."
            )
        offset = np.zeros((self.rows, 1)) if self.offset is None else self.offset
        return twin._on_same_design(
            offset=likelihood.from_unit(offset, 1 / unit),
            response=self.response._replace(values=self.response.values / unit, unit=unit),
            class_weight=np.column_stack([unit, unit]),
        )

    def factorising(self, what: str) -> Problem:
        """The same with room for a Gram matrix or kernel. A refusal says `what` needs one."""
        if not self.matrix_free:
            return self
        remedy = "or use fewer rows or features. K folds at a positive λ need no factorisation"
        what = f"{what} factorises X, which"
        return replace(self, workspace=self.workspace.with_room_to_factorise(what, remedy))

    def ready_for(self, lams: Any) -> Problem:
        """The same, able to fit these λ. A fit with no penalty must factorise X, for its rank."""
        if np.all(lams) and self.penalty_factor.any():
            return self
        return self.factorising("A fit without a penalty, as at λ = 0,")

    # Progress.

    @contextmanager
    def tracking(self, total: int, unit: str = "fit") -> Iterator[None]:
        """Around the solving of about so many fits, or other units of work."""
        with self.workspace.running(self.closed_form), self.progress.bar(total, unit):
            yield

    def tick(self, fits: int = 0) -> None:
        """Count so many fits as done. Between passes, it also lets Ctrl-C through."""
        self.progress.advance(fits, "fit")

    # Its sizes, and the route that they imply.

    @property
    def X(self) -> Any:
        return self.workspace.X

    @property
    def budget(self) -> Budget:
        return self.workspace.budget

    @property
    def hosts(self) -> Hosts:
        """Arrays hold only this process's rows. This sums and tests across the processes."""
        return self.workspace.hosts

    @property
    def rows(self) -> int:
        """How many this process has."""
        return len(self.weight)

    @cached_property
    def total(self) -> float:
        """The weight of all the rows."""
        return self.hosts.total(self.weight)

    @cached_property
    def counted(self) -> int:
        """How many of all the rows have weight."""
        return int(self.hosts.total(self.weight > 0))

    @property
    def targets(self) -> int:
        return self.response.values.shape[1]

    @property
    def is_kernel(self) -> bool:
        """Whether X is a caller's kernel."""
        return self.kernel_slack is not None

    @property
    def matrix_free(self) -> bool:
        """Whether X is only multiplied, for want of room or time for a Gram matrix or kernel."""
        return self.budget.matrix_free

    @property
    def wide(self) -> bool:
        return self.is_kernel or self.X.shape[1] + self.fit_intercept > self.X.shape[0]

    @property
    def by_kernel(self) -> bool:
        return self.wide and not self.matrix_free

    @property
    def closed_form(self) -> bool:
        return self.likelihood.quadratic and not self.matrix_free

    @property
    def occupied(self) -> Design:
        """The design for iterative fits. On the matrix-free route it lacks the blank columns."""
        return self.design.occupied if self.matrix_free else self.design

    @cached_property
    def merged(self) -> Merged | None:
        """The rows that differ in X, y or the offset, if they are few."""
        if self.patterns is None or self.by_kernel:
            return None
        offsets = () if self.offset is None else self.offset.T
        found = patterns(chain([self.patterns], self.response.values.T, offsets), self.rows)
        return None if found is None else Merged.of(found)

    def room_for(self, numbers: float, share: float = 1) -> float:
        """How many items of so many float64 numbers fit in this share of a batch's memory."""
        return self.budget.room_for(numbers, share)

    def beside(self, lanes: float) -> int:
        """The extra numbers per row that a pass of so many lanes holds on a device. 0 on a CPU."""
        return int(lanes * self.columns) * self.workspace.accelerated

    # Classes.

    @property
    def labelled(self) -> bool:
        """Whether y is one label per row."""
        return self.response.classes is not None and not self.response.many

    def class_totals(self, weight: Host) -> Host:
        """(classes,): the sums of these weights over all the rows, for a single target."""
        assert self.response.classes is not None
        count = len(self.response.classes)
        return self.hosts.sum(class_totals(self.response.values[:, 0], weight, count))

    @cached_property
    def present(self) -> Host:
        """Which of softmax's classes have weight. Only those are fitted."""
        return self.class_totals(self.weight) > 0 if self.likelihood.joint else np.ones(1, bool)

    @cached_property
    def columns(self) -> int:
        """The columns of θ that one target has: its fitted classes, or 1."""
        return int(self.present.sum())

    def for_all_classes(self, values: Host, absent: float, axis: int = -1) -> Host:
        """Values for all of y's classes, from those for the classes that are fitted."""
        if self.present.all():
            return values
        places = np.cumsum(self.present)[~self.present]
        return namespace(values).insert(values, places, absent, axis=axis)

    # Precision and units.

    @property
    def finest(self) -> float:
        """The least relative error that the coefficients' dtype can hold."""
        return float(np.finfo(self.dtype).eps)

    @property
    def aim(self) -> float:
        """The error that a solver may leave, so that `tol` holds after rounding to that dtype."""
        return (self.tol - self.finest / 2 * (self.tol >= self.finest)) / self.strictness

    @property
    def unit(self) -> Host:
        """(targets,): what y has been divided by."""
        return np.broadcast_to(self.response.unit, self.targets)

    @property
    def coef_unit(self) -> Host:
        """(targets,): what θ has been divided by."""
        return self.unit if self.likelihood.quadratic else np.ones(self.targets)

    def reported(self, loss: Host) -> Host:
        """A mean loss (..., targets) in y's own unit, where it may be infinite or 0."""
        with np.errstate(over="ignore"):
            return loss * self.unit * self.coef_unit

    def theta_of(self, coef: Host, intercept: Any, targets: Any = slice(None)) -> Host:
        """θ (targets, classes, width) in the design's coordinates, from a `Fit`'s fields."""
        shape, unit = (self.targets, len(self.present)), self.coef_unit[targets, None]
        coef = coef.reshape(-1, *shape)[:, targets][..., self.present].transpose(1, 2, 0)
        intercept = np.reshape(intercept, shape)[targets][:, self.present]
        return self.design.in_own_units(coef / unit[..., None], intercept / unit)

    # What a fold gives the rows and the columns.

    def y(self, targets: Any, rows: Any = slice(None)) -> Host:
        """(targets, rows). Classes are numbered among those that are fitted."""
        y = _pick(self.response.values, rows, targets).T
        return y if self.present.all() else (np.cumsum(self.present) - 1).clip(0)[y]

    def weights(self, multiplicity: Host, targets: Any, rows: Any = slice(None)) -> Host:
        """(targets or 1, rows), for a fold that counts each row so many times."""
        weight = (self.weight[rows] * multiplicity[rows])[None] * self.shares(targets, rows)
        if self.class_weight is None:
            return weight
        by_class = np.broadcast_to(self.class_weight, (self.targets, 2))[targets]
        return weight * np.where(self.y(targets, rows), by_class[:, 1:], by_class[:, :1])

    def shares(self, targets: Any, rows: Any = slice(None)) -> Any:
        """(targets, rows) or 1: these targets' shares of the rows' weights."""
        return 1 if self.target_weight is None else _pick(self.target_weight, rows, targets).T

    @property
    def weighs_by_target(self) -> bool:
        return self.class_weight is not None or self.target_weight is not None

    def totals(self, multiplicity: Host) -> Host:
        """(targets or 1,): the sum of `weights` over this process's rows."""
        each = self.targets if self.weighs_by_target else 1
        runs = batches(self.rows, self.budget.room / each)
        sums = [self.weights(multiplicity, slice(None), run).sum(axis=1) for run in runs]
        return np.sum(sums, axis=0)

    def offsets(self, targets: Any, rows: Any = slice(None)) -> Host | None:
        """(classes or 1, targets or 1, rows)."""
        if self.offset is None:
            return None
        if self.offset.shape[1] == 1:
            return self.offset[rows].T[:, None]
        if self.likelihood.joint:
            return self.offset[rows].T[as_slice(np.flatnonzero(self.present)), None]
        return _pick(self.offset, rows, targets).T[None]

    @property
    def standardize(self) -> bool:
        """Whether any feature is standardised, which gives each fold a penalty of its own."""
        return self.standardized is not False

    def factor(self, weight: Host, gram: Host | None = None) -> Host:
        """The penalty on each column of the design, for a fold with these training weights.

        Its Gram matrix, if that is known, saves a pass.
        """
        design, variance = self.design, self.design.variance
        if self.standardize and self.hosts.differ(weight, design.weight):
            if gram is None or not design.intercept:
                variance = design.moments(weight)[1]
            else:
                means, squares = gram[0] / gram[0, 0], np.diagonal(gram) / gram[0, 0]
                variance = design.variance_from(means, squares, weight)
        return self._factor(variance)

    def factors(self, weights: Host) -> Host:
        """(folds, width): the same for several folds."""
        if not self.standardize or len(weights) == 1:
            return np.broadcast_to(self.factor(weights[0]), (len(weights), self.design.shape[1]))
        return np.stack(list(map(self._factor, self.design.variances(weights))))

    def _factor(self, variance: Host) -> Host:
        """Standardising is only a change of penalty: a z-score's is variance · coefficient²."""
        factor = self.penalty_factor / self.design.scale**2
        return self.design.widen(factor * self.variance_units(variance))

    def variance_units(self, variance: Host) -> Host:
        """The square of the unit in which each feature is penalised."""
        return np.where((variance > 0) & self.standardized, variance, 1)


def _pick(array: Host, rows: Any, columns: Any) -> Host:
    if isinstance(columns, slice) or isinstance(rows, slice):
        return array[rows, columns]
    return array[np.ix_(rows, columns)]
