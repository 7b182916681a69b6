"""Passes over a design in equal blocks of rows, for solvers that make many of them."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, PartitionSpec
from numpy.typing import DTypeLike

from jaxreg.data.arrays import Host, add_trees, aligned, tile_size
from jaxreg.data.dense import DenseBlock
from jaxreg.data.design import Frame
from jaxreg.data.layout import ROWS, along
from jaxreg.data.threads import shares, side_by_side


def _stacked(blocks: DenseBlock) -> DenseBlock:
    """A lone block becomes a stack of one, which inside a program costs no copy."""
    return DenseBlock(blocks.matrix[None]) if blocks.matrix.ndim == 2 else blocks


@partial(jax.jit, static_argnums=(0, 1))
def scan_sum(
    term: Callable[..., Any],
    static: Any,
    blocks: Any,
    rows: Any,
    theta: Array,
    *args: Any,
    span: tuple[int, int] | None = None,
) -> Any:
    """Σ term(static, block, its rows, θ, *args) over all or a span of blocks, in θ's precision."""
    blocks = _stacked(blocks)

    def one(place: Any) -> Any:
        block, some = jax.tree.map(
            lambda x: jax.lax.dynamic_index_in_dim(x, place, keepdims=False), (blocks, rows)
        )
        return jax.tree.map(
            lambda x: x.astype(theta.dtype), term(static, block, some, theta, *args)
        )

    if len(blocks.matrix) == 1:
        return one(0)
    zero = jax.tree.map(jnp.zeros_like, jax.eval_shape(one, 0))
    return jax.lax.fori_loop(
        *(span or (0, len(blocks.matrix))),
        lambda place, total: add_trees(total, one(place)),
        zero,
    )


@partial(jax.jit, static_argnums=(0, 1))
def _scan_rows(term: Callable[..., Any], static: Any, blocks: Any, rows: Any, *args: Any) -> Any:
    return jax.lax.map(lambda part: term(static, *part, *args), (_stacked(blocks), rows))


@partial(jax.jit, static_argnums=(0, 1, 2))
def _sharded_sum(
    mesh: Mesh, term: Callable[..., Any], static: Any, blocks: Any, rows: Any, *args: Any
) -> Any:
    """Each device scans its own rows, and only the totals travel."""
    whole = PartitionSpec()
    return jax.shard_map(
        lambda blocks, rows, args: jax.lax.psum(scan_sum(term, static, blocks, rows, *args), ROWS),
        mesh=mesh,
        in_specs=(along(1), jax.tree.map(lambda x: along(x.ndim - 1), rows), whole),
        out_specs=whole,
        check_vma=False,
    )(_stacked(blocks), rows, args)


@partial(jax.jit, donate_argnums=0)
def _store(stack: Array, place: int, matrix: Array) -> Array:
    return stack.at[place].set(matrix)


_add = jax.jit(add_trees)


def block_rows(classes: int) -> int:
    """So many rows keep a wave's rows × lanes temporaries in the cache."""
    return tile_size() // 1024 // min(classes, 4)


