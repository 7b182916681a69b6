"""Array plumbing: buffers that JAX takes without a copy, padded sizes and symmetric products."""

import math
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import DTypeLike, NDArray

from jaxreg.objective import matmul

Host = NDArray[Any]
EPS = float(np.finfo(np.float64).eps)

product = jax.jit(matmul)


def add_trees(a: Any, b: Any) -> Any:
    """Leaf by leaf. Two arrays on the host stay there."""
    return jax.tree.map(operator.add, a, b)


def tile_size() -> int:
    """How many numbers a temporary should hold: about a CPU's cache, or enough to fill a GPU."""
    return 1 << 21 if jax.default_backend() == "cpu" else 1 << 25


def aligned(shape: tuple[int, ...], dtype: DTypeLike = np.float64) -> Host:
    """An empty array on a 64-byte boundary, which JAX's CPU backend uses in place."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.empty(size + 64, np.uint8)
    start = -raw.ctypes.data % 64
    return raw[start : start + size].view(dtype).reshape(shape)


def padded(array: Host, size: int) -> Host:
    """`array` in float64, with rows of zeros added up to `size`."""
    out = aligned((size, *array.shape[1:]))
    out[: len(array)], out[len(array) :] = array, 0
    return out


def bucket(size: int) -> int:
    """Round up by a little, so that similar sizes share one compiled program."""
    step = max(32, 1 << max(size.bit_length() - 5, 0))
    return -(-size // step) * step


def even(count: int, most: float) -> int:
    """The size of the fewest equal parts of `count` that have at most `most` items, or one."""
    parts = -(-count // max(int(most), 1))
    return max(-(-count // max(parts, 1)), 1)


def slices(count: int, size: int) -> list[slice]:
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]


def noise(*shape: int) -> Host:
    """Fixed standard normal numbers, for probing errors. Results do not vary between runs."""
    return np.random.default_rng(0).standard_normal(shape)


def triangle_places(size: int) -> Host:
    """(size, size): each entry's place among the `tril_indices` of a symmetric matrix."""
    low, high = np.sort(np.indices((size, size)), axis=0)
    return high * (high + 1) // 2 + low


def outer_gram(a: Array) -> Array:
    """a·aᵀ. XLA does not use the symmetry, so large products are taken tile by tile.

    Mirroring a triangle with `where` would be simpler, but takes XLA's CPU backend many seconds to
    compile, and can overflow its stack.
    """
    count = min(len(a) // 96, 4)
    if count < 2:
        return matmul(a, a.T)
    strips = [a[part] for part in slices(len(a), 16 * math.ceil(len(a) / count / 16))]
    lower = [[matmul(row, other.T) for other in strips[: i + 1]] for i, row in enumerate(strips)]
    return jnp.block(
        [[*row, *(below[i].T for below in lower[i + 1 :])] for i, row in enumerate(lower)]
    )


@jax.jit
def _add_gram(total: Array, matrix: Array, weight: Array) -> Array:
    return total + outer_gram(matrix.T * jnp.sqrt(weight))


def add_gram(total: Any, matrix: Array, weight: Array) -> Any:
    """total + Aᵀ·diag(weight)·A, outside `jit`.

    On one CPU device NumPy reads the block in place, and its symmetric product takes half the time.
    """
    if [device.platform for device in matrix.devices()] != ["cpu"]:
        return _add_gram(total, matrix, weight)
    root = np.sqrt(np.trim_zeros(np.asarray(weight), "b"))[:, None]
    rows = np.asarray(matrix)[: len(root)]
    rows = rows if (root == 1).all() else rows * root
    return total + rows.T @ rows
