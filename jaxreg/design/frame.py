"""The rows of X in some coordinates: the design's own, or the axes of a Gram matrix or kernel."""

from functools import cached_property
from typing import Any

import numpy as np

from jaxreg.design.dense import DenseBlock
from jaxreg.design.layout import Layout
from jaxreg.design.scan import Placed
from jaxreg.runtime.arrays import F64, Host, Tensor, matmul, on_host
from jaxreg.runtime.sizes import batches, in_cache


class Frame:
    """With an intercept, the first coordinate is a column of ones. The others are about as large.

    `tol` holds in two norms: that of the caller's coefficients, and that of the z-scores'.
    """

    shape: tuple[int, int]  # with the rows of all the hosts
    layout: Layout
    intercept: bool
    # (2, width): each norm of the coefficients is at most that of `units` · coordinates.
    units: Host

    def load(self, rows: Host, dtype: np.dtype = F64) -> Any:
        """The rows of one of the layout's parts, as a block."""
        raise NotImplementedError

    @property
    def span(self) -> int | None:
        """The rows that each device holds, if they stay there."""
        return None

    def placed(self, dtype: np.dtype) -> Any:
        """Those rows, for a program to make blocks of in this precision."""
        raise NotImplementedError

    def take(self, index: Host) -> Host:
        """(rows, width): any of this process's rows, on the host."""
        raise NotImplementedError

    def lift(self, coords: Tensor) -> Host:
        """Coefficients (..., width) in the coordinates of the `Design`."""
        raise NotImplementedError

    def sizes(self, coords: Host) -> Host:
        """(..., 2): what each norm of the coefficients (..., classes, width) is at least."""
        raise NotImplementedError

    @property
    def rounding(self) -> Host:
        """(2, width): each column's rounding error in X·Θ and in Xᵀ·R, over the machine's."""
        return np.ones((2, self.shape[1]))

    def bytes_per_row(self, dtype: np.dtype) -> float:
        """Of a block."""
        return self.shape[1] * dtype.itemsize


class Explicit(Frame):
    """One whose rows have been worked out in full, and come from `take`."""

    def load(self, rows: Host, dtype: np.dtype = F64) -> DenseBlock:
        return DenseBlock(self.layout.put(self.take(rows).astype(dtype, copy=False), 0))

    @property
    def span(self) -> int | None:
        return self.layout.span_for(self.shape[1]) if self.layout.joint else None

    def placed(self, dtype: np.dtype) -> Placed:
        return self._placed

    @cached_property
    def _placed(self) -> Placed:
        assert self.span
        return Placed(self.layout.spread(self.take(np.arange(self.layout.hosts.count)), self.span))


def norms(theta: Tensor, units: Tensor) -> Tensor:
    """(..., classes, width) → (..., norms), for the weights `units` (norms, width)."""
    return root_sums(theta, units * units)


def root_sums(theta: Tensor, weights: Tensor) -> Tensor:
    """√Σ weights·θ² for each row of `weights`. The host takes what fits the cache at a time."""
    if on_host(theta) and theta.ndim > 2 and 1 < len(theta) > (most := in_cache(theta[0].size)):
        return np.concatenate([root_sums(theta[x], weights) for x in batches(len(theta), most)])
    squares = theta[..., 0, :] ** 2 if theta.shape[-2] == 1 else (theta * theta).sum(axis=-2)
    return matmul(squares, weights.T) ** 0.5
