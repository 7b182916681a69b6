"""Which kind of X this is, and so how it is read."""

from collections.abc import Sequence
from dataclasses import replace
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

HOST_PLATFORMS = ("cpu",)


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


def working_devices(X: Any, devices: Sequence[Any] | None) -> Sequence[Any] | None:
    """Those that take the products, or None for the host: on one CPU, BLAS beats XLA."""
    default = jax.default_device.value
    default = jax.local_devices(backend=default)[0] if isinstance(default, str) else default
    devices = devices_for(X, devices) or [default or jax.local_devices()[0]]
    return None if len(devices) == 1 and devices[0].platform in HOST_PLATFORMS else devices


def open_source(
    X: Any, devices: Sequence[Any] | None, room: float, compressed: bool, threads: int
) -> Source:
    """Without `devices`, the host does the work. With `compressed`, blocks stay sparse."""
    if isinstance(X, Split):
        return Hosts(X, open_source(X.own, devices, room, compressed, 1))
    if compressed:
        return Compressed(X, Layout(None, room, threads))
    layout = Layout(Mesh(devices, (ROWS,)), room) if devices else Layout(None, room, threads)
    if isinstance(X, jax.Array):
        if devices and len(X) % len(devices) == 0:
            return Sharded(X, layout)
        X = np.asarray(X)  # JAX cannot shard uneven rows.
    if is_streamed(X):
        return Stream(X, replace(layout, threads=1))
    return Sparse(X, layout) if issparse(X) else Source(X, layout)
