"""A sparse matrix times a batch of vectors, on all the host's cores."""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial, reduce
from itertools import pairwise
from operator import iadd
from typing import Any

import numpy as np
from scipy import sparse

from jaxreg.data.arrays import Host, aligned, even, slices
from jaxreg.data.threads import MOST_THREADS

# So many vectors share each visit to an entry. Fewer wait on memory, and more outgrow the cache.
GROUP = 8


class Strips:
    """The matrix, cut along its longer side into a strip for each thread.

    A strip is walked in the order of that side, so both products jump about in the shorter vector.
    """

    def __init__(self, matrix: sparse.csr_array) -> None:
        self.shape, self.wide = matrix.shape, matrix.shape[1] > matrix.shape[0]
        tall = matrix.T.tocsr() if self.wide else matrix
        count = min(os.cpu_count() or 1, MOST_THREADS)
        work = tall.indptr + 4 * np.arange(len(tall.indptr))
        cuts = np.unique(np.searchsorted(work, np.linspace(0, work[-1], count + 1)))
        self.spans = [slice(*pair) for pair in pairwise(cuts)]
        self.threads = ThreadPoolExecutor(count)
        self._copies = {(tall.dtype, 1): [tall[span] for span in self.spans]}

    def _strips(self, dtype: np.dtype, power: int) -> list[sparse.csr_array]:
        if (dtype, power) not in self._copies:
            self._copies[dtype, power] = [
                sparse.csr_array(((x.data**power).astype(dtype), x.indices, x.indptr), x.shape)
                for x in next(iter(self._copies.values()))
            ]
        return self._copies[dtype, power]

    def times(
        self, vectors: Host, transposed: bool, outer: tuple[Host, Host], power: int = 1
    ) -> Host:
        """Each of `vectors` times the matrix, plus its row of the outer product of `outer`.

        The entries are raised to `power`. A vector of zeros costs nothing, and gives zeros.
        """
        dtype, strips = vectors.dtype, self._strips(vectors.dtype, power)
        amounts, pattern = outer[0], outer[1].astype(dtype, copy=False)
        out = aligned((len(vectors), len(pattern)), dtype)
        live = np.array([bool(vector[0]) or vector.any() for vector in vectors])
        out[~live] = 0

        @np.errstate(all="ignore")
        def store(group: Host, span: slice, found: Host) -> None:
            for place, lane in enumerate(group):
                into = np.multiply(pattern[span], amounts[lane], out=out[lane, span])
                into += found[:, place]

        def spread(group: Host, short: Host, strip: Any, span: slice) -> None:
            store(group, span, strip @ short)

        def collect(group: Host, strip: Any, span: slice) -> Host:
            return strip.T @ _side_by_side(vectors[:, span], group)

        lanes = np.flatnonzero(live)
        for part in slices(len(lanes), even(len(lanes), GROUP)):
            group = lanes[part]
            if transposed == self.wide:
                short = _side_by_side(vectors, group)
                list(self.threads.map(partial(spread, group, short), strips, self.spans))
            else:
                sums = self.threads.map(partial(collect, group), strips, self.spans)
                store(group, slice(None), reduce(iadd, sums))
        return out


def _side_by_side(vectors: Host, group: Host) -> Host:
    """(length, group), filled up with zeros to whole registers, which is faster than without."""
    width = (
        1 if len(group) == 1 else -(-len(group) * vectors.itemsize // 16) * 16 // vectors.itemsize
    )
    out = np.zeros((vectors.shape[1], width), vectors.dtype)
    # NumPy's own transposition is slower, with so short an inner loop.
    for place, lane in enumerate(group):
        out[:, place] = vectors[lane]
    return out
