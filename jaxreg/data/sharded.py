"""An X that is already on one device, or sharded by rows over several. Its rows stay there."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from jaxreg.data.dense import Scaling, scaled_on_device
from jaxreg.data.layout import Layout, Part, along, filled
from jaxreg.data.sources import Source, Summary
from jaxreg.runtime.arrays import Host, slices
from jaxreg.runtime.programs import compiled


def _own_rows(mesh: Mesh, X: Array, places: Array) -> Array:
    spec = along(0)
    return jax.shard_map(lambda X, i: X[i], mesh=mesh, in_specs=spec, out_specs=spec)(X, places)


def _sums(block: Array, shift: Array, weight: Array) -> Array:
    moved = block - shift
    return jnp.stack([(weight[:, None] * x).sum(axis=0) for x in (moved, moved**2)])


class Sharded(Source):
    """Every block takes each device's share from that device's own rows."""

    def __init__(self, X: Array, layout: Layout) -> None:
        super().__init__(X, layout)
        self.X = jax.device_put(X, self.sharding(0))
        self.span = len(X) // self.devices

    def parts(self, index: Host, size: int) -> list[Part]:
        starts, share = range(0, self.shape[0], self.span), size // self.devices
        owned = np.split(index, np.searchsorted(index, starts[1:]))
        blocks = (
            [filled(own[some], share, start) for own, start in zip(owned, starts, strict=True)]
            for some in slices(max(map(len, owned)), share)
        )
        return [Part(*map(np.concatenate, zip(*block, strict=True))) for block in blocks]

    def _raw(self, rows: Host) -> Array:
        return compiled(_own_rows, self.mesh)(self.X, self.put(rows % self.span, 0))

    def load(self, rows: Host, scaling: Scaling, dtype: np.dtype) -> Any:
        return scaled_on_device(self._raw(rows), scaling, dtype)

    def _blocks(self, index: Host) -> list[Part]:
        return self.parts(index, self.size(len(index), self.shape[1]))

    def summary(self, weight: Host) -> Summary:
        shift = self.read(weight.argmax(0, keepdims=True))[0].astype(np.float64)
        sums = sum(
            np.asarray(compiled(_sums)(self._raw(part.rows), shift, self.put(part.take(weight), 0)))
            for part in self._blocks(np.arange(len(weight)))
        )
        return Summary.about(shift, weight.sum(), *sums)  # type: ignore[misc]

    def read(self, index: Host) -> Host:
        distinct, places = np.unique(index, return_inverse=True)
        out = np.empty((len(distinct), self.shape[1]), self.dtype)
        for rows, real in self._blocks(distinct):
            out[np.searchsorted(distinct, rows[real])] = np.asarray(self._raw(rows))[real]
        return out[places]
