"""Axes along which both the fit and the penalty are diagonal. One such basis serves every λ.

With VᵀAᵀWAV = diag(fit) and VᵀFV = diag(penalty), ridge regression is
θ(λ) = V · (VᵀAᵀWy) / (fit + λ·penalty). This module finds V from a Gram matrix. `kernel` finds it
for wide data, and `orthogonal` where either of them would lose too many digits.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import solve_triangular
from numpy.typing import DTypeLike

from jaxreg.data.arrays import EPS, Host, noise, product
from jaxreg.data.dense import DenseBlock
from jaxreg.data.design import Design
from jaxreg.data.layout import Layout
from jaxreg.objective import matmul

# Estimates of rounding error are random samples of it, so they are multiplied by this.
SAFETY = 10.0


@dataclass
class Spectrum:
    """The axes of one fold, as a `Frame`."""

    design: Design
    basis: Any  # (the design's width, axes)
    fit: Any  # (axes,)
    penalty: Any  # (axes,)
    # The relative error of the fit's entries, where the axes were checked at λ = 0.
    error: float = 0.0

    @property
    def shape(self) -> tuple[int, int]:
        return self.design.shape[0], len(self.fit)

    @cached_property
    def units(self) -> Host:
        return np.sqrt(self.design.units**2 @ np.square(self.basis))

    @property
    def rounding(self) -> Host:
        return self.units[-1]

    def take(self, index: Host, size: int) -> Any:
        return product(self.design.take(index, size), self.basis)

    @property
    def layout(self) -> Layout:
        return self.design.layout

    def load(self, rows: Host, dtype: DTypeLike = np.float64) -> DenseBlock:
        return DenseBlock(product(self.design.load(rows).matrix, self.basis).astype(dtype))

    def lift(self, coords: Any) -> Any:
        return _lift(coords, self.basis)


@jax.jit
def _lift(coords: Array, basis: Array) -> Array:
    return matmul(coords, basis.T)


def diagonalise(gram: Array, factor: Array, anchor: Array) -> tuple[Array, Array, Array]:
    """The basis, fit and penalty of the pencil gram + λ·diag(factor).

    The Cholesky factor at λ = `anchor` absorbs the columns' scales, which a plain `eigh` would turn
    into error, and it needs no special case for the intercept or other free columns. The result is
    most accurate near the anchor, and is NaN if the matrix is singular there.
    """
    lower = jax.lax.linalg.cholesky(gram + jnp.diag(anchor * factor), symmetrize_input=False)
    root = solve_triangular(lower, jnp.diag(jnp.sqrt(factor)), lower=True)
    square = matmul(root, root.T)
    failed = ~jnp.isfinite(square).all()
    vectors, penalty = jax.lax.linalg.eigh(jnp.where(failed, 0, square), symmetrize_input=False)
    penalty = jnp.maximum(penalty, 0)
    basis = solve_triangular(lower, vectors, lower=True, trans="T")
    return basis, jnp.maximum(1 - anchor * penalty, 0), penalty


@jax.jit
def _checked_axes(
    gram: Array, factor: Array, anchor: Array, lams: Array, units: Array, probe: Array
) -> tuple[Array, ...]:
    """The axes, and their error at each λ: how far a random θ moves on a round trip.

    A θ with unit entries in some norm measures the solver's error as an operator in that norm, so
    the estimate holds for every target.
    """
    basis, fit, penalty = diagonalise(gram, factor, anchor)
    theta = jnp.where(units > 0, probe / units, 0)  # (probes, norms, width)
    lams = lams[:, None, None, None]
    back = matmul(matmul(theta, gram) + lams * factor * theta, basis) / (fit + lams * penalty)
    moved = (matmul(back, basis.T) - theta) * units
    return basis, fit, penalty, jnp.sqrt((moved**2).sum(axis=-1).mean(axis=1)).max()


def gram_spectrum(
    design: Design, gram: Array, factor: Host, lams: Host, tol: float
) -> Spectrum | None:
    """The axes from AᵀWA, or None if they miss `tol` at some λ."""
    lams = np.unique(lams)
    ratios = np.diagonal(np.asarray(gram))[factor > 0] / factor[factor > 0]
    anchor = np.clip(np.median(ratios) if len(ratios) else 0.0, lams[0], lams[-1])
    sample = lams[np.linspace(0, len(lams) - 1, 6).round().astype(int)]
    probe = noise(2, 1, len(factor))
    basis, fit, penalty, moved = _checked_axes(gram, factor, anchor, sample, design.units, probe)
    error = SAFETY * max(float(moved), EPS)
    return Spectrum(design, basis, fit, penalty, error) if error <= tol else None


@jax.jit
def squared_errors(
    basis: Array,
    fit: Array,
    penalty: Array,
    coords: Array,
    lams: Array,
    held_out: tuple[Array, ...],
) -> Array:
    """(λ, targets): Σ w·(y − Aθ)² from the held-out rows' moments, at almost no cost per λ.

    With dᵢ = 1/(fitᵢ + λ·penaltyᵢ), the quadratic term is Σᵢⱼ cᵢdᵢ·Mᵢⱼ·cⱼdⱼ. Partial fractions
    split each dᵢdⱼ into a multiple of dᵢ plus a multiple of dⱼ, so the sum over j is taken once for
    all λ. Where two axes nearly coincide that would cancel, and dᵢdⱼ ≈ (dᵢ² + dⱼ²)/2 serves
    instead. Either way the relative error is below ε^⅔.
    """
    gram, cross, squares = held_out
    overlap = matmul(basis.T, matmul(gram, basis))
    mixed = penalty[:, None] * fit
    gap = mixed - mixed.T
    near = jnp.abs(gap) <= EPS ** (1 / 3) * (mixed + mixed.T) / 2
    far = jnp.where(near, 0, overlap * penalty[:, None] / jnp.where(near, 1, gap))
    d = 1 / (fit + lams[:, None] * penalty)
    first = 2 * coords * (matmul(coords, far.T) - matmul(cross, basis))
    second = coords * jax.lax.cond(
        near.sum() > len(near),
        lambda: matmul(coords, jnp.where(near, overlap, 0)),
        lambda: coords * jnp.diagonal(overlap),
    )
    return squares + matmul(d, first.T) + matmul(d**2, second.T)
