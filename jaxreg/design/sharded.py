"""An X that is whole on one device, or sharded by rows over several. Its rows stay there."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreg.design.columns import Summary
from jaxreg.design.dense import DenseBlock, Scaling, outer, widened
from jaxreg.design.layout import Layout, Part, along
from jaxreg.design.scan import Placed, Scan
from jaxreg.design.sources import Source
from jaxreg.runtime.arrays import F64, Host, Tensor
from jaxreg.runtime.programs import compiled
from jaxreg.runtime.sizes import bucket, even, slices

# One program takes the columns' sums for so many vectors over the rows, or a power of that.
VECTORS = 8


def _own_rows(mesh: Any, dtype: Any, X: Placed, places: Array) -> Array:
    def block(X: Placed, places: Array) -> Array:
        return X.block(lambda x, _: x, places, dtype).matrix

    specs = X.specs(), along(0)
    return jax.shard_map(block, mesh=mesh, in_specs=specs, out_specs=along(0))(X, places)


def _of_block(_: None, block: Any, amounts: Array) -> tuple[Array, Array]:
    return block.combine(amounts), block.squared().combine(amounts)


def _column_sums(scan: Scan) -> tuple[Array, Array]:
    return scan.sum(_of_block, None, beside=len(scan.rows))


def _strip(m: int, X: Array, columns: Array, centre: Array, inverse: Array) -> Array:
    return (widened(X[:m, columns], F64) - centre[None]) * inverse[None]


def _kernel(X: Array, *strips: Array) -> Array:
    def add(total: Array, strip: tuple[Array, ...]) -> tuple[Array, None]:
        return total + outer(_strip(len(X), X, *strip)), None

    return jax.lax.scan(add, jnp.zeros((len(X), len(X))), strips)[0]


def _padded(rows: int, X: Array) -> Array:
    return jnp.pad(X, ((0, rows - len(X)), (0, 0)), "edge")


class Sharded(Source):
    """Every block takes each device's share from that device's own rows.

    An X on the host moves there once, in its own dtype.
    """

    span: int

    def __init__(self, X: Any, layout: Layout) -> None:
        super().__init__(X, layout)
        self.span = self.span_for(X.shape[1])
        if isinstance(X, Array):
            self.span = -(-self.hosts.most // self.devices)
        self.matrix = self._moved(self.X)

    def _moved(self, X: Any) -> Array:
        if not isinstance(X, Array):
            return self.spread(X, self.span)
        rows = self.span * self.devices
        return self.put(X if len(X) == rows else compiled(_padded, rows)(X), 0)

    def placed(self, scaling: Scaling) -> Placed:
        return Placed(self.matrix, self.put(scaling[:2]), None, scaling.intercept)

    def parts(self, index: Host, size: int) -> list[Part]:
        return self.owned_parts(index, size, self.span) if len(index) else []

    def _rows(self, X: Placed, rows: Host, dtype: np.dtype) -> Array:
        return compiled(_own_rows, self.mesh, dtype)(X, self.places(rows, self.span))

    def load(self, rows: Host, scaling: Scaling, dtype: np.dtype) -> Any:
        return DenseBlock(self._rows(self.placed(scaling), rows, dtype))

    def column_sums(self, amounts: Host, scaling: Scaling, squares: bool = True) -> list[Host]:
        """amounts (count, rows) times this process's rows of A, and perhaps of A²."""
        size, every, found = VECTORS, self.every_row(self.span), []
        while size * VECTORS < len(amounts):
            size *= VECTORS
        X, kept = self.placed(scaling._replace(intercept=False)), slice(1 + squares)
        for some in slices(len(amounts), size):
            own = np.zeros((size, len(every.rows)))
            own[: some.stop - some.start, : amounts.shape[1]] = amounts[some]
            scan = Scan(X, None, self.put(own, 1), F64, self.mesh, self.scan_room)
            found.append(compiled(_column_sums)(scan)[kept])
        ones = amounts.sum(axis=1, keepdims=True)[:, : int(scaling.intercept)]
        parts = zip(*jax.device_get(found), strict=True)
        return [np.hstack([ones, np.concatenate(part)[: len(amounts)]]) for part in parts]

    def summary(self, weight: Host) -> Summary:
        def sums(weight: Host, shift: Host) -> list[Host]:
            scaling = Scaling(shift, np.ones(len(shift)), False)
            return [part[0] for part in self.column_sums(weight[None], scaling)]

        heaviest = weight.argmax(0, keepdims=True)
        if isinstance(self.X, Array):  # The same program can fetch that row.
            shift = sums(np.arange(len(weight)) == heaviest, np.zeros(self.shape[1]))[0]
        else:
            shift = self.read(heaviest)[0].astype(np.float64)
        return Summary.about(shift, weight.sum(), *sums(weight, shift))

    def columns(self, part: Host, scaling: Scaling) -> Tensor:
        if self.hosts.link:
            return super().columns(part, scaling)
        return compiled(_strip, self.shape[0])(self.matrix, part, *scaling[:2])

    def kernel(self, part: Host, scaling: Scaling) -> Array:
        """That of these columns, for all the rows that the devices hold, by strips."""
        count = bucket(len(part) + 1)
        size = even(count, max(self.scan_room * self.devices / len(self.matrix), 256))
        strips = (np.pad(x, (0, -count % size + count - len(part))) for x in (part, *scaling[:2]))
        return compiled(_kernel)(self.matrix, *(x.reshape(-1, size) for x in strips))

    def read(self, index: Host) -> Host:
        if not isinstance(self.X, Array):
            return super().read(index)
        distinct, places = np.unique(index, return_inverse=True)
        out = np.empty((len(distinct), self.shape[1]), self.dtype)
        for rows, real in self.parts(distinct, self.size(len(distinct), self.shape[1])):
            found = np.asarray(self._rows(Placed(self.matrix), rows, self.dtype))
            out[np.searchsorted(distinct, rows[real])] = found[real]
        return out[places]
