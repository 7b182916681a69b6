"""Everything that defines a fit but λ and the folds."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np

from jaxreg.design.design import Design, KernelDesign, Rotation
from jaxreg.design.hosts import Hosts
from jaxreg.design.kinds import hosts_of, open_source
from jaxreg.design.layout import Layout
from jaxreg.design.route import Route
from jaxreg.fitting import inputs
from jaxreg.fitting.budget import Budget, plan
from jaxreg.fitting.feedback import progress_bar
from jaxreg.fitting.memory import Memory
from jaxreg.fitting.merging import Merged, patterns
from jaxreg.fitting.response import Response
from jaxreg.fitting.results import Fit, Setup
from jaxreg.fitting.scorers import Given
from jaxreg.model.families import AnyFamily, Likelihood, resolve
from jaxreg.runtime.arrays import Host, as_slice, class_totals, namespace
from jaxreg.runtime.sizes import batches
from jaxreg.runtime.threads import serial_blas

FACTORISED = 1500  # the size of a large factorisation


@dataclass
class Problem:
    likelihood: Likelihood
    X: Any
    setup: Setup
    given: Given
    response: Response
    sample_weight: Host  # (rows,)
    weight: Host  # the same, with the class weights of a single target
    class_weight: (
        Host | None
    )  # (targets, 2): each one's weight on its rows of y = 0, and on the others
    offset: Host | None  # (rows, 1 or outputs)
    dtype: np.dtype
    tol: float
    max_iter: int
    progress: bool | None
    scratch: float  # the bytes that a batch of lanes may use
    budget: Budget
    devices: Sequence[Any] | None  # None is the host
    patterns: Host | None  # which rows of X are equal, if many are known to be
    jit: bool  # whether to compile the solver
    route: Route
    in_time: bool  # whether the rows are known to be in the order of time
    # Where X and `setup` are in another basis than the caller's:
    outer: Setup | None = None  # what a result remembers
    rotation: Rotation | None = None  # for a penalty matrix
    strictness: float = 1  # so many times below `tol` a solver must then aim
    kernel_rounding: float | None = None  # for a kernel, how indefinite rounding may make it
    tick: Callable[..., object] = lambda fits=0: None  # counts finished fits, between passes

    @cached_property
    def design(self) -> Design:
        """Reads X for the first time, so the cheap checks come before it."""
        budget, setup = self.budget, self.setup
        layout = Layout.on(self.devices, self.hosts, budget.room, budget.threads, self.jit)
        source = open_source(self.X, layout, budget.compressed, budget.resident, budget.matrix_free)
        if self.kernel_rounding:
            return KernelDesign(source, self.weight, setup.fit_intercept, self.kernel_rounding)
        return Design(source, self.weight, setup.fit_intercept, setup.feature_names, self.rotation)

    @contextmanager
    def tracking(self, fits: int, unit: str = "fit") -> Iterator[None]:
        """Show the progress of about so many fits.

        BLAS's own threads only repay a large factorisation. Otherwise they would go on spinning
        against those of the passes.
        """
        before, factorises = self.tick, self.closed_form or min(self.X.shape) > FACTORISED
        threads = nullcontext() if factorises and not self.budget.matrix_free else serial_blas()
        with threads, progress_bar(fits, self.progress, unit) as self.tick:
            yield
        self.tick = before

    def require_squares(self, what: str) -> None:
        """Leave the matrix-free route, for something that needs a Gram matrix or kernel."""
        if self.budget.matrix_free:
            remedy = "or use fewer rows or features. K folds at a positive λ need no factorisation"
            host, card, _ = self.budget.squares
            self.budget.memory.require(host, f"{what} factorises X, which", remedy, card)
            self._plan(self.budget.memory, factorise=True)

    def reserve(self, size: float) -> None:
        """Plan again with so many bytes less, which the folds have taken."""
        if size > self.budget.least / 10:
            memory = self.budget.memory.less(size, "cv", "or use fewer splits")
            self._plan(memory, factorise=not self.budget.matrix_free)

    def _plan(self, memory: Memory, factorise: bool) -> None:
        self.budget = plan(self.X, self.columns, memory, factorise, not self.devices)
        self.scratch = self.budget.scratch
        vars(self).pop("design", None)

    @cached_property
    def hosts(self) -> Hosts:
        return hosts_of(self.X)

    @property
    def rows(self) -> int:
        """Those of this process."""
        return len(self.weight)

    @cached_property
    def total(self) -> float:
        """The weight of all the hosts' rows."""
        return self.hosts.total(self.weight)

    @cached_property
    def counted(self) -> int:
        """How many of them have any."""
        return int(self.hosts.total(self.weight > 0))

    @property
    def targets(self) -> int:
        return self.response.values.shape[1]

    @cached_property
    def present(self) -> Host:
        """Which of softmax's classes have weight. Only those are fitted."""
        return self.class_totals(self.weight) > 0 if self.likelihood.joint else np.ones(1, bool)

    @cached_property
    def columns(self) -> int:
        """The columns of θ that one target has."""
        return int(self.present.sum())

    def for_all_classes(self, values: Host, absent: float, axis: int = -1) -> Host:
        """From the classes that are fitted, to all of y's."""
        if self.present.all():
            return values
        places = np.cumsum(self.present)[~self.present]
        return namespace(values).insert(values, places, absent, axis=axis)

    def trimmed(self, fit: Fit) -> Fit:
        """With only the classes that are fitted."""
        if self.present.all():
            return fit
        return replace(fit, coef=fit.coef[:, self.present], intercept=fit.intercept[self.present])

    @property
    def remembered(self) -> Setup:
        """The setup for a result, with what has been learnt of X."""
        if self.outer:
            return self.outer
        std = np.sqrt(self.design.variance) if self.setup.standardize else None
        return self.setup._replace(feature_std=std)

    @property
    def wide(self) -> bool:
        return self.is_kernel or self.X.shape[1] + self.setup.fit_intercept > self.hosts.rows

    @cached_property
    def merged(self) -> Merged | None:
        """The rows that differ in X, y or the offset, if they are few."""
        if self.patterns is None or self.by_kernel:
            return None
        offsets = () if self.offset is None else self.offset.T
        found = patterns(chain([self.patterns], self.response.values.T, offsets), self.rows)
        return None if found is None else Merged.of(found)

    @property
    def is_kernel(self) -> bool:
        """Whether X is a caller's kernel."""
        return self.kernel_rounding is not None

    @property
    def by_kernel(self) -> bool:
        return self.wide and not self.budget.matrix_free

    @property
    def occupied(self) -> Design:
        """The design that the iterative fits step in, unless a kernel reduces it."""
        return self.design.occupied if self.budget.matrix_free else self.design

    @property
    def closed_form(self) -> bool:
        return self.likelihood.quadratic and not self.budget.matrix_free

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

    def of_family(self, family: AnyFamily) -> "Problem":
        """The same data, which must be in y's own unit, in another family."""
        twin, likelihood = copy.copy(self), resolve(family)
        twin.likelihood, twin.setup = likelihood, self.setup._replace(family=family)
        twin.outer = self.outer and self.outer._replace(family=family)
        vars(twin).pop("merged", None)
        if likelihood.units:
            if len(unit := np.array(likelihood.units)) != self.targets:
                raise ValueError(
                    f"family has {len(unit)} values of alpha but y has {self.targets} target(s). "
                    "Give one, or one per target."
                )
            offset = np.zeros((self.rows, 1)) if self.offset is None else self.offset
            twin.offset = likelihood.from_unit(offset, 1 / unit)
            twin.response = self.response._replace(values=self.response.values / unit, unit=unit)
            twin.class_weight = np.column_stack([unit, unit])
        return twin

    def room_for(self, numbers: float, share: float = 1) -> float:
        """How many items of so many float64 numbers fit in this share of the scratch."""
        return share * self.scratch / (8 * numbers)

    def beside(self, lanes: float) -> int:
        """The numbers that a pass of so many lanes holds per row. The host takes few at a time."""
        return 0 if self.design.layout.on_host else int(lanes * self.columns)

    def only(self, targets: Any) -> "Problem":
        """The same problem for some of its targets."""
        part = copy.copy(self)
        part.response = self.response._replace(
            values=self.response.values[:, targets], unit=self.unit[targets]
        )
        if self.offset is not None and self.offset.shape[1] > len(self.present):
            part.offset = self.offset[:, targets]
        if self.class_weight is not None and len(self.class_weight) > 1:
            part.class_weight = self.class_weight[targets]
        return part

    def y(self, targets: Any, rows: Any = slice(None)) -> Host:
        """(targets, rows). Classes are numbered among those that are fitted."""
        y = _pick(self.response.values, rows, targets).T
        return y if self.present.all() else (np.cumsum(self.present) - 1).clip(0)[y]

    def weights(self, multiplicity: Host, targets: Any, rows: Any = slice(None)) -> Host:
        """(targets or 1, rows), for a fold that counts each row so many times."""
        weight = (self.weight[rows] * multiplicity[rows])[None]
        if self.class_weight is None:
            return weight
        by_class = np.broadcast_to(self.class_weight, (self.targets, 2))[targets]
        return weight * np.where(self.y(targets, rows), by_class[:, 1:], by_class[:, :1])

    def totals(self, multiplicity: Host) -> Host:
        """(targets or 1,): the sum of `weights` over this process's rows."""
        runs = batches(
            self.rows, self.budget.room / (1 if self.class_weight is None else self.targets)
        )
        return np.sum(
            [self.weights(multiplicity, slice(None), x).sum(axis=1) for x in runs], axis=0
        )

    def offsets(self, targets: Any, rows: Any = slice(None)) -> Host | None:
        """(classes or 1, targets or 1, rows)."""
        if self.offset is None:
            return None
        if self.offset.shape[1] == 1:
            return self.offset[rows].T[:, None]
        if self.likelihood.joint:
            return self.offset[rows].T[as_slice(np.flatnonzero(self.present)), None]
        return _pick(self.offset, rows, targets).T[None]

    def factor(self, weight: Host, gram: Host | None = None) -> Host:
        """The penalty on each column of the design, for a fold with these training weights.

        Its Gram matrix, if that is known, saves a pass.
        """
        design, variance = self.design, self.design.variance
        if self.setup.standardize and self.hosts.differ(weight, self.weight):
            if gram is None or not design.intercept:
                variance = design.moments(weight)[1]
            else:
                means, squares = gram[0] / gram[0, 0], np.diagonal(gram) / gram[0, 0]
                variance = design.variance_from(means, squares, weight)
        return self._factor(variance)

    def factors(self, weights: Host) -> Host:
        """(folds, width): the same for several folds."""
        if not self.setup.standardize or len(weights) == 1:
            return np.broadcast_to(self.factor(weights[0]), (len(weights), self.design.shape[1]))
        return np.stack(list(map(self._factor, self.design.variances(weights))))

    @cached_property
    def scaled(self) -> Any:
        """Which features `standardize` applies to."""
        return self.setup.encoding.scaled() if self.setup.encoding else True

    def _factor(self, variance: Host) -> Host:
        """Standardising is only a change of penalty: a z-score's is variance · coefficient²."""
        factor = self.setup.penalty_factor / self.design.scale**2
        return self.design.widen(factor * self.variance_units(variance))

    def variance_units(self, variance: Host) -> Host:
        """The square of the unit in which each feature is penalised."""
        return np.where((variance > 0) & self.scaled & self.setup.standardize, variance, 1)

    def as_lam(self, lam: Any) -> Host:
        """One λ, or one per target."""
        lam = inputs.as_lams("lam", lam, self.response.names)
        if lam.ndim and len(lam) != self.targets:
            raise ValueError(
                f"lam has {len(lam)} values but y has {self.targets} target(s). Give one λ, or one "
                "per target. To try several, use jaxreg.sweep or jaxreg.cross_validate."
            )
        return lam

    def class_totals(self, weight: Host) -> Host:
        """(classes,): over all the hosts' rows, for a single target."""
        assert self.response.classes is not None
        count = len(self.response.classes)
        return self.hosts.sum(class_totals(self.response.values[:, 0], weight, count))

    @property
    def labelled(self) -> bool:
        """Whether y is one label per row."""
        return self.response.classes is not None and not self.response.many


def _pick(array: Host, rows: Any, columns: Any) -> Host:
    if isinstance(columns, slice) or isinstance(rows, slice):
        return array[rows, columns]
    return array[np.ix_(rows, columns)]
