"""The design matrix in the solvers' coordinates: A = [1, (X − centre) / scale]."""

from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import DTypeLike

from jaxreg.data.arrays import Host, aligned, bucket, even, padded, product, slices, tile_size

# Host arithmetic goes by pieces of this many numbers, which stay in the cache between operations.
PIECE = 1 << 16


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

    def lift(self, coords: Any) -> Any:
        """Coefficients (..., width) in the coordinates of the `Design`."""


def row_blocks(index: Host, width: int) -> Iterator[tuple[Host, int]]:
    """Cut row numbers into blocks of one padded size."""
    size = bucket(even(len(index), max(tile_size() // width, 1024)))
    return ((index[part], size) for part in slices(len(index), size))


class Design:
    """X, read by blocks and never changed.

    Centring keeps a large mean from cancelling digits, and scaling keeps float32 in range. Neither
    changes the model: the penalty is rescaled to match. The scales are powers of two and the
    centres have few digits, so that most data is transformed without rounding.
    """

    def __init__(self, X: Any, weight: Host, intercept: bool, names: Sequence[Any] | None) -> None:
        self.X, self.intercept = X, intercept
        self.first = int(intercept)  # The column of A that holds X's first.
        self.shape = (X.shape[0], X.shape[1] + self.first)
        mean, self.variance = self.moments(weight)
        spread = np.sqrt(self.variance) if intercept else np.hypot(np.sqrt(self.variance), mean)
        self._check(mean, spread, names)
        self.spread = spread
        self.blank = spread == 0  # These columns of A are zero wherever a row has weight.
        self.scale = np.exp2(np.round(np.log2(np.where(self.blank, 1, spread))))
        grid = self.scale / 1024
        self.centre = np.where(self.blank, mean, np.round(mean / grid) * grid) * intercept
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
        m, n = self.X.shape
        shift = np.asarray(self.X[int(weight.argmax())], np.float64)
        share = weight / weight.sum()
        total, squares = np.zeros(n), np.zeros(n)
        with np.errstate(all="ignore"):
            for rows in slices(m, max(PIECE // n, 8)):
                moved = self.X[rows] - shift
                total += share[rows] @ moved
                squares += share[rows] @ np.square(moved, out=moved)
            # A spread too small to square is not a constant: keep it, for `_check` to refuse.
            return shift + total, np.maximum(squares - total**2, (total != 0) * 1e-300)

    def _check(self, mean: Host, spread: Host, names: Sequence[Any] | None) -> None:
        extreme = (spread > 1e100) | ((spread < 1e-100) & (spread > 0))
        bad = np.flatnonzero(~np.isfinite(mean + spread) | extreme)
        if not len(bad):
            return
        column = int(bad[0])
        name = f"column {column if names is None else repr(names[column])}"
        values = self.X[:, column]
        for row in np.flatnonzero(~np.isfinite(values))[:1]:
            raise ValueError(describe_non_finite("X", values[row], f"row {row}, {name}"))
        raise ValueError(f"X's {name} varies on a scale beyond 1e±100. Rescale it.")

    def take(self, index: Host, size: int, dtype: DTypeLike = np.float64) -> Host:
        out = aligned((size, self.shape[1]), dtype)
        out[len(index) :] = 0
        self.fill(out, index)
        return out

    def fill(self, out: Host, index: Host) -> None:
        """Write these rows of A to the top of `out`."""
        out[: len(index), : self.first] = 1
        inverse = 1 / self.scale
        for part in slices(len(index), max(PIECE // self.shape[1], 1)):
            rows = np.asarray(self.X[index[part]], np.float64)
            rows -= self.centre
            np.multiply(rows, inverse, out=out[part, self.first :])

    def columns(self, part: slice, size: int, multiplier: Host) -> Host:
        """(rows, size): some features of A, each times its multiplier, then columns of zeros."""
        out, count = aligned((self.shape[0], size)), part.stop - part.start
        out[:, count:] = 0
        multiplier = multiplier[part] / self.scale[part]
        for rows in slices(len(out), max(PIECE // size, 1)):
            np.multiply(self.X[rows, part] - self.centre[part], multiplier, out=out[rows, :count])
        return out

    def combine(self, amounts: Host) -> Host:
        """amounts (k, rows) @ A."""
        blocks = row_blocks(np.arange(self.shape[0]), self.shape[1] + len(amounts))
        parts = (
            product(padded(amounts.T[rows], size).T, self.take(rows, size)) for rows, size in blocks
        )
        return sum(map(np.asarray, parts), np.zeros(()))

    def lift(self, coords: Any) -> Any:
        return coords

    def in_user_units(self, theta: Host) -> tuple[Host, Host]:
        """The coefficients (..., n) and intercepts (...) for the caller's columns."""
        coef = theta[..., self.first :] * (~self.blank / self.scale)
        return coef, theta[..., : self.first].sum(axis=-1) - coef @ self.centre


def describe_non_finite(name: str, value: float, place: str) -> str:
    if np.isnan(value):
        return f"{name} has a missing value (NaN) at {place}. Impute it, or drop the row."
    return f"{name} has an infinite value ({value}) at {place}. Replace it, or drop the row."
