"""Compiled programs, which are dear: each takes a tenth of a second, and holds memory maps."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.runtime.arrays import F64, Host, Tensor, aligned, flattened, on_host, unflattened
from jaxreg.runtime.sizes import bucket

MOST_PROGRAMS = 256  # A search on a device takes about a hundred.
# The numbers in a tile. Fewer would not repay the call, and more would outgrow the cache.
TILE, RUN = 1 << 18, 128
# A tile is one thread's work. Split among XLA's threads, it takes up to twice the CPU time.
SERIAL = (("xla_disable_hlo_passes", "cpu-parallel-task-assigner"),)


@contextmanager
def numpy_rules() -> Iterator[None]:
    """Broadcast and promote as NumPy does, however strict the caller's own JAX is."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


@contextmanager
def float64() -> Iterator[None]:
    with jax.enable_x64(True), numpy_rules():
        yield


@lru_cache(MOST_PROGRAMS)
def _program(function: Any, static: Any, shapes: Any, options: Any = ()) -> Any:
    """One per set of `shapes`, so that JAX frees a program when it leaves this cache."""
    return jax.jit(partial(function, *static), compiler_options=dict(options))


def compiled(function: Callable[..., Any], *static: Any) -> Callable[..., Any]:
    """`function` under `jit`, given its first arguments, which are compared by value."""

    def call(*args: Any) -> Any:
        leaves, tree = jax.tree.flatten(args)
        shapes = tree, *((np.shape(leaf), getattr(leaf, "dtype", None)) for leaf in leaves)
        return _program(function, static, shapes)(*args)

    return call


def staged(function: Callable[..., Any], *static: Any) -> Callable[..., Any]:
    """Like `compiled`, but arrays that are all on the host stay there, in NumPy."""

    def call(*args: Any) -> Any:
        if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(args)):
            return compiled(function, *static)(*args)
        return function(*static, *args)

    return call


def fetched(tree: Any) -> Any:
    """Some small arrays on the host, in one transfer."""
    return unflattened(np.asarray(staged(flattened)(tree)), tree)


class Tile(NamedTuple):
    """The one shape of η for which a function of the rows is compiled: (runs, classes, RUN).

    A run is some consecutive rows of one lane.
    """

    runs: int
    double: bool = False  # whether it is in float64 whatever η is in

    @staticmethod
    def fitting(lanes: int, classes: int, rows: int, most: float = TILE) -> "Tile":
        """Few sizes, so that nearby shapes share one. It holds about `most` numbers at most."""
        runs = min(lanes * -(-rows // RUN), max(int(min(most, TILE)) // RUN // classes, 1))
        return Tile(bucket(16 * runs) // 16)

    def rows(self, lanes: int) -> int:
        """A number of rows that suits a product, and with so many lanes fills whole tiles."""
        tiles = -(-4 * lanes // self.runs)
        return tiles * self.runs // lanes * RUN


def _over_lanes(function: Callable[..., Any], static: Any, eta: Tensor, y: Tensor) -> Any:
    return jax.vmap(partial(function, static))(eta, y)


def by_lanes(
    function: Callable[..., tuple[Tensor, ...]],
    static: Any,
    tile: Tile,
    eta: Tensor,
    y: Tensor,
    wanted: slice = slice(None),
) -> tuple[Tensor, ...]:
    """`function(static, η, y)` under `jit`, vmapped over the lanes. Its results end in the rows.

    η is (lanes, classes, rows) and y (lanes or 1, rows). On the host they are cut into tiles, so
    any number of lanes, rows and features shares one program.
    """
    count, classes, m = eta.shape
    if not on_host(eta, y):
        return _over_lanes(function, static, eta, jnp.broadcast_to(y, (count, m)))[wanted]
    runs, dtype = -(-m // RUN), F64 if tile.double else eta.dtype
    tiles = [_in_tiles(x, count, runs, tile, dtype) for x in (eta, y)]
    program = _program(_over_lanes, (function, static), (tile.runs, classes, dtype), SERIAL)
    found = [
        [np.asarray(x) for x in program(*inputs)[wanted]] for inputs in zip(*tiles, strict=True)
    ]

    def joined(parts: tuple[Host, ...]) -> Host:
        whole = (parts[0] if len(parts) == 1 else np.concatenate(parts))[: count * runs]
        whole = whole.reshape(count, runs, *whole.shape[1:]).swapaxes(1, -2)
        return whole.reshape(*whole.shape[:-2], -1)[..., :m]

    return tuple(map(joined, zip(*found, strict=True)))


def _in_tiles(values: Host, count: int, runs: int, tile: Tile, dtype: np.dtype) -> Host:
    """(lanes or 1, [classes,] rows) → (tiles, runs, [classes,] RUN), filled up with zeros."""
    classes, whole = values.shape[1:-1], values.shape[-1] // RUN
    out = aligned((-(-count * runs // tile.runs) * tile.runs, *classes, RUN), dtype)
    out[count * runs :] = 0
    view = out[: count * runs].reshape(count, runs, *classes, RUN).swapaxes(1, -2)
    view[..., :whole, :] = values[..., : whole * RUN].reshape(*values.shape[:-1], whole, RUN)
    if whole < runs:
        view[..., whole, :] = 0
        view[..., whole, : values.shape[-1] % RUN] = values[..., whole * RUN :]
    return out.reshape(-1, tile.runs, *classes, RUN)
