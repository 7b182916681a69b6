"""The caller's X, wherever it is kept. It is only ever read, and by blocks."""

import math
import mmap
import threading
from functools import cache, partial, reduce
from typing import Any

import numpy as np
from scipy.sparse import issparse

from jaxreg.design.columns import Summary, summarise
from jaxreg.design.dense import DenseBlock, Scaling, scaled, scaled_rows
from jaxreg.design.layout import Layout, Part
from jaxreg.design.threads import ahead, shares, side_by_side
from jaxreg.runtime.arrays import F64, Host, Tensor, as_slice
from jaxreg.runtime.programs import compiled
from jaxreg.runtime.sizes import slices


class Source(Layout):
    """An array in memory. The other kinds of X override how they are read."""

    span: int | None = None  # the rows that each device holds, if they stay there

    def __init__(self, X: Any, layout: Layout) -> None:
        super().__init__(layout.hosts, layout.mesh, layout.room, layout.threads, layout.joint)
        self.X = X
        self.shape: tuple[int, int] = tuple(X.shape)
        self.dtype = np.result_type(X.dtype, np.float32)

    def summary(self, weight: Host) -> Summary:
        runs = shares(len(weight), self.threads)
        parts = side_by_side(lambda rows: summarise(self.X[rows], weight[rows]), runs, self.threads)
        return reduce(Summary.merge, parts)

    def read(self, index: Host) -> Host:
        """Any rows, on the host. They may be a view of X."""
        return self.X[as_slice(index)]

    def strip(self, columns: Any) -> Host:
        """Some columns of every row, on the host."""
        return np.asarray(self.X[:, columns])

    def columns(self, part: Host, scaling: Scaling) -> Tensor:
        """Some columns of all the hosts' rows, scaled, where the products run."""
        strip = self.hosts.gather(self.strip(as_slice(part)))
        return self.put(scaled(strip, np.arange(len(strip)), scaling, F64))

    def load(self, rows: Host, scaling: Scaling, dtype: np.dtype) -> Any:
        """The rows of one of `parts`, as a block of A."""
        X, rows = self._holding(rows)
        if self.mesh is None:
            return DenseBlock(scaled(X, rows, scaling, dtype))
        raw = np.ascontiguousarray(X[as_slice(rows)], X.dtype.newbyteorder("="))
        program = compiled(scaled_rows, scaling.intercept, dtype)
        return DenseBlock(program(self.put(raw, 0), *scaling[:2]))

    def placed(self, scaling: Scaling) -> Any:
        """A, for a program to scan, if there is a `span`."""
        raise NotImplementedError

    def _holding(self, rows: Host) -> tuple[Host, Host]:
        """An array that has these rows, and their places in it."""
        return self.X, rows

    def centred(self, mean: Host, spread: Host) -> Host:
        """Which columns to centre, if there is an intercept."""
        return np.ones(len(mean), bool)

    def bytes_per_row(self, dtype: np.dtype) -> float:
        return (self.shape[1] + 1) * dtype.itemsize


def read_rows(X: Any, rows: slice) -> Host:
    """From anything that can be sliced. A masked value, as netCDF gives for a gap, becomes NaN."""
    found, shape = X[rows], (rows.stop - rows.start, X.shape[1])
    if np.ma.is_masked(found):
        found = found.astype(np.result_type(found, np.float32)).filled(np.nan)
    found = found.toarray() if issparse(found) else found
    if np.shape(found) != shape:
        raise ValueError(
            f"X[{rows.start}:{rows.stop}] has shape {np.shape(found)}, but X.shape is "
            f"{tuple(X.shape)}, which promises {shape}. Check that the file is whole."
        )
    return found if isinstance(found, np.memmap) else np.asarray(found)


class Stream(Source):
    """Anything that can be sliced by rows. Each thread's next window is read while it uses one."""

    def __init__(self, X: Any, layout: Layout) -> None:
        super().__init__(X, layout)
        self.length = max(int(self.room / self.shape[1]), 1)
        self.windows = slices(self.shape[0], self.length)
        self.reading = threading.Lock()  # A caller's object may not suit several threads.
        self.own = threading.local()

    def _fetch(self, number: int) -> Host:
        with self.reading:
            rows = read_rows(self.X, self.windows[number])
        if isinstance(rows, np.memmap) and rows.flags.c_contiguous:
            # A map is used in place. It reads a page when one of its values is first touched.
            rows.ravel()[:: mmap.PAGESIZE // rows.itemsize].copy()
            return np.asarray(rows)
        return np.ascontiguousarray(rows)

    def _window(self, number: int) -> Host:
        wanted = range(number, min(number + 2, len(self.windows)))
        held = getattr(self.own, "held", {})
        self.own.held = held = {k: held[k] for k in wanted if k in held}
        held |= {k: cache(ahead(partial(self._fetch, k))) for k in wanted if k not in held}
        return held[number]()

    def size(self, count: int, width: int, most: float = np.inf) -> int:
        # A random fold has a little more than its share of some windows.
        expected = count * min(self.length / self.shape[0], 1)
        return super().size(
            math.ceil(min(expected + 3 * expected**0.5, self.length, count)), width, most
        )

    def parts(self, index: Host, size: int) -> list[Part]:
        cuts = np.searchsorted(index, [window.start for window in self.windows[1:]])
        return [part for some in np.split(index, cuts) for part in Layout.parts(self, some, size)]

    def turn(self, part: Part) -> int:
        return int(part.rows[0]) // self.length

    def summary(self, weight: Host) -> Summary:
        def one(k: int) -> Summary:
            return summarise(self._window(k), weight[self.windows[k]])

        def run(share: slice) -> Summary:
            return reduce(Summary.merge, map(one, range(share.start, share.stop)))

        runs = shares(len(self.windows), self.threads)
        return reduce(Summary.merge, side_by_side(run, runs, self.threads))

    def read(self, index: Host) -> Host:
        out = np.empty((len(index), self.shape[1]), self.dtype)
        numbers, places = np.divmod(index, self.length)
        cuts = np.flatnonzero(np.diff(numbers, prepend=-1, append=-1))
        for run in map(slice, cuts, cuts[1:]):
            out[run] = self._window(numbers[run.start])[as_slice(places[run])]
        return out

    def _holding(self, rows: Host) -> tuple[Host, Host]:
        number = int(rows[0]) // self.length
        return self._window(number), rows - number * self.length

    def strip(self, columns: Any) -> Host:
        return np.concatenate(
            [self._window(k)[:, columns].copy() for k in range(len(self.windows))]
        )
