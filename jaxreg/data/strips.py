"""A sparse matrix times a batch of vectors, on all the host's cores."""

from collections.abc import Callable
from functools import partial, reduce
from itertools import pairwise
from operator import iadd
from typing import NamedTuple

import numpy as np
from scipy import sparse

from jaxreg.runtime.arrays import Host, batches
from jaxreg.runtime.threads import side_by_side

# So many vectors share each visit to an entry. Fewer wait on memory, and more outgrow the cache.
GROUP = 8


class Strips(NamedTuple):
    """The matrix, cut along its longer side into a strip for each thread.

    A strip is walked in the order of that side, so both products jump about in the shorter vector.
    """

    shape: tuple[int, int]
    strips: list[sparse.csr_array]
    spans: list[slice]

    @property
    def wide(self) -> bool:
        return self.shape[1] > self.shape[0]

    @staticmethod
    def of(matrix: sparse.csr_array, count: int) -> "Strips":
        tall = matrix.T.tocsr() if matrix.shape[1] > matrix.shape[0] else matrix
        work = tall.indptr + 4 * np.arange(len(tall.indptr))
        cuts = np.unique(np.searchsorted(work, np.linspace(0, work[-1], count + 1)))
        spans = [slice(*pair) for pair in pairwise(cuts)]
        return Strips(matrix.shape, [tall[span] for span in spans], spans)

    def changed(self, change: Callable[[Host, Host], Host]) -> "Strips":
        """With `change(values, their columns)` in place of the stored values."""

        def one(x: sparse.csr_array, span: slice) -> sparse.csr_array:
            j = np.repeat(np.r_[span], np.diff(x.indptr)) if self.wide else x.indices
            return sparse.csr_array((change(x.data, j), x.indices, x.indptr), x.shape)

        return self._replace(strips=list(map(one, self.strips, self.spans)))

    def columns(self, index: Host) -> Host:
        """(rows, columns), dense."""
        if not self.wide:
            return np.concatenate([x[:, index].toarray() for x in self.strips])
        out = np.empty((len(index), self.shape[0]), self.strips[0].dtype)
        for x, span in zip(self.strips, self.spans, strict=True):
            inside = (index >= span.start) & (index < span.stop)
            out[inside] = x[index[inside] - span.start].toarray()
        return out.T

    def times(self, vectors: Host, transposed: bool, outer: tuple[Host, Host]) -> Host:
        """Each of `vectors` times the matrix, plus its row of the outer product of `outer`."""
        amounts, pattern = outer[0], outer[1].astype(vectors.dtype, copy=False)
        out, numbers = np.empty((len(vectors), len(pattern)), vectors.dtype), range(len(self.spans))

        def store(group: slice, span: slice, found: Host) -> None:
            for place, lane in enumerate(range(group.start, group.stop)):
                into = np.multiply(pattern[span], amounts[lane], out=out[lane, span])
                into += found[:, place]

        def spread(group: slice, short: Host, i: int) -> None:
            store(group, self.spans[i], self.strips[i] @ short)

        def collect(group: slice, i: int) -> Host:
            return self.strips[i].T @ _interleaved(vectors[group, self.spans[i]])

        for group in batches(len(vectors), GROUP):
            if transposed == self.wide:
                task = partial(spread, group, _interleaved(vectors[group]))
                side_by_side(task, numbers, len(numbers))
            else:
                sums = side_by_side(partial(collect, group), numbers, len(numbers))
                store(group, slice(None), reduce(iadd, sums))
        return out


def _interleaved(vectors: Host) -> Host:
    """The transpose, filled up with zeros to whole registers, which is faster than without."""
    count, size = len(vectors), vectors.itemsize
    width = 1 if count == 1 else -(-count * size // 16) * 16 // size
    out = np.zeros((vectors.shape[1], width), vectors.dtype)
    # NumPy's own transposition is slower, with so short an inner loop.
    for place, vector in enumerate(vectors):
        out[:, place] = vector
    return out
