"""A SciPy sparse X. It is made dense a block at a time, or never."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any

import jax
import numpy as np
from jax import Array
from scipy import sparse

from jaxreg.data.arrays import Host, aligned
from jaxreg.data.dense import Scaling
from jaxreg.data.layout import Layout, Part
from jaxreg.data.sources import Source, Summary


class Sparse(Source):
    """Takes the same routes as dense data, where a Gram matrix or kernel is affordable."""

    def __init__(self, X: sparse.csr_array, layout: Layout) -> None:
        if not X.has_canonical_format:
            X = X.copy()
            X.sum_duplicates()
        super().__init__(X, layout)

    def summary(self, weight: Host) -> Summary:
        X, n = self.X, self.shape[1]
        shift = self.read(weight.argmax(0, keepdims=True))[0].astype(np.float64)
        by_entry, moved = np.repeat(weight, np.diff(X.indptr)), X.data - shift[X.indices]
        # The weight of a column's zeros, which must be exactly none where it has none.
        full = np.bincount(X.indices, by_entry > 0, n) == np.count_nonzero(weight)
        zeros = np.where(full, 0, weight.sum() - np.bincount(X.indices, by_entry, n))
        total = np.bincount(X.indices, by_entry * moved, n) - zeros * shift
        squares = np.bincount(X.indices, by_entry * moved**2, n) + zeros * shift**2
        return Summary.about(shift, weight.sum(), total, squares)

    def read(self, index: Host) -> Host:
        out = aligned((len(index), self.shape[1]), self.dtype)
        return self.X[index].astype(self.dtype).toarray(out=out)

    @cached_property
    def _by_column(self) -> sparse.csc_array:
        return self.X.tocsc()

    def strip(self, columns: slice) -> Host:
        return self._by_column[:, columns].toarray("C")


class Compressed(Sparse):
    """One sparse block of all the rows, whichever of them count."""

    _block: "SparseBlock | None" = None

    def size(self, count: int, width: int, most: float) -> int:
        return self.shape[0]

    def parts(self, index: Host, size: int) -> list[Part]:
        return [Part(np.arange(size), np.bincount(index, minlength=size) > 0)]

    def load(self, rows: Host, scaling: Scaling, dtype: np.dtype) -> "SparseBlock":
        self._block = self._block or SparseBlock(self.X, scaling)
        return self._block


class SparseBlock:
    """The products of a `DenseBlock`, with the centring left implicit.

    They run in SciPy, a lane per thread, so they cannot be traced. On a CPU that is several times
    faster than XLA's gather and scatter, and a finished lane costs nothing.
    """

    def __init__(self, X: sparse.csr_array, scaling: Scaling) -> None:
        centre, inverse, intercept = scaling
        # Implicit centring would cancel where the mean is large. Such a column is hardly sparse.
        large = np.abs(centre) * inverse >= 1
        X = X - sparse.csr_array(np.ones((X.shape[0], 1))) @ sparse.csr_array(centre[None] * large)
        # The busiest columns go side by side, where they stay in the cache.
        counts = np.bincount(X.indices, minlength=X.shape[1])
        order = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
        X.data *= inverse[X.indices]
        self.matrix, self.places = X[:, order], order + intercept
        if len(order) > X.shape[0]:  # Both products then jump about in the shorter vector.
            self.matrix = self.matrix.tocsc()
        self.matrix.sort_indices()
        # What every row of A has besides its stored entries.
        self.common = np.concatenate([np.ones(int(intercept)), -centre * inverse * ~large])
        self.threads = ThreadPoolExecutor(os.cpu_count())
        self._copies: dict[Any, tuple[Any, Host]] = {}

    def _factors(self, dtype: np.dtype, power: int = 1) -> tuple[Any, Host]:
        if (dtype, power) not in self._copies:
            X = self.matrix
            arrays = (X.data**power).astype(dtype), X.indices, X.indptr
            self._copies[dtype, power] = (
                type(X)(arrays, X.shape),
                (self.common**power).astype(dtype),
            )
        return self._copies[dtype, power]

    def _lanes(self, product: Callable[[Host, Host], None], vectors: Any, size: int) -> Host:
        flat = np.asarray(vectors).reshape(-1, vectors.shape[-1])
        out = aligned((len(flat), size), flat.dtype)

        def one(vector: Host, into: Host) -> None:
            with np.errstate(all="ignore"):
                product(vector, into) if vector[0] or vector.any() else into.fill(0)

        list(self.threads.map(one, flat, out))
        return out.reshape(*vectors.shape[:-1], size)

    def predict(self, theta: Array) -> Array:
        X, common = self._factors(theta.dtype)

        def product(vector: Host, out: Host) -> None:
            np.add(X @ vector[self.places], np.einsum("j,j", vector, common), out=out)

        return jax.device_put(self._lanes(product, theta, X.shape[0]))

    def combine(self, amounts: Array, power: int = 1) -> Host:
        X, common = self._factors(amounts.dtype, power)

        def product(vector: Host, out: Host) -> None:
            np.multiply(common, vector.sum(), out=out)
            np.add.at(out, self.places, X.T @ vector)

        return self._lanes(product, amounts, len(common))

    def diagonal(self, weights: Array) -> Host:
        """To within a small factor: the cross term of the centring is left out."""
        return self.combine(weights, power=2)
