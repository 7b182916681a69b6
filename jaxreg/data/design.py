"""The design matrix in the solvers' coordinates: A = [1, (X − centre) / scale]."""

from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import jax
import numpy as np
from numpy.typing import DTypeLike

from jaxreg.data.arrays import Host, aligned, bucket, even, slices, tile_size
from jaxreg.data.dense import Scaling
from jaxreg.data.layout import Layout
from jaxreg.data.sources import PIECE, Source


class Frame(Protocol):
    """Rows in some coordinates. With an intercept, the first coordinate is a column of ones."""

    @property
    def shape(self) -> tuple[int, int]: ...

    @property
    def units(self) -> Host:
        """(norms, width): the weights of the norms in which `tol` is measured."""

    @property
    def rounding(self) -> Host:
        """(width,): each column's rounding error, in multiples of the machine's."""

    def take(self, index: Host, size: int) -> Any:
        """(size, width): these rows in float64, then rows that the caller must give no weight."""

    @property
    def layout(self) -> Layout: ...

    def load(self, rows: Host, dtype: DTypeLike = np.float64) -> Any:
        """One of the layout's parts, as a block on the devices. It is much faster than `take`."""

    def lift(self, coords: Any) -> Any:
        """Coefficients (..., width) in the coordinates of the `Design`."""


def row_blocks(index: Host, width: int) -> Iterator[tuple[Host, int]]:
    """Cut row numbers into blocks of one padded size."""
    size = bucket(even(len(index), max(tile_size() // width, min(1024, 8 * tile_size() // width))))
    return ((index[part], size) for part in slices(len(index), size))


_add_combined = jax.jit(lambda total, block, amounts: total + block.combine(amounts))


class Design:
    """X, read by blocks and never changed.

    Centring keeps a large mean from cancelling digits, and scaling keeps float32 in range. Neither
    changes the model: the penalty is rescaled to match. The scales are powers of two and the
    centres have few digits, so that most data is transformed without rounding.
    """

    def __init__(
        self, source: Source, weight: Host, intercept: bool, names: Sequence[Any] | None
    ) -> None:
        self.layout, self.intercept = source, intercept
        self.first = int(intercept)  # The column of A that holds X's first.
        self.shape = (source.shape[0], source.shape[1] + self.first)
        mean, self.variance = self.moments(weight)
        spread = np.sqrt(self.variance) if intercept else np.hypot(np.sqrt(self.variance), mean)
        self._check(mean, spread, names)
        self.spread = spread
        self.blank = spread == 0  # These columns of A are zero wherever a row has weight.
        self.scale = np.exp2(np.round(np.log2(np.where(self.blank, 1, spread))))
        grid = self.scale / 1024
        self.centre = np.where(self.blank, mean, np.round(mean / grid) * grid) * intercept
        self.scaling = Scaling(self.centre, 1 / self.scale, intercept)
        self.rounding = np.ones(self.shape[1])
        norms = (1 / self.scale * ~self.blank, np.sqrt(self.variance) / self.scale)
        self.units = np.stack(
            [*(self.widen(norm / (norm.max() or 1)) for norm in norms), self.rounding]
        )

    def widen(self, values: Host) -> Host:
        """Put a 0 for the intercept before one value per feature."""
        return np.concatenate([np.zeros(self.first), values])

    def moments(self, weight: Host) -> tuple[Host, Host]:
        """Each column's weighted mean and variance. A constant's variance is exactly zero."""
        with np.errstate(all="ignore"):
            return self.layout.summary(weight / weight.sum())[1:]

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
        raise ValueError(f"X's {name} varies on a scale beyond 1e±100. Rescale it.")

    def take(self, index: Host, size: int) -> Host:
        out, raw = aligned((size, self.shape[1])), self.layout.read(index)
        out[: len(index), : self.first], out[len(index) :] = 1, 0
        for rows in slices(len(index), max(PIECE // self.shape[1], 1)):
            np.multiply(raw[rows] - self.centre, self.scaling.inverse, out=out[rows, self.first :])
        return out

    def load(self, rows: Host, dtype: DTypeLike = np.float64) -> Any:
        return self.layout.load(rows, self.scaling, np.dtype(dtype))

    def columns(self, part: slice, size: int, multiplier: Host) -> Host:
        """(rows, size): some features of A, each times its multiplier, then columns of zeros."""
        out, raw = aligned((self.shape[0], size)), self.layout.strip(part)
        count, multiplier = raw.shape[1], multiplier[part] / self.scale[part]
        out[:, count:] = 0
        for rows in slices(len(out), max(PIECE // size, 1)):
            np.multiply(raw[rows] - self.centre[part], multiplier, out=out[rows, :count])
        return out

    def combine(self, amounts: Host) -> Host:
        """amounts (k, rows) @ A."""
        (m, width), layout = self.shape, self.layout
        size = layout.size(m, width + len(amounts), max(tile_size() // width, len(amounts)))
        total = np.zeros((len(amounts), width))
        for part in layout.parts(np.arange(m), size):
            block, some = self.load(part.rows), layout.put(part.masked(amounts[:, part.rows]), 1)
            total = _add_combined(jax.block_until_ready(total), block, some)
        return np.asarray(layout.add_up(total))

    def lift(self, coords: Any) -> Any:
        return coords

    def in_user_units(self, theta: Host) -> tuple[Host, Host]:
        """The coefficients (..., n) and intercepts (...) for the caller's columns."""
        coef = theta[..., self.first :] * (~self.blank / self.scale)
        return coef, theta[..., : self.first].sum(axis=-1) - coef @ self.centre

    def in_own_units(self, coef: Host, intercept: Host) -> Host:
        """The inverse of `in_user_units`."""
        level = (intercept + coef @ self.centre)[..., None]
        return np.concatenate([level[..., : self.first], coef * self.scale], axis=-1)


def describe_non_finite(name: str, value: float, place: str) -> str:
    if np.isnan(value):
        return f"{name} has a missing value (NaN) at {place}. Impute it, or drop the row."
    return f"{name} has an infinite value ({value}) at {place}. Replace it, or drop the row."
