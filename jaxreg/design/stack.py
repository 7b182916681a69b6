"""Some small data sets of one shape as one frame, in which each lane reads the rows of its own."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxreg.design.columns import Summary
from jaxreg.design.frame import Frame, norms
from jaxreg.design.layout import Layout
from jaxreg.design.passes import Data
from jaxreg.design.scan import STATIC
from jaxreg.runtime.arrays import F64, Host, Tensor, as_slice, matmul, namespace

# An axis is faint below the first share of the longest, and then needs axes of its own, as a single
# call has. Below the second it is only rounding.
FAINT, EMPTY = 1e-4, 1e-11
# A row without weight may lie so many standard deviations out.
FURTHEST = 1e6


class Sets(NamedTuple):
    """A block whose lanes come in runs, each on the rows of one data set.

    The lanes are the third axis from the end, or else the first.
    """

    columns_first: Tensor  # (runs, width, rows)
    size: int  # the lanes in a run
    places: Host | None = None  # each lane's among those, unless every run is full

    @staticmethod
    def of(columns_first: Host, numbers: Host) -> "Sets":
        """For lanes on the data sets of these numbers."""
        starts = np.flatnonzero(np.diff(numbers, prepend=-1))
        lengths = np.diff(starts, append=len(numbers))
        size, places = int(lengths.max()), None
        if lengths.min() < size:
            places = np.arange(len(numbers)) + (size * np.arange(len(starts)) - starts).repeat(
                lengths
            )
        return Sets(columns_first[as_slice(numbers[starts])], size, places)

    def _times(self, values: Tensor, matrices: Tensor) -> Tensor:
        xp, axis, runs = namespace(values, matrices), max(values.ndim - 3, 0), len(matrices)
        values = xp.moveaxis(values, axis, 0).astype(matrices.dtype, copy=False)
        if self.places is not None:
            values, own = np.zeros((runs * self.size, *values.shape[1:]), values.dtype), values
            values[self.places] = own
        found = matmul(values.reshape(runs, -1, values.shape[-1]), matrices)
        found = found.reshape(*values.shape[:-1], -1)
        return xp.moveaxis(found if self.places is None else found[self.places], 0, axis)

    def predict(self, theta: Tensor) -> Tensor:
        return self._times(theta, self.columns_first)

    def combine(self, amounts: Tensor) -> Tensor:
        return self._times(amounts, self.columns_first.mT)

    @property
    def matrix(self) -> Tensor:
        """(lanes, rows, width)."""
        if self.places is not None:
            return self.columns_first[self.places // self.size].mT
        return (self.columns_first.repeat(self.size, 0) if self.size > 1 else self.columns_first).mT

    def grams(self, weights: Tensor) -> Tensor:
        """For weights (lanes[, classes], rows)."""
        matrix = self.matrix if weights.ndim == 2 else self.matrix[:, None]
        return matmul(matrix.mT * weights.astype(matrix.dtype)[..., None, :], matrix)

    def dense(self) -> "Sets":
        return self

    def squared(self) -> "Sets":
        return self._replace(columns_first=self.columns_first**2)

    def columns(self, index: Tensor) -> "Sets":
        return self._replace(columns_first=self.columns_first[:, index])


def _summary(X: Host, weight: Host) -> Summary:
    """Of (sets, columns, rows)."""
    shift = X[..., weight.argmax()]
    moved = X - shift[..., None]
    total = moved @ weight
    return Summary.about(shift, weight.sum(), total, np.square(moved, out=moved) @ weight)


class Scaled(NamedTuple):
    """Data sets in coordinates where every column has one penalty, and at most a spread of 1."""

    columns_first: Host  # (sets, width, rows), without the intercept
    mean: Host  # (sets, features), like the next three
    variance: Host
    unit: Host  # whose square, times a squared coefficient, is its penalty
    strength: Host  # a column's spread in that unit, squared, or 0 if it is blank
    basis: Host | None  # (sets, features, width), for wide data
    size: Host  # (sets,): coordinates are unit · coefficients · size
    axes: Host  # (sets, axes): the variances along them over the penalty, or 0 for an empty one
    unevenness: Host  # (sets,): by how much more a relative error may count in the norms of `tol`
    usable: Host  # (sets,)

    @staticmethod
    @np.errstate(all="ignore")
    def of(X: Host, weight: Host, factor: Host, intercept: bool, standardize: bool) -> "Scaled":
        """X is (sets, rows, features)."""
        rounding = 8 * np.finfo(np.result_type(X.dtype, np.float32)).eps
        (_, m, n), X = X.shape, np.array(X.mT, F64, order="C")
        summary, share = _summary(X, weight), weight / weight.sum()
        _, mean, variance = summary
        spread = np.sqrt(variance if intercept else variance + mean**2)
        unit = np.sqrt(factor * np.where((variance > 0) & standardize, variance, 1))
        X -= mean[..., None] * intercept
        X *= ((spread > 0) / unit)[..., None]
        usable = np.isfinite(X).all(axis=(1, 2)) & (spread > 1e-50).any(axis=1)
        usable &= ((spread < 1e50) & ((spread > 1e-50) | (spread == 0))).all(axis=1)
        usable[summary.faint() // n] = False
        X[~usable], basis = 0, None
        if n > m and not standardize:
            basis, X = np.linalg.qr(X)
        size = np.sqrt((X**2 @ share).max(axis=1))
        X /= np.where(usable, size, 1)[:, None, None]
        values = np.linalg.svd(X * np.sqrt(share), compute_uv=False)
        values *= values > max(EMPTY, rounding) * values[:, :1]
        # A column's own scale does no harm.
        uneven = np.flatnonzero(((values > 0) & (values < FAINT * values[:, :1])).any(axis=1))
        even = X[uneven] * np.sqrt(share)
        even /= np.linalg.norm(even, axis=2, keepdims=True) + 1e-300
        own = np.linalg.svd(even, compute_uv=False)
        usable[uneven] &= ~((values[uneven] > 0) & (own < FAINT * own[:, :1])).any(axis=1)
        usable &= abs(X).max(axis=(1, 2)) < FURTHEST
        norms = np.where(spread > 0, np.stack([1 / unit, spread / unit]), np.nan)
        unevenness = (np.fmax.reduce(norms, axis=2) / np.fmin.reduce(norms, axis=2)).max(axis=0)
        strength, axes = (spread / unit) ** 2, (values * size[:, None]) ** 2
        return Scaled(X, mean, variance, unit, strength, basis, size, axes, unevenness, usable)

    def only(self, sets: Host) -> "Scaled":
        return Scaled(*(None if x is None else x[sets] for x in self))  # type: ignore[arg-type]

    def coefficients(self, i: int, coords: Host) -> Host:
        """Data set i's, from its coordinates (..., width)."""
        coef = coords if self.basis is None else coords @ self.basis[i].T
        return coef * ((self.strength[i] > 0) / self.unit[i] / self.size[i])


