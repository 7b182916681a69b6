"""Which kind of X this is, and so how it is read."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from scipy.sparse import issparse

from jaxreg.data.hosts import Hosts, Split
from jaxreg.data.layout import ROWS, Layout
from jaxreg.data.sharded import Sharded
from jaxreg.data.sources import Source, Stream
from jaxreg.data.sparse import Compressed, Sparse


def entries(X: Any) -> int | None:
    """How many values a sparse X stores, or None for a dense one."""
    return X.entries if isinstance(X, Split) else X.nnz if issparse(X) else None


def is_streamed(X: Any) -> bool:
    if isinstance(X, Split):
        return X.streamed
    return isinstance(X, np.memmap) or not (isinstance(X, np.ndarray | jax.Array) or issparse(X))


def devices_for(X: Any, devices: Sequence[Any] | None) -> Sequence[Any] | None:
    """Where to fit. An array stays on its devices, in their order, unless others are asked for."""
    X = X.own if isinstance(X, Split) else X
    if not isinstance(X, jax.Array) or not X.is_fully_addressable:
        return devices
    shards = sorted(X.addressable_shards, key=lambda shard: [i.start or 0 for i in shard.index])
    home = [shard.device for shard in shards]
    return home if devices is None or set(devices) == set(home) else devices


def open_source(
    X: Any,
    devices: Sequence[Any] | None,
    room: float,
    resident: bool,
    compressed: bool,
    threads: int = 1,
) -> Source:
    """With `compressed`, the blocks of a sparse X stay sparse.

    Only an array in memory, fitted on the default device, is read by several `threads`.
    """
    if isinstance(X, Split):
        return Hosts(X, open_source(X.own, devices, room, resident, compressed))

    def on(devices: Sequence[Any] | None) -> Layout:
        return Layout(None if devices is None else Mesh(devices, (ROWS,)), room, resident)

    devices = devices_for(X, devices)
    if devices and isinstance(X, jax.Array):
        if len(X) % len(devices) == 0:
            return Sharded(X, on(devices))
        X = np.asarray(X)  # JAX cannot shard these rows evenly.
    if issparse(X):
        return Compressed(X, on(devices and devices[:1])) if compressed else Sparse(X, on(devices))
    if is_streamed(X):
        return Stream(X, on(devices))
    return Source(X, Layout(None, room, resident, threads) if devices is None else on(devices))
