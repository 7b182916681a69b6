"""Sparse rows on a device, as lists of their entries.

Each product has a list of its own, sorted by where the entries add up. A GPU's scatter-add is then
one sweep through its result.
"""

import math
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreg.design.dense import DenseBlock, widened
from jaxreg.design.layout import along
from jaxreg.runtime.arrays import Host

# A product takes so many entries × vectors at a time, which bounds its temporary.
CHUNK = 1 << 24


class Listed(NamedTuple):
    """Each entry adds its multiple of a vector's `source` to its `target`, which rises."""

    target: Array
    source: Array
    values: Array

    def times(self, vectors: Array, size: int) -> Array:
        """(count, sources) → (count, size)."""
        chunk = math.gcd(len(self.values), 1 << (CHUNK // len(vectors)).bit_length())

        def add(total: Array, part: Listed) -> tuple[Array, None]:
            terms = part.values[:, None] * vectors.T[part.source]
            return total.at[part.target].add(terms, indices_are_sorted=True), None

        parts = jax.tree.map(lambda x: x.reshape(-1, chunk), self)
        return jax.lax.scan(add, jnp.zeros((size, len(vectors)), vectors.dtype), parts)[0].T


def listed(X: Any, size: int, rows: int) -> list[Host]:
    """A SciPy array's rows, columns and values, filled up with zeros to this size.

    The zeros are spread over so many rows and all the columns, since a GPU adds to one place in
    turn.
    """
    X, spare = X.tocoo(copy=False), np.arange(size - X.nnz, dtype=X.indices.dtype)
    filling = spare % rows, spare % X.shape[1], np.zeros(len(spare), X.dtype)
    return [np.concatenate(pair) for pair in zip((*X.coords, X.data), filling, strict=True)]


@jax.tree_util.register_dataclass
@dataclass
class Entries:
    """The products of a `DenseBlock`, for all of X's rows or the `chosen` ones."""

    by_row: Listed
    by_column: Listed
    chosen: Any
    shape: tuple[int, int] = field(metadata={"static": True})  # of X on one device

    @staticmethod
    def of(count: int, rows: Array, columns: Array, values: Array, inverse: Array) -> "Entries":
        """From `listed`, with each column times its `inverse`."""
        values = widened(values, inverse.dtype) * inverse[columns]
        orders = (rows, columns, values), (columns, rows, values)
        by_row, by_column = (Listed(*jax.lax.sort(x, is_stable=True)) for x in orders)
        return Entries(by_row, by_column, None, (count, len(inverse)))

    def _with_values(self, function: Any) -> "Entries":
        by_row, by_column = (
            x._replace(values=function(x.values)) for x in (self.by_row, self.by_column)
        )
        return replace(self, by_row=by_row, by_column=by_column)

    # As `Placed` has them. All the rows are one block.

    @property
    def count(self) -> int:
        return self.shape[0]

    def most_rows(self, dtype: Any, room: float, beside: int) -> float:
        return np.inf

    def specs(self) -> "Entries":
        return jax.tree.map(lambda _: along(0), self)

    def block(self, take: Any, places: Any, dtype: Any) -> "Entries":
        return replace(self._with_values(lambda x: x.astype(dtype)), chosen=places)

    # As `DenseBlock` has them.

    def predict(self, theta: Array) -> Array:
        flat = theta.reshape(-1, theta.shape[-1]).astype(self.by_row.values.dtype)
        eta = self.by_row.times(flat, self.count)
        eta = eta if self.chosen is None else eta[:, self.chosen]
        return eta.reshape(*theta.shape[:-1], eta.shape[1])

    def combine(self, amounts: Array) -> Array:
        flat = amounts.reshape(-1, amounts.shape[-1]).astype(self.by_row.values.dtype)
        if self.chosen is not None:
            flat = jnp.zeros((len(flat), self.count), flat.dtype).at[:, self.chosen].add(flat)
        return self.by_column.times(flat, self.shape[1]).reshape(*amounts.shape[:-1], -1)

    def dense(self) -> DenseBlock:
        return self.columns(jnp.arange(self.shape[1]))

    def grams(self, weights: Array) -> Array:
        return self.dense().grams(weights)

    def squared(self) -> "Entries":
        return self._with_values(jnp.square)

    def columns(self, index: Array) -> DenseBlock:
        (rows, columns, values), count = self.by_row, len(index)
        place = jnp.full(self.shape[1], count).at[index].set(jnp.arange(count))
        matrix = jnp.zeros((self.count, count), values.dtype)
        matrix = matrix.at[rows, place[columns]].add(values, mode="drop") if count else matrix
        return DenseBlock(matrix if self.chosen is None else matrix[self.chosen])