class Blocks:
    """A frame's rows: the one copy of X if the budget holds it, or else read anew on each pass."""

    def __init__(self, frame: Frame, dtype: DTypeLike, classes: int = 1, keep: bool = True) -> None:
        self.frame, self.layout = frame, frame.layout
        self.dtype: np.dtype[Any] = np.dtype(dtype)
        m, width = frame.shape
        # A core that has a block to itself has only its own cache for it.
        rows = block_rows(max(classes, 2) if self.layout.threads > 1 else classes)
        self.size = self.layout.size(m, width, rows)
        self.parts = self.layout.parts(np.arange(m), self.size)
        self.stack = self._load_all() if keep and self.layout.resident else None

    def _load_all(self) -> Any:
        blocks = (self.frame.load(part.rows, self.dtype) for part in self.parts)
        if len(self.parts) == 1:
            return next(blocks)
        shape = len(self.parts), self.size, self.frame.shape[1]
        stack = jnp.empty(shape, self.dtype, device=self.layout.sharding(1))
        for place, block in enumerate(blocks):
            stack = _store(stack.block_until_ready(), place, block.matrix)
        return DenseBlock(stack)

    def put(self, values: Host) -> Any:
        """Lay out (..., rows) as (blocks, ..., rows of a block), with zeros for the padding."""
        out = aligned((len(self.parts), *values.shape[:-1], self.size), self.dtype)
        for block, (rows, real) in zip(out, self.parts, strict=True):
            block[:] = values.take(rows, axis=-1)
            block[..., np.flatnonzero(~real)] = 0
        return out if self.stack is None else self.layout.put(out, out.ndim - 1)

    def _stacks(self, rows: Any) -> Iterator[tuple[Any, Any]]:
        if self.stack is not None:
            yield self.stack, rows
            return
        for i, part in enumerate(self.parts):
            some = jax.tree.map(lambda x, i=i: self.layout.put(x[i : i + 1], x.ndim - 1), rows)
            yield self.frame.load(part.rows, self.dtype), some

    def total(
        self, term: Callable[..., Any], static: Any, rows: Any, theta: Any, *args: Any
    ) -> Any:
        """One pass over the data: see `scan_sum`. `rows` holds arrays from `put` or `map`."""
        return self.totals(term, static, rows, [theta], *args)[0]

    def totals(
        self, term: Callable[..., Any], static: Any, rows: Any, thetas: Sequence[Any], *args: Any
    ) -> list[Any]:
        """`total` at each of several θ, still in one pass."""
        sums = None
        for stack, some in self._stacks(rows):
            found = [self._sum(term, static, stack, some, theta, *args) for theta in thetas]
            # Waiting for the block before lets this one be summed while the next is read.
            sums = found if sums is None else _add(jax.block_until_ready(sums), found)
        return self.layout.add_up(sums)

    def _sum(self, *args: Any) -> Any:
        """`scan_sum` of one stack, shared among the devices or the threads."""
        count, threads = len(self.parts), self.layout.threads
        if self.layout.devices > 1:
            return _sharded_sum(self.layout.mesh, *args)
        if self.stack is None or count == 1 or threads == 1:
            return scan_sum(*args)
        tasks = (partial(scan_sum, *args, span=(s.start, s.stop)) for s in shares(count, threads))
        return reduce(_add, side_by_side(tasks, threads))

    def map(self, term: Callable[..., Any], static: Any, rows: Any, *args: Any) -> Any:
        """One pass in which `term` gives arrays (..., rows), returned as `put` lays them out."""
        found = (_scan_rows(term, static, stack, some, *args) for stack, some in self._stacks(rows))
        if self.stack is not None:
            return next(found)
        return jax.tree.map(lambda *parts: np.concatenate(parts), *map(jax.device_get, found))

    def each(self, term: Callable[..., Any], static: Any, rows: Any, *args: Any) -> Any:
        """One pass in which `term` gives vectors with a value for every row."""
        index, real = map(np.stack, zip(*self.parts, strict=True))

        def in_order(values: Any) -> Host:
            return np.bincount(index[real], np.asarray(values)[real], self.frame.shape[0])

        return self.layout.add_up(jax.tree.map(in_order, self.map(term, static, rows, *args)))


class SparseBlocks(Blocks):
    """The same passes over one block whose products cannot be traced."""

    def _load_all(self) -> Any:
        return self.frame.load(self.parts[0].rows)

    def put(self, values: Host) -> Any:
        return jax.device_put(self.parts[0].masked(values[..., self.parts[0].rows]))

    def totals(
        self, term: Callable[..., Any], static: Any, rows: Any, thetas: Sequence[Any], *args: Any
    ) -> list[Any]:
        return self.layout.add_up([self.map(term, static, rows, theta, *args) for theta in thetas])

    def map(self, term: Callable[..., Any], static: Any, rows: Any, *args: Any) -> Any:
        # On the host, moving an axis of θ copies nothing.
        return term(static, self.stack, rows, *jax.device_get(args))
