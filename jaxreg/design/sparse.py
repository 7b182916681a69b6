"""A SciPy sparse X. Its blocks are sparse, unless dense ones are faster."""

from functools import cached_property, reduce
from typing import Any

import numpy as np
from scipy import sparse

from jaxreg.design.columns import Summary
from jaxreg.design.dense import DenseBlock, Scaling, grams
from jaxreg.design.layout import Layout
from jaxreg.design.sources import Source
from jaxreg.runtime.arrays import Host, as_slice
from jaxreg.runtime.sizes import CACHED, TEMPORARY, batches, even, in_cache, slices

# A product takes between so many vectors at once. With fewer, it is quicker to take each alone.
FEWEST, MOST = 4, 24
# A block has about so many rows, so that a pass's temporaries stay in the cache.
PASS_ROWS = 1 << 15


class Sparse(Source):
    """In dense blocks."""

    def __init__(self, X: sparse.csr_array, layout: Layout) -> None:
        if not X.has_canonical_format:
            X = X.copy()
            X.sum_duplicates()
        super().__init__(X, layout)

    def summary(self, weight: Host) -> Summary:
        most = max(min(self.room, TEMPORARY), self.shape[1]) * len(weight) / max(self.X.nnz, 1)
        runs = batches(len(weight), most)
        return reduce(Summary.merge, (self._summary(rows, weight[rows]) for rows in runs))

    def _summary(self, rows: slice, weight: Host) -> Summary:
        X, n = self.X if len(weight) == self.shape[0] else self.X[rows], self.shape[1]
        shift = self.read(rows.start + weight.argmax(0, keepdims=True))[0].astype(np.float64)
        by_entry, moved = np.repeat(weight, np.diff(X.indptr)), X.data - shift[X.indices]
        # The weight of a column's zeros, which must be exactly none where it has none.
        full = np.bincount(X.indices, by_entry > 0, n) == np.count_nonzero(weight)
        zeros = np.where(full, 0, weight.sum() - np.bincount(X.indices, by_entry, n))
        total = np.bincount(X.indices, by_entry * moved, n) - zeros * shift
        squares = np.bincount(X.indices, by_entry * moved**2, n) + zeros * shift**2
        return Summary.about(shift, weight.sum(), total, squares)

    def read(self, index: Host) -> Host:
        return self.X[index].astype(self.dtype).toarray("C")

    def _holding(self, rows: Host) -> tuple[Host, Host]:
        return self.read(rows), np.arange(len(rows))

    @cached_property
    def _by_column(self) -> sparse.csc_array:
        return self.X.tocsc()

    def strip(self, columns: Any) -> Host:
        return self._by_column[:, columns].toarray("C")


class Compressed(Sparse):
    """In sparse blocks, small enough to be made dense for a Hessian if one is `formed`."""

    def __init__(self, X: sparse.csr_array, layout: Layout, formed: bool) -> None:
        super().__init__(X, layout if formed else layout.hosted())
        self.formed = formed

    def size(self, count: int, width: int, most: float = np.inf) -> int:
        if self.formed:
            return super().size(count, width, most)
        # Each block gives a gradient of the whole width, which should be the lesser part of it.
        return even(count, max(PASS_ROWS, 8 * self.shape[1]))

    def only(self, features: Host) -> "Compressed":
        return Compressed(self.X[:, features], self.in_memory(), self.formed)

    def bytes_per_row(self, dtype: np.dtype) -> float:
        return 0  # The budget has counted them.

    @cached_property
    def fullness(self) -> Host:
        """The share of all the hosts' rows that each column stores."""
        counts = np.bincount(self.X.indices, minlength=self.shape[1])
        return self.hosts.sum(counts) / self.hosts.rows

    def centred(self, mean: Host, spread: Host) -> Host:
        """Centring fills a column in, so it is kept for a large mean in one that is nearly full."""
        return (np.abs(mean) >= spread) & (self.fullness >= 1 / 4)

    def _entries(self, X: sparse.csr_array, scaling: Scaling) -> sparse.csr_array:
        """These rows of A, before they are scaled."""
        ones = sparse.csr_array(np.ones((X.shape[0], 1), X.dtype))
        if scaling.centre.any():
            X = X - ones @ sparse.csr_array(scaling.centre[None])
        return sparse.hstack([ones, X], "csr") if scaling.intercept else X

    def load(self, rows: Host, scaling: Scaling, dtype: np.dtype) -> Any:
        X = self._entries(self.X[as_slice(rows)], scaling)
        values = (X.data * scaling.multipliers[X.indices]).astype(dtype)
        stored = sparse.csr_array((values, X.indices, X.indptr), X.shape)
        # A product jumps about in one of its vectors, which should be the one that fits the cache.
        return SparseBlock(stored.tocsc() if X.shape[1] > max(len(rows), CACHED) else stored)


