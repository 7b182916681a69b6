"""The axes of wide data, from the rows × rows kernel A·F⁻¹·Aᵀ of its penalised columns."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import DTypeLike
from scipy.linalg import solve_triangular

from jaxreg.data.arrays import EPS, Host, bucket, even, outer_gram, padded, slices, tile_size
from jaxreg.data.dense import DenseBlock
from jaxreg.data.design import Design, row_blocks
from jaxreg.data.layout import Layout
from jaxreg.objective import matmul
from jaxreg.solvers.spectral import SAFETY


@dataclass
class KernelSpectrum:
    """The axes of one fold, as a `Frame`: the free columns, then the kernel's eigenvectors.

    An axis is a combination of the training rows, so no features × axes matrix is formed.
    """

    kernel: "Kernel"
    matrix: Host  # (rows, axes): every row in these coordinates
    dual: Host  # (rows, axes): each axis as amounts of the rows
    free: Host  # (free columns, axes): each axis's coefficients on the free columns
    fit: Host
    penalty: Host
    error: float = 0.0

    @property
    def shape(self) -> tuple[int, int]:
        return self.matrix.shape

    @property
    def units(self) -> Host:
        return np.stack([np.sqrt(self.penalty / (self.penalty.max() or 1)), self.rounding])

    @property
    def rounding(self) -> Host:
        return np.ones(len(self.fit))

    def take(self, index: Host, size: int) -> Host:
        return padded(self.matrix[index], size)

    @property
    def layout(self) -> Layout:
        return self.kernel.design.layout.replicated()

    def load(self, rows: Host, dtype: DTypeLike = np.float64) -> DenseBlock:
        return DenseBlock(self.layout.put(self.matrix[rows].astype(dtype, copy=False), 0))

    def lift(self, coords: Any) -> Host:
        flat = np.asarray(coords).reshape(-1, len(self.fit))
        theta = self.kernel.design.combine(flat @ self.dual.T) * self.kernel.inverse
        theta[:, self.kernel.inverse == 0] = flat @ self.free.T
        return theta.reshape(*coords.shape[:-1], -1)


@jax.jit
def _add_kernel(total: Array, columns: Array) -> Array:
    return total + outer_gram(columns)


@jax.jit
def _eigen(kernel: Array, index: Array, root: Array, free: Array) -> tuple[Array, ...]:
    """Diagonalise the training rows' kernel, with the orthonormal `free` columns projected out.

    The free directions and the padding get a negative eigenvalue, which sorts them to the front.
    """
    tall = kernel[:, index] * root
    square = tall[index] * root[:, None]
    size = jnp.abs(square).sum(axis=0).max()
    mixed = matmul(square, free)
    below = jnp.trace(square) / len(square) + jnp.finfo(square.dtype).tiny
    inner = matmul(free.T, mixed) - below * jnp.eye(free.shape[1])
    half = matmul(matmul(free, inner) / 2 - mixed, free.T)
    square += half + half.T - jnp.diag(below * (root == 0))
    vectors, values = jax.lax.linalg.eigh(square, symmetrize_input=False)
    return values, vectors, matmul(tall, vectors), size


class Kernel:
    """The kernel for one set of penalty factors. Every fold that shares them shares it."""

    def __init__(self, design: Design, factor: Host) -> None:
        self.design, self.factor = design, factor
        self.inverse = np.divide(1, factor, out=np.zeros_like(factor), where=factor > 0)
        m, n = design.layout.shape
        size = even(n, max(min(design.layout.room, 2 * tile_size()) // m, min(m, 1024)))
        root = np.sqrt(self.inverse[design.first :])
        self.matrix: Any = np.zeros((m, m))
        for part in slices(n, size):
            self.matrix = _add_kernel(
                jax.block_until_ready(self.matrix), design.columns(part, size, root)
            )
        free = factor == 0
        self.free = np.ones((m, design.first))
        if design.first < free.sum() < m:
            blocks = row_blocks(np.arange(m), design.shape[1])
            self.free = np.concatenate(
                [design.take(rows, len(rows))[:, free] for rows, _ in blocks]
            )

    def spectrum(self, weight: Host, least_lam: float, tol: float) -> KernelSpectrum | None:
        """The axes for these row weights, or None if they miss `tol` at `least_lam`."""
        index = np.flatnonzero(weight)
        rows, count = len(index), int((self.factor == 0).sum())
        if count >= rows:
            return None
        total, root, size = weight.sum(), np.sqrt(weight[index]), bucket(rows)
        columns = root[:, None] * self.free[index]
        q, r = np.linalg.qr(columns)
        pivots = np.diagonal(r)
        if np.any(
            np.abs(pivots) * np.sqrt(tol) <= np.sqrt(SAFETY * EPS) * np.linalg.norm(columns, axis=0)
        ):
            return None
        q, r = q * np.sign(pivots), r * np.sign(pivots)[:, None]

        filled = np.pad(index, (0, size - rows))
        *parts, largest = _eigen(self.matrix, filled, padded(root, size), padded(q, size))
        values, vectors, images = (np.asarray(part)[..., size - rows + count :] for part in parts)
        rounding = EPS * float(largest)
        values = np.maximum(values, rounding)
        if not 0 < SAFETY * rounding <= tol * (values[0] + least_lam):
            return None

        # Every axis is scaled to a mean square of 1 over the training rows.
        stretch = np.sqrt(total) / values
        absorbed = q.T @ (root[:, None] * images[index]) * stretch
        free = solve_triangular(r, np.hstack([np.sqrt(total) * np.eye(count), -absorbed]))
        matrix = self.free @ free
        matrix[:, count:] += images * stretch
        matrix[index, count:] = vectors[:rows] * (np.sqrt(total) / root[:, None])
        dual = np.zeros_like(matrix)
        dual[index, count:] = root[:, None] * vectors[:rows] * stretch
        penalty = np.concatenate([np.zeros(count), total / values])
        return KernelSpectrum(self, matrix, dual, free, np.full(rows, total), penalty)
