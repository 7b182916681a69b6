"""A design held on the device in equal blocks of rows, for solvers that pass over it many times."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import DTypeLike

from jaxreg.data.arrays import Host, aligned, even, outer_gram, slices, tile_size
from jaxreg.data.design import Frame
from jaxreg.objective import matmul


class DenseBlock(NamedTuple):
    """Some rows of A, and the products that the solvers take with them."""

    matrix: Array  # (rows, width)

    def predict(self, theta: Array) -> Array:
        """θ (..., width) → η (..., rows)."""
        flat = theta.reshape(-1, theta.shape[-1]).astype(self.matrix.dtype)
        return matmul(flat, self.matrix.T).reshape(*theta.shape[:-1], -1)

    def combine(self, amounts: Array) -> Array:
        """(..., rows) → (..., width): the transpose of `predict`."""
        flat = amounts.reshape(-1, amounts.shape[-1])
        return matmul(flat, self.matrix).reshape(*amounts.shape[:-1], -1)

    def rough_gram(self, weight: Array) -> Array:
        """Aᵀ·diag(weight)·A in float32, for weights that are not negative."""
        return outer_gram((self.matrix * jnp.sqrt(weight)[:, None]).astype(jnp.float32).T)

    def grams(self, weights: Array) -> Array:
        """Aᵀ·diag(w)·A for every w in (..., rows), with a bounded temporary."""
        rows, width = self.matrix.shape
        flat = weights.reshape(-1, rows)
        most = max(tile_size() // 4 // self.matrix.size, 1)
        batch = max(size for size in range(1, min(most, len(flat)) + 1) if len(flat) % size == 0)
        columns = self.matrix.T

        def some(weights: Array) -> Array:
            return matmul((weights[:, None] * columns).reshape(-1, rows), self.matrix)

        grams = jax.lax.map(some, flat.reshape(-1, batch, rows))
        return grams.reshape(*weights.shape[:-1], width, width)


@partial(jax.jit, static_argnums=(0, 1))
def scan_sum(
    term: Callable[..., Any], static: Any, blocks: Any, rows: Any, theta: Array, *args: Any
) -> Any:
    """Σ term(static, block, its rows, θ, *args) over the blocks, in θ's precision."""

    def one(block: Any, rows: Any) -> Any:
        return jax.tree.map(
            lambda x: x.astype(theta.dtype), term(static, block, rows, theta, *args)
        )

    first = jax.tree.map(lambda x: x[0], (blocks, rows))
    if len(jax.tree.leaves(blocks)[0]) == 1:
        return one(*first)
    zero = jax.tree.map(jnp.zeros_like, jax.eval_shape(one, *first))
    return jax.lax.scan(
        lambda total, part: (jax.tree.map(jnp.add, total, one(*part)), None), zero, (blocks, rows)
    )[0]


@partial(jax.jit, static_argnums=(0, 1))
def _scan_rows(term: Callable[..., Any], static: Any, blocks: Any, rows: Any, *args: Any) -> Any:
    return jax.lax.map(lambda part: term(static, *part, *args), (blocks, rows))


class Blocks:
    """The one copy of X that the iterative solvers make."""

    def __init__(self, frame: Frame, dtype: DTypeLike) -> None:
        self.frame, self.dtype = frame, np.dtype(dtype)
        m, width = frame.shape
        self.size = -(-even(m, tile_size() // 1024) // 16) * 16
        parts = slices(m, self.size)
        matrix = aligned((len(parts), self.size, width), dtype)
        for block, part in zip(matrix, parts, strict=True):
            block[:] = frame.take(np.arange(part.start, part.stop), self.size)
        self.count, self.blocks = len(parts), DenseBlock(jax.device_put(matrix))

    def put(self, values: Host) -> Array:
        """Lay out (..., rows) as (blocks, ..., rows of a block), with zeros for the padding."""
        out = aligned((self.count, *values.shape[:-1], self.size), self.dtype)
        out[-1] = 0
        for block, part in zip(out, slices(values.shape[-1], self.size), strict=True):
            block[..., : part.stop - part.start] = values[..., part]
        return jax.device_put(out)

    def total(
        self, term: Callable[..., Any], static: Any, rows: Any, theta: Any, *args: Any
    ) -> Any:
        """One pass over the data: see `scan_sum`. `rows` holds arrays from `put`."""
        return scan_sum(term, static, self.blocks, rows, theta, *args)

    def each(self, term: Callable[..., Any], static: Any, rows: Any, *args: Any) -> Any:
        """One pass in which `term` gives vectors with a value for every row."""
        found = _scan_rows(term, static, self.blocks, rows, *args)
        return jax.tree.map(lambda x: np.ravel(x)[: self.frame.shape[0]], found)