class SparseBlock:
    """The products of a `DenseBlock` in SciPy, which on a CPU is several times as fast as XLA."""

    def __init__(self, stored: Any) -> None:
        self.stored, self.transposed = stored, stored.T
        self._columns: dict[bytes, DenseBlock] = {}

    @cached_property
    def _by_column(self) -> Any:
        """The block as CSC. With several vectors, SciPy multiplies that faster than CSR."""
        return self.stored.tocsc()

    def predict(self, theta: Host) -> Host:
        several = theta.size >= FEWEST * theta.shape[-1]
        return _times(self._by_column if several else self.stored, theta)

    def combine(self, amounts: Host) -> Host:
        return _times(self.transposed, amounts)

    def gram(self, weight: Host) -> Host:
        return (self.transposed.multiply(weight).tocsr() @ self.stored).toarray()

    def grams(self, weights: Host) -> Host:
        return grams(self, weights)

    def part(self, rows: slice) -> "SparseBlock":
        return SparseBlock(self.stored[rows])

    def dense(self) -> DenseBlock:
        return DenseBlock(self.stored.toarray())

    @cached_property
    def _squared(self) -> "SparseBlock":
        X = self.stored
        return SparseBlock(type(X)((X.data**2, X.indices, X.indptr), X.shape))

    def squared(self) -> "SparseBlock":
        return self._squared

    def columns(self, index: Host) -> DenseBlock:
        if (key := index.tobytes()) in self._columns:
            return self._columns[key]
        found = DenseBlock(self.stored[:, index].toarray())
        if found.matrix.size <= 4 * self.stored.nnz:  # Every preconditioner asks for the same.
            self._columns = {key: found}
        return found


def _times(matrix: Any, vectors: Host) -> Host:
    """(..., columns) → (..., rows). Many vectors share each visit to an entry."""
    flat = vectors.reshape(-1, vectors.shape[-1]).astype(matrix.dtype, copy=False)
    found = np.empty((len(flat), matrix.shape[0]), matrix.dtype)
    for some in batches(len(flat), 1 if len(flat) < FEWEST else MOST):
        if some.stop - some.start == 1:
            found[some] = matrix @ flat[some.start]
        else:
            _transpose(matrix @ _transpose(flat[some]), found[some])
    return found.reshape(*vectors.shape[:-1], matrix.shape[0])


def _transpose(matrix: Host, out: Host | None = None) -> Host:
    """By runs that stay in the cache. NumPy's own is slow where one side is very short."""
    out = np.empty(matrix.shape[::-1], matrix.dtype) if out is None else out
    target, source = (out, matrix.T) if len(out) < len(matrix) else (out.T, matrix)
    for some in slices(source.shape[1], in_cache(len(source))):
        if len(source) > 8 or target is out:
            target[:, some] = source[:, some]
        else:
            for row, values in zip(target, source, strict=True):
                row[some] = values[some]
    return out
