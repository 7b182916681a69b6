"""The design matrix in the solvers' coordinates: A = [1, (X − centre) / scale]."""

import copy
from collections.abc import Sequence
from functools import cached_property, reduce
from typing import Any, NamedTuple

import numpy as np

from jaxreg.design.columns import Summary, are_constant
from jaxreg.design.dense import Scaling, scaled
from jaxreg.design.frame import Frame, norms
from jaxreg.design.passes import Data
from jaxreg.design.sharded import Sharded
from jaxreg.design.sources import Source
from jaxreg.design.sparse import Compressed
from jaxreg.runtime.arrays import EPS, F64, Host, Tensor, assigned
from jaxreg.runtime.programs import staged
from jaxreg.runtime.sizes import TEMPORARY, batches

# A variance from sums of squares keeps its digits while it is at least this share of them.
CANCELLATION = 1e-4
OR_NO_WEIGHT = " Or give each gap a weight of 0, as with sample_weight=~np.isnan(y)."


class Rotation(NamedTuple):
    """How X was made of the caller's columns: centred, divided by `std`, and turned by blocks."""

    turns: list[tuple[Host, Host]]  # some columns, and an orthogonal matrix for them
    centre: Host
    std: Host

    def turn(self, values: Host, back: bool = False) -> Host:
        """(..., features), in place."""
        for own, vectors in self.turns:
            values[..., own] = np.tensordot(values[..., own], vectors.T if back else vectors, 1)
        return values


class Design(Frame):
    """X, read by blocks and never changed.

    Centring keeps a large mean from cancelling digits, and scaling keeps float32 in range. Neither
    changes the model: the penalty is rescaled to match.
    """

    kept: Host | None = None  # which columns of a wider design these are

    def __init__(
        self,
        source: Source,
        weight: Host,
        intercept: bool,
        names: Sequence[Any] | None,
        rotation: Rotation | None = None,
    ) -> None:
        self.layout: Source = source
        self.hosts, self.weight = source.hosts, weight
        self.intercept = intercept
        self.first = int(intercept)  # The column of A that holds X's first.
        self.shape = (self.hosts.rows, source.shape[1] + self.first)
        mean, self.variance = self.moments(weight)
        spread = np.sqrt(self.variance) if intercept else np.hypot(np.sqrt(self.variance), mean)
        self._check(mean, spread, names)
        self.mean, self.spread = mean, spread
        self.blank = spread == 0  # These columns of A are zero.
        centred = source.centred(mean, spread) & intercept
        size = np.where(centred, spread, np.hypot(np.sqrt(self.variance), mean))
        self.centre, inverse, _ = Scaling.of(mean * centred, size * ~self.blank, intercept)
        self.scale = 1 / inverse
        self.scaling = Scaling(self.centre, ~self.blank / self.scale, intercept)
        self.rotation, self.origin = rotation, self.centre  # the centre, in the caller's columns
        if rotation:
            self.origin = (
                rotation.centre + rotation.turn(self.centre.copy(), back=True) * rotation.std
            )
        both = (1 / self.scale * ~self.blank, np.sqrt(self.variance) / self.scale)
        self.units = np.stack([self.widen(norm / (norm.max() or 1)) for norm in both])

    def widen(self, values: Host) -> Host:
        """Put a 0 for the intercept before one value per feature."""
        return np.concatenate([np.zeros(self.first), values])

    def moments(self, weight: Host) -> tuple[Host, Host]:
        """Each column's weighted mean and variance. A constant's variance is exactly zero."""
        with np.errstate(all="ignore"):
            own = self.layout.summary(weight / self.hosts.total(weight))
            found = reduce(Summary.merge, map(Summary._make, self.hosts.collect(own)))
        faint = found.faint()
        for some in batches(len(faint), self.layout.room / self.hosts.most) if len(faint) else ():
            values = self.layout.strip(faint[some])[weight > 0]
            found.variance[faint[some][are_constant(values, self.hosts.collect)]] = 0
        return found.mean, found.variance

    def _check(self, mean: Host, spread: Host, names: Sequence[Any] | None) -> None:
        extreme = (spread > 1e100) | ((spread < 1e-100) & (spread > 0))
        bad = np.flatnonzero(~np.isfinite(mean + spread) | extreme)
        if not len(bad):
            return
        column = int(bad[0])
        name = f"column {column if names is None else repr(names[column])}"
        values = self.layout.strip(slice(column, column + 1))[:, 0]
        for row in np.flatnonzero(~np.isfinite(values))[:1]:
            raise ValueError(describe_non_finite("X", values[row], f"row {row}, {name}"))
        self.hosts.collect(None)  # Another process may have found the cause.
        raise ValueError(f"X's {name} varies on a scale beyond 1e±100. Rescale it.")

    def variances(self, weights: Host) -> Host:
        """(weights, features), as `moments` gives them, but mostly in one pass."""
        means, squares = self.column_sums(weights / self.hosts.total(weights)[:, None], True)
        return np.stack(list(map(self.variance_from, means, squares, weights)))

    def column_sums(
        self, amounts: Host, squares: bool = False, data: Data | None = None
    ) -> list[Host]:
        """amounts (count, rows) @ A, and perhaps the same with A². `data` may hold its blocks."""
        if isinstance(self.layout, Sharded):
            return self.hosts.sum(self.layout.column_sums(amounts, self.scaling, squares))
        data = data or Data(self, beside=len(amounts))
        found = data.sum(staged(_column_sums, squares), F64, data.split(amounts, F64))
        return list(map(np.asarray, found))

    def variance_from(self, means: Host, squares: Host, weight: Host) -> Host:
        """From the weighted means of A's columns and of their squares, unless those cancel."""
        variance, squares = (x[self.first :] for x in (squares - means**2, squares))
        sound = np.all(variance >= CANCELLATION * squares)
        return variance * self.scale**2 if sound else self.moments(weight)[1]

    def take(self, index: Host) -> Host:
        return scaled(self.layout.read(index), np.arange(len(index)), self.scaling, F64)

    def load(self, rows: Host, dtype: np.dtype = F64) -> Any:
        return self.layout.load(rows, self.scaling, dtype)

    @property
    def span(self) -> int | None:
        return self.layout.span

    def placed(self, dtype: np.dtype) -> Any:
        return self.layout.placed(self.scaling)

    def bytes_per_row(self, dtype: np.dtype) -> float:
        return self.layout.bytes_per_row(dtype)

    def columns(self, part: Host, multiplier: Host) -> Tensor:
        """(all the hosts' rows, features): some features of A, each times its multiplier."""
        return self.layout.columns(part, self.scaling_of(part, multiplier))

    def scaling_of(self, part: Host, multiplier: Host) -> Scaling:
        return Scaling(self.centre[part], multiplier[part] / self.scale[part], False)

    def chosen(self, mask: Host) -> Host:
        """(all the hosts' rows, columns): a few columns of A."""
        runs = batches(self.hosts.count, min(self.layout.room, TEMPORARY) / self.shape[1])
        return self.hosts.gather(np.concatenate([self.take(np.r_[run])[:, mask] for run in runs]))

    def only(self, features: Host, source: Source | None = None) -> "Design":
        """Some features, scaled alike. Without a `source` that has them, they are held densely."""
        part, columns = copy.copy(self), np.r_[: self.first, features + self.first]
        part.layout = source or Source(self.layout.strip(features), self.layout.hosted())
        for name in ("mean", "variance", "spread", "blank", "scale", "centre"):
            setattr(part, name, getattr(self, name)[features])
        part.scaling = Scaling(part.centre, ~part.blank / part.scale, self.intercept)
        part.shape, part.units = (self.shape[0], len(columns)), self.units[:, columns]
        part.kept = part._narrower = None
        return part

    @property
    def occupied(self) -> "Design":
        """Without the blank features, if X is in sparse blocks.

        Their coefficients are 0, but cost as much as any, and hashed text has little else.
        """
        return self._narrower or self

    @cached_property
    def _narrower(self) -> "Design | None":
        if not self.blank.any() or not isinstance(self.layout, Compressed):
            return None
        features = np.flatnonzero(~self.blank) if not self.blank.all() else np.arange(1)
        part = self.only(features, self.layout.only(features))
        part.kept = np.isin(np.arange(self.shape[1]) - self.first, np.r_[-1, features])
        return part

    def narrowed(self, values: Host) -> Host:
        """The inverse of `lift`, for any values (..., columns)."""
        return values if self.kept is None else values.compress(self.kept, axis=-1)

    def lift(self, coords: Tensor) -> Host:
        if self.kept is None:
            return np.asarray(coords)
        whole = np.zeros((*coords.shape[:-1], len(self.kept)), coords.dtype)
        return assigned(whole, (..., self.kept), np.asarray(coords))

    def sizes(self, coords: Host) -> Host:
        return norms(coords, self.units)

    def in_user_units(self, theta: Host, blank: bool = False) -> tuple[Host, Host]:
        """The coefficients (..., n) and intercepts (...) for the caller's columns.

        A blank column's is 0, unless `blank` keeps it.
        """
        coef = theta[..., self.first :] * ((~self.blank | blank) / self.scale)
        if self.rotation:
            coef = self.rotation.turn(coef, back=True) / self.rotation.std
        return coef, theta[..., : self.first].sum(axis=-1) - coef @ self.origin

    def in_own_units(self, coef: Host, intercept: Host) -> Host:
        """The inverse of `in_user_units`."""
        level = (intercept + coef @ self.origin)[..., None]
        coef = self.rotation.turn(coef * self.rotation.std) if self.rotation else coef
        return np.concatenate([level[..., : self.first], coef * self.scale], axis=-1)


