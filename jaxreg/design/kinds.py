"""Which kind of X this is, and so how it is read."""

from typing import Any, NamedTuple

import jax
import numpy as np
from scipy.sparse import issparse

from jaxreg.design.hosts import Hosts
from jaxreg.design.layout import Layout
from jaxreg.design.placement import is_card
from jaxreg.design.scattered import Filled, Scattered
from jaxreg.design.sharded import Sharded
from jaxreg.design.sources import Source, Stream
from jaxreg.design.sparse import Compressed, Sparse


class Split(NamedTuple):
    """Stands in for an X whose rows belong to several processes."""

    own: Any
    hosts: Hosts
    names: list[Any] | None
    encoding: Any  # of a table, if X was one
    entries: int | None  # of all the processes, if X is sparse
    streamed: bool  # whether any process streams its rows
    arrays: bool  # whether each has an array, dense or sparse
    on_devices: bool  # whether each has a JAX array that stays there
    memory: Any  # the least that any process has, like the threads
    threads: int
    in_time: bool  # whether each one's rows are in the order of time

    @property
    def shape(self) -> tuple[int, int]:
        return self.hosts.rows, self.own.shape[1]

    @property
    def dtype(self) -> np.dtype:
        return self.own.dtype


def hosts_of(X: Any) -> Hosts:
    return X.hosts if isinstance(X, Split) else Hosts([X.shape[0]])


def entries(X: Any) -> int | None:
    """How many values a sparse X stores, or None for a dense one."""
    return X.entries if isinstance(X, Split) else X.nnz if issparse(X) else None


def is_array(X: Any) -> bool:
    """Whether it is in memory or a memory map, and so can move to a device as it is."""
    return (
        X.arrays if isinstance(X, Split) else isinstance(X, np.ndarray | jax.Array) or issparse(X)
    )


def is_on_device(X: Any) -> bool:
    return X.on_devices if isinstance(X, Split) else isinstance(X, jax.Array)


def is_streamed(X: Any) -> bool:
    if isinstance(X, Split):
        return X.streamed
    return isinstance(X, np.memmap) or not (isinstance(X, np.ndarray | jax.Array) or issparse(X))


def open_source(
    X: Any, layout: Layout, compressed: bool, resident: bool, matrix_free: bool
) -> Source:
    """With `compressed`, blocks stay sparse. With `resident`, X moves to the devices whole."""
    stays, X = is_on_device(X) and not layout.on_host, X.own if isinstance(X, Split) else X
    if compressed:
        scattered = layout.mesh and (layout.joint or is_card(layout.mesh.devices[0]))
        return Scattered(X, layout) if scattered else Compressed(X, layout, not matrix_free)
    if stays:
        return Sharded(X, layout)
    X = np.asarray(X) if isinstance(X, jax.Array) else X
    if issparse(X):
        return Filled(X, layout) if resident else Sparse(X, layout)
    if resident:
        return Sharded(X, layout)
    return Stream(X, layout) if is_streamed(X) else Source(X, layout)