class Stack(Frame):
    """It stands in for a `Design`, whose caller's columns are these coordinates."""

    kept = rotation = None

    def __init__(self, scaled: Scaled, intercept: bool, layout: Layout) -> None:
        (count, n, m), self.first = scaled.columns_first.shape, int(intercept)
        self.scaled, self.intercept, self.layout = scaled, intercept, layout
        self.shape, self.origin = (m, n + self.first), np.zeros(n)
        self.units = np.tile(np.arange(n + self.first) >= self.first, (2, 1)) * 1.0
        ones = np.ones((count, self.first, m))
        self._columns = {F64: np.concatenate([ones, scaled.columns_first], axis=1)}
        self.doubtful = np.zeros(count, bool)  # where a fold's spread may be only rounding

    def columns_first(self, dtype: np.dtype) -> Host:
        if dtype not in self._columns:
            self._columns[dtype] = self._columns[F64].astype(dtype)
        return self._columns[dtype]

    def load(self, rows: Host, dtype: np.dtype = F64) -> Host:
        return self.columns_first(dtype)[..., as_slice(rows)]

    def variance_ratios(self, weight: Host) -> Host:
        """(sets, features): the variances under these weights, as shares of those in all rows."""
        scaled = self.scaled
        summary, unit = _summary(scaled.columns_first, weight), scaled.unit
        self.doubtful[summary.faint() // unit.shape[1]] = True
        own = summary.variance * (unit * scaled.size[:, None]) ** 2
        return np.where(own > 0, own, 1) / np.where(scaled.variance > 0, scaled.variance, 1)

    def narrowed(self, values: Host) -> Host:
        return values

    def lift(self, coords: Tensor) -> Host:
        return np.asarray(coords)

    def sizes(self, coords: Host) -> Host:
        return norms(coords, self.units)

    def in_user_units(self, theta: Host) -> tuple[Host, Host]:
        return theta[..., self.first :], theta[..., : self.first].sum(axis=-1)


@jax.tree_util.register_dataclass
@dataclass
class SetScan:
    """What a `Scan` offers a program, for a stack that is one block."""

    columns_first: Any
    rows: Any
    dtype: Any = field(metadata=STATIC)
    problems: int = field(metadata=STATIC)  # of each data set
    size: int = field(default=1, metadata=STATIC)  # the lanes come in runs of so many

    on_host = False

    def count(self, beside: int) -> int:
        return 1

    def sum(self, term: Any, static: Any, problem: Tensor, *args: Any, **sizes: int) -> Any:
        block = Sets(self.columns_first[problem[:: self.size] // self.problems], self.size)
        return term(static, block, self.rows, problem, *args)


def in_runs(blocks: Any, size: int) -> Any:
    """For lanes that come in runs of this size, each of one target."""
    return replace(blocks, size=size) if isinstance(blocks, SetScan) else blocks


def _summed(term: Any, scan: SetScan, *args: Any) -> Any:
    return scan.sum(lambda _, *own: term.function(*term.static, *own), None, *args)


class StackData(Data):
    """Passes over a stack, each of whose data sets has so many `problems`, in turn.

    A term's first argument after the rows must be the lanes' problems.
    """

    def __init__(self, stack: Stack, problems: int) -> None:
        super().__init__(stack, work=0)
        self.stack, self.problems, self.scanned = stack, problems, bool(stack.layout.joint)
        self.parts = Layout.parts(stack.layout.hosted(), self.index, len(self.index))

    def scan(self, rows: Any, dtype: np.dtype) -> Any:
        if dtype not in self._copies:
            self._copies[dtype] = {0: self.layout.put(self.stack.columns_first(dtype))}
        return SetScan(self._copies[dtype][0], rows[0], dtype, self.problems)

    def sum(self, term: Any, dtype: np.dtype, rows: Any, *args: Any, **sizes: Any) -> Any:  # type: ignore[override]
        if self.scanned:
            return self.layout.launch(_summed, term)(self.scan(rows, dtype), *args)
        block = Sets.of(self.stack.columns_first(dtype), args[0] // self.problems)
        return term(block, rows[0], *args)