class KernelDesign(Design):
    """X is a kernel, as it is, and θ holds an amount of each row.

    Rounding may have made an eigenvalue negative by the share `slack` of the largest.
    """

    def __init__(self, source: Source, weight: Host, intercept: bool, slack: float) -> None:
        self.layout, self.hosts, self.intercept, self.slack = source, source.hosts, intercept, slack
        self.first, self.weight, m = int(intercept), weight, len(source.X)
        self.shape, self.rotation, self.blank = (m, m + self.first), None, np.zeros(m, bool)
        # As if the rows' spread in the kernel's space were shared equally by the columns.
        share = weight / weight.sum()
        size = share @ np.diagonal(source.X)
        spread = size - intercept * (share @ source.X @ share)
        self.variance = np.full(m, max(spread, EPS * abs(size), 1e-100) / m)
        self.spread, self.scale = np.sqrt(self.variance), np.ones(m)
        self.centre = self.origin = np.zeros(m)
        self.scaling, self.units = (
            Scaling(self.centre, self.scale, intercept),
            np.tile(self.widen(self.scale), (2, 1)),
        )


def _column_sums(squares: bool, block: Any, amounts: Tensor) -> list[Tensor]:
    return [block.combine(amounts), *([block.squared().combine(amounts)] if squares else [])]


def describe_non_finite(name: str, value: float, place: str) -> str:
    if np.isnan(value):
        how = ", as missing='mean' does" * (name == "X")
        return (
            f"{name} has a missing value (NaN) at {place}. Impute it{how}, or drop the row."
            + OR_NO_WEIGHT * (name == "y")
        )
    return f"{name} has an infinite value ({value}) at {place}. Replace it, or drop the row."
