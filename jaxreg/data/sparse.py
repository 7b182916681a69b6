"""A SciPy sparse X. It is made dense a block at a time, or never."""

from functools import cached_property

import jax
import numpy as np
from jax import Array
from scipy import sparse

from jaxreg.data.arrays import Host, aligned
from jaxreg.data.dense import Scaling
from jaxreg.data.layout import Layout, Part
from jaxreg.data.sources import Source, Summary
from jaxreg.data.strips import Strips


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

    They run in SciPy, so they cannot be traced. On a CPU that is several times faster than XLA's
    gather and scatter, and a finished lane costs nothing.
    """

    def __init__(self, X: sparse.csr_array, scaling: Scaling) -> None:
        centre, inverse, intercept = scaling
        # Implicit centring would cancel where the mean is large. Such a column is hardly sparse.
        large = np.abs(centre) * inverse >= 1
        X = X - sparse.csr_array(np.ones((X.shape[0], 1))) @ sparse.csr_array(centre[None] * large)
        # What every row of A has besides its stored entries.
        self.common = np.concatenate([np.ones(int(intercept)), -centre * inverse * ~large])
        arrays = X.data * inverse[X.indices], X.indices + int(intercept), X.indptr
        self.strips = Strips(sparse.csr_array(arrays, (X.shape[0], len(self.common))))

    @np.errstate(all="ignore")
    def predict(self, theta: Array) -> Array:
        flat = np.asarray(theta).reshape(-1, theta.shape[-1])
        level = np.einsum("lj,j->l", flat, self.common.astype(flat.dtype))
        eta = self.strips.times(
            flat, transposed=False, outer=(level, np.ones(self.strips.shape[0]))
        )
        return jax.device_put(eta.reshape(*theta.shape[:-1], -1))

    @np.errstate(all="ignore")
    def combine(self, amounts: Array, power: int = 1) -> Host:
        flat = np.asarray(amounts).reshape(-1, amounts.shape[-1])
        found = self.strips.times(flat, True, (flat.sum(axis=1), self.common**power), power)
        return found.reshape(*amounts.shape[:-1], -1)

    def diagonal(self, weights: Array) -> Host:
        """To within a small factor: the cross term of the centring is left out."""
        return self.combine(weights, power=2)
