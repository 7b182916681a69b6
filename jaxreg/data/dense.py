"""A block of dense rows on the device."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreg.data.arrays import Host, outer_gram, tile_size, triangle_places
from jaxreg.objective import matmul


class Scaling(NamedTuple):
    """Turns rows of X into rows of A = [1, (X − centre) · inverse]."""

    centre: Host
    inverse: Host
    intercept: bool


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

    def diagonal(self, weights: Array) -> Array:
        """(..., rows) → (..., width): the diagonal of Aᵀ·diag(w)·A."""
        return DenseBlock(self.matrix**2).combine(weights)

    def rough_gram(self, weight: Array) -> Array:
        """Aᵀ·diag(weight)·A in float32, for weights that are not negative."""
        return outer_gram((self.matrix * jnp.sqrt(weight)[:, None]).astype(jnp.float32).T)

    def grams(self, weights: Array) -> Array:
        """Aᵀ·diag(w)·A for every w in (..., rows), with a bounded temporary."""
        rows, width = self.matrix.shape
        flat = weights.reshape(-1, rows)
        columns = self.matrix.T
        if width <= 2 * len(flat) and rows * width**2 <= tile_size():
            # With many weights, one product with every pair of columns is twice as fast.
            i, j = np.tril_indices(width)
            grams = matmul(flat, (columns[i] * columns[j]).T)[:, triangle_places(width)]
            return grams.reshape(*weights.shape[:-1], width, width)
        most = max(tile_size() // 4 // self.matrix.size, 1)
        batch = max(size for size in range(1, min(most, len(flat)) + 1) if len(flat) % size == 0)

        def some(weights: Array) -> Array:
            return matmul((weights[:, None] * columns).reshape(-1, rows), self.matrix)

        grams = jax.lax.map(some, flat.reshape(-1, batch, rows))
        return grams.reshape(*weights.shape[:-1], width, width)


def dense_block(raw: Array, scaling: Scaling, dtype: np.dtype) -> DenseBlock:
    return DenseBlock(_scaled(raw, *scaling, dtype))


@partial(jax.jit, static_argnums=(3, 4))
def _scaled(raw: Array, centre: Array, inverse: Array, intercept: bool, dtype: np.dtype) -> Array:
    scaled = ((raw - centre) * inverse).astype(dtype)
    return jnp.pad(scaled, ((0, 0), (int(intercept), 0)), constant_values=1)
