"""X where it lies on the devices, and the loop over its blocks inside one program.

A block is centred, scaled and cast as it is used, so X is held once, in its own dtype. Each device
scans its own rows under `shard_map`, and only the sums travel.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh, PartitionSpec

from jaxreg.design.dense import DenseBlock, scaled_rows
from jaxreg.design.layout import ROWS, along
from jaxreg.runtime.arrays import add_trees, matmul
from jaxreg.runtime.sizes import even

STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclass
class Placed:
    """Dense rows: those of `matrix`, scaled as `Scaling` says and then turned."""

    matrix: Any
    scaling: tuple[Any, Any] | None = None  # the centre and the inverse of the scale
    turn: Any = None
    intercept: bool = field(default=False, metadata=STATIC)
    width: int | None = field(default=None, metadata=STATIC)  # if further columns only fill it up

    @property
    def count(self) -> int:
        return len(self.matrix)

    def is_ready(self, dtype: Any) -> bool:
        """Whether the matrix is a block as it stands."""
        plain = self.scaling is None and self.turn is None and self.width is None
        return plain and self.matrix.dtype == dtype

    def most_rows(self, dtype: Any, room: float, beside: int) -> float:
        """For a block of `room` numbers. Rows that are used where they lie take none."""
        if self.is_ready(dtype) and self.count * beside <= room:
            return self.count
        return room / (self.matrix.shape[1] + beside)

    def specs(self) -> "Placed":
        return replace(jax.tree.map(lambda _: PartitionSpec(), self), matrix=along(0))

    def block(self, take: Callable[[Array, int], Array], places: Any, dtype: Any) -> DenseBlock:
        """The rows that `take` cuts from the matrix or, if there are `places`, from those."""
        rows = take(self.matrix, 0) if places is None else self.matrix[take(places, 0)]
        inner = dtype if self.turn is None else self.turn.dtype
        if self.scaling is not None:
            rows = scaled_rows(self.intercept, inner, rows, *self.scaling)
        rows = rows[:, : self.width].astype(inner)
        return DenseBlock(rows if self.turn is None else matmul(rows, self.turn).astype(dtype))


@jax.tree_util.register_dataclass
@dataclass
class Scan:
    """X and a tree of arrays (..., rows), for a trace to sum over.

    A term maps a static argument, a block, its part of `rows` and any others to the block's share.
    It holds about `beside` numbers for each row, which sets the size of the blocks.
    """

    X: Any  # `Placed` or `Entries`
    places: Any  # where each device finds its rows in its share of X, unless it takes them all
    rows: Any
    dtype: Any = field(metadata=STATIC)
    mesh: Mesh | None = field(metadata=STATIC)
    room: float = field(metadata=STATIC)  # the numbers in a block, on each device

    on_host = False

    def count(self, beside: int) -> int:
        """How many blocks there are, on all the devices."""
        devices = self.mesh.size if self.mesh else 1
        rows = -(-self._length() // devices)
        most = self.X.most_rows(self.dtype, self.room * devices, beside) / devices
        return devices * -(-rows // even(rows, most))

    def _length(self) -> int:
        return self.X.count if self.places is None else len(self.places)

    def _on_each_device(self, function: Any, beside: int, out: PartitionSpec, *args: Any) -> Any:
        """`function(a device's own scan, its number of blocks, *args)`."""
        count = self.count(beside)
        if self.mesh is None or self.mesh.size == 1:
            return function(self, count, *args)
        rows = jax.tree.map(lambda x: along(x.ndim - 1), (self.places, self.rows))
        specs = replace(self, X=self.X.specs(), places=rows[0], rows=rows[1]), PartitionSpec()

        def own(scan: Scan, args: Any) -> Any:
            found = function(scan, count // lax.axis_size(ROWS), *args)
            return found if any(out) else lax.psum(found, ROWS)

        mapped = jax.shard_map(own, mesh=self.mesh, in_specs=specs, out_specs=out, check_vma=False)
        return mapped(self, args)

    def _block(self, count: int, number: Any) -> tuple[Any, Any, Any]:
        """A block, its part of `rows`, and where it starts. The last overlaps the one before."""
        size = -(-self._length() // count)
        start = jnp.minimum(number * size, self._length() - size)

        def take(x: Array, axis: int = -1) -> Array:
            return x if count == 1 else lax.dynamic_slice_in_dim(x, start, size, axis)

        return self.X.block(take, self.places, self.dtype), jax.tree.map(take, self.rows), start

    def _sum(self, count: int, *args: Any, term: Callable[..., Any]) -> Any:
        if count == 1:
            return term(*self._block(1, 0)[:2], *args)
        size = -(-self._length() // count)

        @jax.jit  # It is then traced once, for its shapes and for the loop.
        def share(number: Array) -> Any:
            block, rows, start = self._block(count, number)
            if count * size > self._length():
                fresh = start + jnp.arange(size) >= number * size
                rows = jax.tree.map(lambda x: jnp.where(fresh, x, 0), rows)
            return term(block, rows, *args)

        numbers = np.arange(count, dtype=np.int32)
        zeros = jax.tree.map(jnp.zeros_like, share.eval_shape(numbers[0]))
        return lax.scan(lambda total, i: (add_trees(total, share(i)), None), zeros, numbers)[0]

    def _map(self, count: int, *args: Any, term: Callable[..., Array], axis: int) -> Array:
        def write(number: Array, whole: Array) -> Array:
            block, rows, start = self._block(count, number)
            return lax.dynamic_update_slice_in_dim(whole, term(block, rows, *args), start, axis)

        like = jax.eval_shape(lambda: term(*self._block(count, 0)[:2], *args))
        shape = *like.shape[:axis], self._length(), *like.shape[axis + 1 :]
        return lax.fori_loop(0, count, write, jnp.zeros(shape, like.dtype))

    def sum(self, term: Any, static: Any, *args: Any, beside: int, piece: int = 0) -> Any:
        """Over all the rows. `piece` is for the host."""
        function = partial(Scan._sum, term=partial(term, static))
        return self._on_each_device(function, beside, PartitionSpec(), *args)

    def map(self, term: Any, *args: Any, beside: int, axis: int | None = None) -> Array:
        """For a term that gives an array with an `axis` of rows, which is by default the last."""
        if axis is None:
            axis = jax.eval_shape(lambda: term(*self._block(1, 0)[:2], *args)).ndim - 1
        function = partial(Scan._map, term=term, axis=axis)
        return self._on_each_device(function, beside, along(axis), *args)

    def copied(self) -> "Scan":
        """With its blocks worked out once and for all."""
        matrix = self.map(lambda block, _: block.matrix, beside=0, axis=0)
        return replace(self, X=Placed(matrix), places=None)
