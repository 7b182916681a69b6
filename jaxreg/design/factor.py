"""Inverses of positive definite matrices, from their Cholesky factors."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy.linalg import get_lapack_funcs, lapack

from jaxreg.design.dense import outer
from jaxreg.design.threads import scipy_lapack
from jaxreg.runtime.arrays import ROUNDING, Host, Tensor, matmul, namespace, on_host
from jaxreg.runtime.programs import for_each_matrix

# The smallest halves that repay their products.
HALVED = 48


class Inverse(NamedTuple):
    """H⁻¹ = S·Wᵀ·W·S for some matrices H, where S·H·S has a unit diagonal.

    A matrix that is singular to rounding gets a root of NaN.
    """

    root: Tensor  # (..., size, size): W
    scale: Tensor  # (..., size): S
    spread: Tensor  # (..., size): the diagonal of WᵀW

    @staticmethod
    def of(matrices: Tensor, ridge: Tensor) -> "Inverse":
        """For H = matrices + diag(ridge). The ridge may have more range than the matrices."""
        xp, dtype = namespace(matrices, ridge), matrices.dtype
        scale = (xp.diagonal(matrices, axis1=-2, axis2=-1) + ridge) ** -0.5
        unit = matrices * scale.astype(dtype)[..., None]
        unit *= scale.astype(dtype)[..., None, :]
        root = _inverse_root(unit)
        inverse = Inverse(root, scale, _column_squares(root))
        sound = inverse.spread.max(axis=-1, initial=0) * np.finfo(dtype).eps < 1 / 32
        sound &= xp.isfinite(scale).all(axis=-1)
        if on_host(sound) and sound.all():
            return inverse
        return inverse._replace(root=xp.where(sound[..., None, None], root, xp.nan))

    @property
    def inexact(self) -> Tensor:
        """The most by which rounding may have changed H, as a share of it in any direction."""
        eps = ROUNDING * np.finfo(self.root.dtype).eps / np.finfo(np.float64).eps
        return float(eps) * self.spread.sum(axis=-1)

    @property
    def diagonal(self) -> Tensor:
        return self.spread * self.scale**2

    @property
    def whitening(self) -> Tensor:
        """W·S."""
        return self.root * self.scale[..., None, :]

    def times(self, vectors: Tensor) -> Tensor:
        """(..., count, size)."""
        xp, scale = namespace(vectors, self.root), self.scale[..., None, :]
        scaled = vectors * scale
        size = xp.abs(scaled).max(axis=-1, keepdims=True) + xp.finfo(scaled.dtype).tiny
        half = matmul((scaled / size).astype(self.root.dtype, copy=False), self.root.mT)
        return (matmul(half, self.root) * size * scale).astype(vectors.dtype, copy=False)


def _traced_root(unit: Tensor) -> Tensor:
    identity = jnp.broadcast_to(jnp.eye(unit.shape[-1], dtype=unit.dtype), unit.shape)
    lower = jax.lax.linalg.cholesky(unit + identity * (1 - unit), symmetrize_input=False)
    return jax.lax.linalg.triangular_solve(lower, identity, left_side=True, lower=True)


def _inverse_root(unit: Tensor) -> Tensor:
    """That of the lower Cholesky factor, with ones on the diagonal. The host works in place."""
    if not on_host(unit):
        return for_each_matrix(_traced_root, unit)
    unit = np.ascontiguousarray(unit)
    np.einsum("...ii->...i", unit)[...] = 1
    potrf, trtri = get_lapack_funcs(("potrf", "trtri"), (unit,))
    with scipy_lapack(unit.shape[-1]):
        for matrix in unit.reshape(-1, *unit.shape[-2:]) if unit.size else ():
            # LAPACK reads by columns, so a transpose reaches it without a copy.
            if potrf(matrix.T, lower=0, overwrite_a=1)[1] or trtri(matrix.T, overwrite_c=1)[1]:
                matrix[:] = np.nan
    return unit


def cholesky_solver(matrix: Tensor) -> Callable[[Tensor], Tensor]:
    """What solves with a positive definite matrix, and gives NaN for any other. The host works in
    place.
    """
    if not on_host(matrix):
        return partial(jax.scipy.linalg.cho_solve, (jnp.linalg.cholesky(matrix), True))
    with scipy_lapack(len(matrix)):
        factor, failed = lapack.dpotrf(matrix.T, overwrite_a=1, clean=0)
    return lambda rhs: rhs * np.nan if failed or not rhs.size else lapack.dpotrs(factor, rhs)[0]


def shifted_inverse(matrix: Tensor) -> Tensor:
    """(M + I)⁻¹ itself, or NaN, for a semi-definite M.

    The host goes by halves, in NumPy's products, since SciPy's LAPACK would hold the GIL.
    """
    if not on_host(matrix):
        return outer(Inverse.of(matrix, jnp.ones(len(matrix), matrix.dtype)).whitening.T)
    matrix = matrix.copy()
    matrix.flat[:: len(matrix) + 1] += 1
    _to_inverse_root(matrix)
    _to_square(matrix)
    return matrix


def _to_inverse_root(matrix: Tensor) -> None:
    """From the lower triangle of H to the lower triangular W, with WᵀW = H⁻¹."""
    if (half := len(matrix) // 2) < HALVED:
        matrix[:] = Inverse.of(matrix, np.zeros(len(matrix), matrix.dtype)).whitening
        return
    first, below, last = matrix[:half, :half], matrix[half:, :half], matrix[half:, half:]
    _to_inverse_root(first)
    lower = below @ first.T
    last -= lower @ lower.T
    _to_inverse_root(last)
    np.matmul(-last, lower @ first, out=below)
    matrix[:half, half:] = 0


def _to_square(root: Tensor) -> None:
    """From a lower triangular W to WᵀW."""
    if (half := len(root) // 2) < HALVED:
        root[:] = root.T @ root
        return
    first, below, last = root[:half, :half], root[half:, :half], root[half:, half:]
    _to_square(first)
    first += below.T @ below
    below[:] = last.T @ below
    root[:half, half:] = below.T
    _to_square(last)


def _column_squares(root: Tensor) -> Tensor:
    return np.einsum("...ij,...ij->...j", root, root) if on_host(root) else (root**2).sum(axis=-2)


def square_root(matrix: Host) -> Host:
    """L with LᵀL = `matrix`, for semi-definite ones along the last two axes, of any scales."""
    scale = np.sqrt(np.diagonal(matrix, axis1=-2, axis2=-1))[..., None, :]
    unit = np.where(scale > 0, scale, 1)
    values, vectors = np.linalg.eigh(np.nan_to_num(matrix / unit / unit.mT))
    return np.sqrt(np.maximum(values, 0))[..., None] * vectors.mT * scale
