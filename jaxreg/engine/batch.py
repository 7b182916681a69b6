"""Some problems on one X: their rows, their penalties, and their models with only an intercept."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxreg.design.passes import Data
from jaxreg.engine.curvature import own_curvature
from jaxreg.engine.lanes import Lanes, Loss, Rows
from jaxreg.model.families import Weights
from jaxreg.runtime.arrays import F64, Host, Tensor, class_totals, namespace, weighted_sum
from jaxreg.runtime.programs import staged
from jaxreg.runtime.sizes import cycled, slices

# The intercept reported for a problem that has no best one. Its mean is 0 or 1 to rounding.
FAR = 36.0
# Float32 cannot give a loss that is less than this share of its terms.
FLOAT32_CANCELLATION = 1e-2
# It serves while the sums and the penalty's root are within this factor of 1.
FLOAT32_RANGE = 1e12


class Null(NamedTuple):
    """Each problem's model with only an intercept."""

    intercept: Host  # (problems, classes)
    exists: Host  # False where the loss falls for ever, as when y is all zeros
    value: Host  # the weighted loss
    negative: Host  # the size of its negative terms, which cancel
    curvature: Host  # summed over the rows, for a typical class
    slopes: Host


def intercept_sums(loss: Loss, eta: Tensor, y: Tensor, weight: Tensor) -> Tensor:
    """(4, problems): the last fields of `Null`, at this η."""
    xp, (slope, losses, curvature) = namespace(eta), loss.with_curvature(eta, y)
    curvature = own_curvature(curvature).mean(axis=1)
    terms = losses, xp.maximum(-losses, 0), curvature, (slope**2).sum(axis=1)
    return xp.array([weighted_sum(term, weight) for term in terms])


def _by_class(y: Host, weight: Host, classes: int) -> tuple[Host, Host]:
    """The same problems with one row for each class."""
    codes = np.broadcast_to(y.astype(np.intp), weight.shape)
    totals = [class_totals(*problem, classes) for problem in zip(codes, weight, strict=True)]
    return np.arange(classes, dtype=float)[None], np.stack(totals)


