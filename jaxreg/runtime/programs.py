"""Compiled programs, which are dear: each takes a tenth of a second, and holds memory maps."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.runtime.arrays import F64, Host, Tensor, aligned, flattened, on_host, unflattened
from jaxreg.runtime.sizes import bucket, even

# So many are kept, and apart from them so many whole loops. A loop holds several hundred memory
# maps, and Linux allows a process 65,530.
MOST_PROGRAMS, MOST_LOOPS = 256, 48
# The numbers in a tile. Fewer would not repay the call, and more would outgrow the cache.
TILE = 1 << 17
# A matrix product around a tile takes at least so many rows.
LEAST_ROWS = 256
# A tile is one thread's work: split among XLA's threads, it takes up to twice the CPU time. And
# XLA's own loops, in the widest registers, are several times as fast as its library's reductions.
ON_ONE_CORE = (
    ("xla_disable_hlo_passes", "cpu-parallel-task-assigner,dot-library-rewriter"),
    ("xla_cpu_prefer_vector_width", 512),
    # Where XLA still has its direct emitters, they compile in two thirds of the time.
    *[("xla_cpu_use_fusion_emitters", False)] * (jax.__version_info__ < (0, 11)),
)


@contextmanager
def numpy_rules() -> Iterator[None]:
    """Broadcast and promote as NumPy does, however strict the caller's own JAX is."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


# JAX's default device outside `float64`, or None for its own choice.
CALLERS_DEVICE: ContextVar[Any] = ContextVar("callers_device", default=None)


@contextmanager
def float64() -> Iterator[None]:
    """Meanwhile, a program runs on the CPU unless its arguments have been put elsewhere.

    JAX would send NumPy's arrays to a card, and reserve most of it.
    """
    has_cpu = "cpu" in (jax.config.values["jax_platforms"] or "cpu")
    token = CALLERS_DEVICE.set(callers := jax.default_device.value)
    try:
        host = "cpu" if has_cpu else callers
        with jax.enable_x64(True), numpy_rules(), jax.default_device(host):
            yield
    finally:
        CALLERS_DEVICE.reset(token)


def _jit(function: Any, static: Any, shapes: Any, options: Any) -> Any:
    """One per set of `shapes`, so that JAX frees a program when it leaves its cache."""
    return jax.jit(partial(function, *static), compiler_options=dict(options))


_KEPT = [lru_cache(most)(_jit) for most in (MOST_PROGRAMS, MOST_LOOPS)]


def _program(function: Any, static: Any, shapes: Any, options: Any = (), loop: bool = False) -> Any:
    return _KEPT[loop](function, static, shapes, options)


def compiled(function: Callable[..., Any], *static: Any, loop: bool = False) -> Callable[..., Any]:
    """`function` under `jit`, given its first arguments, which are compared by value."""

    def call(*args: Any) -> Any:
        leaves, tree = jax.tree.flatten(args)
        shapes = tree, *((np.shape(leaf), getattr(leaf, "dtype", None)) for leaf in leaves)
        return _program(function, static, shapes, (), loop)(*args)

    return call


@dataclass(frozen=True)
class Staged:
    function: Callable[..., Any]
    static: tuple[Any, ...]

    def __call__(self, *args: Any) -> Any:
        if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(args)):
            return compiled(self.function, *self.static)(*args)
        return self.function(*self.static, *args)


def staged(function: Callable[..., Any], *static: Any) -> Staged:
    """Like `compiled`, but arrays that are all on the host stay there, in NumPy."""
    return Staged(function, static)


def fetched(tree: Any) -> Any:
    """Some small arrays on the host, in one transfer."""
    return unflattened(np.asarray(staged(flattened)(tree)), tree)


