"""A sparse X whose entries move to a device once, and stay as a list or fill a dense matrix."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import sparse

from jaxreg.design.dense import Scaling
from jaxreg.design.entries import Entries, listed
from jaxreg.design.layout import Layout
from jaxreg.design.sharded import Sharded
from jaxreg.design.sparse import Compressed, Sparse
from jaxreg.runtime.arrays import Host
from jaxreg.runtime.programs import compiled
from jaxreg.runtime.sizes import bucket


def _filled(shape: tuple[int, int], rows: Array, columns: Array, values: Array) -> Array:
    """The entries are added as their bits, which the zeros that fill them up leave alone."""
    bits = values.view(f"u{values.dtype.itemsize}")
    return jnp.zeros(shape, bits.dtype).at[rows, columns].add(bits).view(values.dtype)


def _chosen(dtype: np.dtype, X: Entries, rows: Array) -> Entries:
    return X.block(None, rows, dtype)


class Filled(Sparse, Sharded):
    """As a dense matrix on the devices."""

    def _moved(self, X: sparse.csr_array) -> Array:
        shape = self.span * self.devices, X.shape[1]
        entries = listed(X, bucket(X.nnz + 1024), X.shape[0])
        return self.put(compiled(_filled, shape)(*self.put(entries)), 0)


class Scattered(Compressed):
    """As `Entries`, on the first device of each host."""

    span: int

    def __init__(self, X: sparse.csr_array, layout: Layout) -> None:
        super().__init__(X, layout.on_first_device(), formed=True)
        self.span, self._placed = self.span_for(1), None

    def size(self, count: int, width: int, most: float = np.inf) -> int:
        return bucket(max(count, 1))

    def only(self, features: Host) -> "Scattered":
        return Scattered(self.X[:, features], self.in_memory())

    def placed(self, scaling: Scaling) -> Entries:
        if self._placed is None:
            X = self._entries(self.X, scaling)
            entries = listed(X, bucket(int(self.hosts.max(X.nnz)) + 1024), self.span)
            found = compiled(Entries.of, self.span)(*self.put((*entries, scaling.multipliers)))
            self._placed = self.put(found, 0)
        return self._placed

    def load(self, rows: Host, scaling: Scaling, dtype: np.dtype) -> Any:
        return compiled(_chosen, dtype)(self.placed(scaling), self.places(rows, self.span))