class FoldBatch:
    """Every fold of one target, then those of the next.

    `factor` is (problems, width): the penalty on each column at λ = 1. A row stands for so many
    `repeats` of the caller's, on average.
    """

    def __init__(
        self,
        loss: Loss,
        classes: int,
        data: Data,
        rows: Rows,
        factor: Host,
        folds: int,
        repeats: float = 1,
    ) -> None:
        self.loss, self.likelihood, self.classes, self.data = loss, loss.likelihood, classes, data
        self.rows, self.factor, self.folds, self.repeats = rows, factor, folds, repeats
        self.total, self.held_out_total = map(data.hosts.total, (rows.weight, rows.held_out))
        self.null = null = self._null()
        # The least training and held-out losses that y allows.
        self.saturated = np.zeros((2, len(factor)))
        if saturated := loss.likelihood.measure.saturated:
            least = saturated(rows.y)
            self.saturated += data.hosts.sum([weighted_sum(least, w) for w in rows[1:3]])
        gain = np.abs(null.value - self.saturated[0])
        cancels = (gain < FLOAT32_CANCELLATION * np.fmax(null.negative, null.value)).any()
        sizes = np.stack([null.curvature, null.slopes, self.total])[:, null.exists]
        in_range = ((sizes > 1 / FLOAT32_RANGE) & (sizes < FLOAT32_RANGE)).all()
        # A caller's η may need all its digits.
        self.suits_float32 = in_range and not cancels and loss.likelihood.rate is not None
        self._split: dict[tuple[Data, np.dtype], list[Rows]] = {}

    @cached_property
    def is_fold(self) -> Host:
        """Which problems are scored on other rows than they train on."""
        return self.data.hosts.any((self.rows.weight != self.rows.held_out).any(axis=1))

    @cached_property
    def null_loss(self) -> Host:
        """About the summed held-out loss of the model with only an intercept, from the least."""
        return abs(self.null.value - self.saturated[0]) * self.held_out_total / self.total

    @cached_property
    def held_out_rows(self) -> Host:
        """How many rows of equal weight each problem's held-out ones are worth."""
        shares = self.rows.held_out / self.held_out_total[:, None]
        return self.repeats / self.data.hosts.total(shares**2)

    @cached_property
    def row_weight(self) -> Host:
        """The mean training weight of the caller's rows that have any."""
        return self.total / self.data.hosts.total(self.rows.weight > 0) / self.repeats

    def ridge(self, lanes: Lanes) -> Host:
        return (lanes.lam[:, None] * self.factor[lanes.problem])[:, None]

    def start(self, problem: Host) -> Host:
        """θ of the models with only an intercept."""
        theta = np.zeros((len(problem), self.classes, self.data.shape[1]))
        theta[..., :1] = self.null.intercept[problem, :, None]
        return theta

    def split(self, data: Data | None = None, dtype: np.dtype = F64) -> list[Rows]:
        if (key := (data or self.data, dtype)) not in self._split:
            self._split[key] = key[0].split(self.rows, dtype)
        return self._split[key]

    def sum(
        self,
        term: Callable[..., Any],
        lanes: Lanes,
        *by_lane: Host,
        data: Data | None = None,
        shared: tuple[Any, ...] = (),
        piece: int | None = None,
        **sizes: Any,
    ) -> Any:
        """Σ term(loss, block, rows, the lanes' problems, θ, ...) in float64, outside the loop.

        Its arguments after the rows, and its results, have an axis of lanes. Then come `shared`.
        """
        data, count, arguments = data or self.data, len(lanes.lam), (lanes.problem, *by_lane)
        if travels := not data.layout.on_host:  # Each count of lanes would be a program.
            arguments = tuple(x[cycled(count)] for x in arguments)
        rows, piece = self.split(data), piece or self.loss.tile.rows(count)
        sums = data.sum(
            staged(term, self.loss),
            F64,
            rows,
            *arguments,
            *shared,
            piece=piece,
            **sizes,
        )
        return jax.tree.map(lambda x: np.asarray(x)[:count], sums) if travels else sums

    def reported(self, problem: Host, sums: Host) -> Host:
        """A summed held-out loss as the family reports it: a mean, from the least that y allows."""
        scale, least = self.likelihood.measure.scale, self.saturated[1, problem]
        return scale * (sums - least) / self.held_out_total[problem]

    def _null(self) -> Null:
        (y, weight, _, offset), count = self.rows, len(self.factor)
        if self.likelihood.classifies and offset is None:  # A class's rows are then all alike.
            y, weight = _by_class(y, weight, max(self.classes, 2))
        shift = np.zeros((1, self.classes, 1)) if offset is None else offset
        guesses = np.zeros((1, count, self.classes))
        if self.data.frame.intercept:
            shift = np.broadcast_to(shift, (len(shift), self.classes, weight.shape[1]))
            guesses = self.likelihood.start(y, Weights(weight, self.data.hosts), shift)
        exists = np.asarray(np.isfinite(guesses).all(axis=(0, 2)))
        if not exists.all():
            guesses = np.nan_to_num(guesses, posinf=FAR, neginf=-FAR)

        def sums(intercept: Host, part: slice) -> Host:
            w, eta = weight[:, part], intercept[..., None]
            eta = eta + (np.zeros(w.shape[1]) if offset is None else offset[..., part])
            return intercept_sums(self.loss, eta, y[:, part], w)

        parts = slices(weight.shape[1], self.loss.tile.rows(count))
        found = np.array([sum(self.data.in_parallel(partial(sums, g), parts)) for g in guesses])
        found = self.data.hosts.sum(found)
        best, every = np.fmin(found[:, 0], np.inf).argmin(axis=0), np.arange(count)
        return Null(guesses[best, every], exists, *found[best, :, every].T)