def for_each_matrix(function: Callable[[Tensor], Any], matrices: Tensor) -> Any:
    """A factorisation of (..., rows, columns), which a CPU's program takes one matrix at a time.

    There jaxlib hands a batch to XLA's threads, and waits on one of them. With as many such calls
    as threads, from several devices or from one program, none is left to do the work. A caller's
    `vmap` makes a batch too, so the loop is its rule as well. That rule has no reverse mode.
    """
    if on_host(matrices) or not matrices.size:
        return function(matrices)
    in_turn = jax.custom_batching.sequential_vmap(lambda matrix: function(matrix))
    for _ in matrices.shape[2:]:
        in_turn = jax.vmap(in_turn)
    return jax.lax.platform_dependent(matrices, cpu=in_turn, default=lambda x: function(x))


def repeat(going: Callable[[Any], Tensor], step: Callable[[Any], Any], state: Any) -> Any:
    """Apply `step` while `going`: as a `lax.while_loop` in a trace, and in Python otherwise."""
    if isinstance(more := going(state), jax.core.Tracer):
        return jax.lax.while_loop(going, step, state)
    while more:
        more = going(state := step(state))
    return state


class Tile(NamedTuple):
    """The one shape of η for which a function of the rows is compiled: (classes, size).

    It holds the rows of one lane after those of another.
    """

    size: int
    double: bool = False  # whether it is in float64 whatever η is in

    @staticmethod
    def fitting(lanes: int, classes: int, rows: int, most: float = TILE) -> "Tile":
        """Few sizes, so that nearby shapes share one. It holds about `most` numbers at most."""
        size = even(lanes * bucket(rows + 128), max(min(most, TILE) // classes, 32))
        # At a power of two apart, the classes would compete for one set of the cache.
        return Tile(bucket(size) + 16)

    def rows(self, lanes: int) -> int:
        """A number of rows that suits a product, and with so many lanes fills whole tiles."""
        return -(-LEAST_ROWS * lanes // self.size) * self.size // lanes


def by_tiles(
    function: Callable[..., tuple[Tensor, ...]],
    static: Any,
    tile: Tile,
    *arrays: Tensor,
    wanted: slice = slice(None),
) -> list[Tensor]:
    """`function(static, *arrays)` under `jit`, for a function that treats each row on its own.

    The arrays and the results are (lanes, [classes,] rows), and any array but the first may have
    one lane for all. The function gets the classes first. On the host it gets them in tiles, so any
    number of lanes, rows and features shares one program.
    """
    count, classes, m = arrays[0].shape
    if not on_host(*arrays):
        whole = (jnp.broadcast_to(x, (count, *x.shape[1:])).swapaxes(0, -2) for x in arrays)
        return [x.swapaxes(0, -2) for x in function(static, *whole)[wanted]]
    dtype = F64 if tile.double else arrays[0].dtype
    program = _program(function, (static,), (tile.size, classes, dtype), ON_ONE_CORE)
    tiles = {id(x): x for x in arrays}
    tiles = {key: _in_tiles(x, count, tile.size, dtype) for key, x in tiles.items()}
    found = [
        list(map(np.asarray, program(*inputs)[wanted]))
        for inputs in zip(*(tiles[id(x)] for x in arrays), strict=True)
    ]
    joined = found[0] if len(found) == 1 else [np.concatenate(x, -1) for x in zip(*found)]  # noqa: B905
    return [x[..., : count * m].reshape(*x.shape[:-1], count, m).swapaxes(0, -2) for x in joined]


def _in_tiles(values: Host, count: int, size: int, dtype: np.dtype) -> Host:
    """(lanes or 1, [classes,] rows) → (tiles, [classes,] size), filled up with zeros."""
    classes, m = values.shape[1:-1], values.shape[-1]
    tiles = max(-(-count * m // size), 1)
    out = aligned((*classes, tiles * size), dtype)
    out[..., : count * m].reshape(*classes, count, m)[:] = values.swapaxes(0, -2)
    out[..., count * m :] = 0
    out = out.reshape(*classes, tiles, size).swapaxes(0, -2)
    if out.flags.c_contiguous:
        return out
    np.copyto(apart := aligned(out.shape, dtype), out)
    return apart
