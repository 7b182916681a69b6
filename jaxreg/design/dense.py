"""A block of dense rows, on the host or on the devices."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.runtime.arrays import (
    F32,
    F64,
    Host,
    Tensor,
    as_slice,
    matmul,
    namespace,
    on_host,
    turned,
)
from jaxreg.runtime.sizes import CACHED, batches, in_cache, slices


class Scaling(NamedTuple):
    """Turns rows of X into rows of A = [1, (X − centre) · inverse]."""

    centre: Tensor
    inverse: Tensor
    intercept: bool

    @staticmethod
    def of(mean: Tensor, size: Tensor, intercept: bool) -> "Scaling":
        """For columns of this size about this mean. A constant has a size of 0, and becomes 0.

        The scales are powers of two and the centres have few digits, so that most data is
        transformed without rounding.
        """
        xp = namespace(mean, size)
        power = xp.round(xp.log2(xp.where(size > 0, size, 1))).astype(int)
        scale = xp.ldexp(xp.ones_like(size), power)
        centre = xp.where(size > 0, xp.round(mean / scale * 1024) * (scale / 1024), mean)
        return Scaling(centre, 1 / scale, intercept)

    @property
    def multipliers(self) -> Host:
        """Of A's columns."""
        return np.concatenate([np.ones(int(self.intercept)), self.inverse])


class DenseBlock(NamedTuple):
    """Some rows of A, and the products that the solvers take with them."""

    matrix: Tensor  # (rows, width)

    def predict(self, theta: Tensor) -> Tensor:
        """θ (..., width) → η (..., rows)."""
        return turned(theta.astype(self.matrix.dtype, copy=False), self.matrix.T)

    def combine(self, amounts: Tensor) -> Tensor:
        """(..., rows) → (..., width): the transpose of `predict`."""
        return turned(amounts.astype(self.matrix.dtype, copy=False), self.matrix)

    def gram(self, weight: Tensor) -> Tensor:
        """Aᵀ·diag(weight)·A, for weights that are not negative. On the host, a 0 costs nothing."""
        matrix = self.matrix
        if not on_host(matrix, weight):
            return outer(matrix.T * jnp.sqrt(weight).astype(matrix.dtype))
        rows = as_slice(np.flatnonzero(weight))
        root = np.sqrt(weight[rows], dtype=matrix.dtype)[:, None]
        return outer((matrix[rows] if (root == 1).all() else matrix[rows] * root).T)

    def grams(self, weights: Tensor) -> Tensor:
        """For each of some weights (..., rows). Those of a small block share one call."""
        if not on_host(self.matrix, weights) or self.matrix.size > CACHED // 4:
            return grams(self, weights)
        roots, columns = np.sqrt(weights, dtype=self.matrix.dtype), self.matrix.T.copy()
        roots = roots.reshape(-1, 1, len(self.matrix))
        parts = [outer(columns * roots[x]) for x in batches(len(roots), in_cache(columns.size))]
        return np.concatenate(parts).reshape(*weights.shape[:-1], *parts[0].shape[1:])

    def dense(self) -> "DenseBlock":
        return self

    def part(self, rows: slice) -> "DenseBlock":
        return DenseBlock(self.matrix[rows])

    def squared(self) -> "DenseBlock":
        return DenseBlock(self.matrix**2)

    def columns(self, index: Tensor) -> "DenseBlock":
        return DenseBlock(self.matrix[:, as_slice(index) if on_host(index) else index])


def grams(block: Any, weights: Tensor) -> Tensor:
    """(..., width, width): a block's `gram` for each of the weights (..., rows), one at a time."""
    flat = weights.reshape(-1, weights.shape[-1])
    if not on_host(weights):
        found = jax.lax.map(block.gram, flat)
    elif len(flat) == 1:
        found = block.gram(flat[0])[None]
    else:
        found = np.stack(list(map(block.gram, flat)))
    return found.reshape(*weights.shape[:-1], *found.shape[1:])


def outer(a: Tensor) -> Tensor:
    """a·aᵀ. NumPy uses the symmetry. XLA does not, so there a large product goes tile by tile.

    Mirroring a triangle with `where` would be simpler, but takes XLA's CPU backend many seconds to
    compile, and can overflow its stack.
    """
    count = min(len(a) // 96, 4)
    if count < 2 or on_host(a):
        return matmul(a, a.mT)
    strips = [a[part] for part in slices(len(a), 16 * math.ceil(len(a) / count / 16))]
    lower = [[matmul(row, other.T) for other in strips[: i + 1]] for i, row in enumerate(strips)]
    return jnp.block(
        [[*row, *(below[i].T for below in lower[i + 1 :])] for i, row in enumerate(lower)]
    )


def scaled(X: Host, rows: Host, scaling: Scaling, dtype: np.dtype) -> Host:
    """These rows of A. A run of rows keeps X's memory order, since transposing is slow."""
    (centre, inverse, intercept), index, n = scaling, as_slice(rows), X.shape[1]
    by_columns = isinstance(index, slice) and abs(X.strides[0]) < abs(X.strides[1])
    out = np.empty((len(rows), intercept + n), dtype, "F" if by_columns else "C")
    out[:, : int(intercept)], features = 1, out[:, int(intercept) :]
    if by_columns:
        for some in slices(n, in_cache(len(rows))):
            np.multiply(X[index, some] - centre[some], inverse[some], out=features[:, some])
    else:
        for some in slices(len(rows), in_cache(n)):
            raw = X[index][some] if isinstance(index, slice) else X[index[some]]
            np.multiply(raw - centre, inverse, out=features[some])
    return out


def widened(raw: Tensor, dtype: Any) -> Tensor:
    """A cast in a trace that keeps float32's subnormals, which XLA's CPU would take for 0."""
    if (raw.dtype, dtype) != (F32, F64):
        return raw.astype(dtype)
    bits, limits = jax.lax.bitcast_convert_type(raw, jnp.int32), np.finfo(F32)
    size = bits & (2**31 - 1)
    tiny = jnp.where(bits < 0, -size, size) * np.float64(limits.smallest_subnormal)
    return jnp.where(size < 2**limits.nmant, tiny, raw.astype(F64))


def scaled_rows(
    intercept: bool, dtype: Any, raw: Tensor, centre: Tensor, inverse: Tensor
) -> Tensor:
    """The same in a trace."""
    features = ((widened(raw, centre.dtype) - centre[None]) * inverse[None]).astype(dtype)
    return jnp.pad(features, ((0, 0), (int(intercept), 0)), constant_values=1)
