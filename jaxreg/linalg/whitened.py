"""The design with its free columns made orthogonal, and the others as they are.

This is the careful route where there is no room to factorise all of X. A penalty keeps the other
columns apart, so only the free ones can be too nearly dependent for a Hessian.
"""

from functools import reduce
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import solve_triangular

from jaxreg.data.dense import DenseBlock
from jaxreg.data.design import Design
from jaxreg.data.frame import Frame
from jaxreg.data.passes import Data
from jaxreg.linalg.orthogonal import stacked
from jaxreg.runtime.arrays import EPS, F64, Host, Tensor, as_slice, assigned, matmul
from jaxreg.runtime.programs import staged


class _Block(NamedTuple):
    """A block of the design, with `own` in place of its `free` columns."""

    others: Any
    own: DenseBlock
    free: Tensor

    def predict(self, theta: Tensor) -> Tensor:
        rest = assigned(theta.copy(), (..., self.free), 0)
        return self.others.predict(rest) + self.own.predict(theta[..., self.free])

    def combine(self, amounts: Tensor) -> Tensor:
        return assigned(self.others.combine(amounts), (..., self.free), self.own.combine(amounts))

    def squared(self) -> "_Block":
        return _Block(self.others.squared(), self.own.squared(), self.free)

    def columns(self, index: Tensor) -> DenseBlock:
        picks = (self.free[:, None] == index).astype(self.own.matrix.dtype)
        rest = self.others.columns(index).matrix * (1 - picks.sum(axis=0))
        return DenseBlock(rest + matmul(self.own.matrix, picks))


def _columns(block: Any, _: None, free: Tensor) -> Tensor:
    return block.columns(free).matrix.T


class Whitened(Frame):
    """For one set of weights on the rows. The intercept, being first, stays a column of ones."""

    def __init__(self, design: Design, weight: Host, free: Host) -> None:
        self.design, self.free, hosts = design, free, design.hosts
        self.shape, self.layout, self.intercept = design.shape, design.layout, design.intercept
        data = Data(design, beside=len(free))
        columns = data.join(data.map(staged(_columns), F64, None, free)).T
        # The first matrix keeps columns that truly depend on each other from dividing by zero.
        share, least = weight / hosts.total(weight), EPS * np.eye(len(free))
        own = stacked(least, columns * np.sqrt(share)[:, None])
        triangle = reduce(stacked, hosts.collect(own))
        triangle *= np.sign(triangle.diagonal())[:, None]
        self.basis = solve_triangular(triangle, np.eye(len(free)))
        self.matrix = columns @ self.basis
        self.units, self._rounding = design.units.copy(), design.rounding
        self.units[:, free] = np.sqrt(len(free) * design.units[:, free] ** 2 @ self.basis**2)
        self._rounding[:, free] = np.linalg.norm(self.basis, axis=0)

    @property
    def rounding(self) -> Host:
        return self._rounding

    def load(self, rows: Host, dtype: np.dtype = F64) -> _Block:
        own = self.layout.put(self.matrix[as_slice(rows)].astype(dtype, copy=False), 0)
        return _Block(self.design.load(rows, dtype), DenseBlock(own), self.free)

    def bytes_per_row(self, dtype: np.dtype) -> float:
        return self.design.bytes_per_row(dtype) + len(self.free) * dtype.itemsize

    def lift(self, coords: Tensor) -> Host:
        theta = np.array(coords)
        return assigned(theta, (..., self.free), theta[..., self.free] @ self.basis.T)

    def sizes(self, coords: Host) -> Host:
        return self.design.sizes(self.lift(coords))
