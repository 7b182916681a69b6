"""Stand-ins for the lanes' Hessians, from one that many lanes share to each lane's own.

Each kind has `measure`, a block's share of some sums, and `build`, which factorises their total.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreg.data.arrays import noise
from jaxreg.families import Likelihood
from jaxreg.objective import matmul
from jaxreg.solvers.quasi_newton import Goal, Rows, Scales, predictors
from jaxreg.solvers.spectral import diagonalise


def _scales(likelihood: Likelihood, eta: Array, rows: Rows, curvature: Array) -> Scales:
    loss = likelihood.weighted_loss(eta, rows.y, rows.weight)
    slope = jnp.abs(likelihood.slope(eta, rows.y, rows.weight)) + jnp.abs(curvature * eta)
    return Scales(
        jnp.abs(loss).sum(axis=-1),
        slope.sum(axis=(0, -1)),
        jnp.moveaxis(curvature.sum(axis=-1), 0, 2),
    )


def row_hessians(likelihood: Likelihood, eta: Any, rows: Rows) -> Array:
    """(classes, *η): each row's Hessian in η."""
    along = jnp.eye(len(eta)).reshape(len(eta), -1, *[1] * (eta.ndim - 1))
    return jax.vmap(lambda unit: likelihood.curvature(eta, rows.y, rows.weight, unit))(along)


def _row_curvature(likelihood: Likelihood, eta: Array, rows: Rows) -> Array:
    """The diagonal of each row's Hessian in η: exact for one class, unbiased for many."""
    signs = np.sign(noise(len(eta), 1, 1, eta.shape[-1])).astype(eta.dtype) if len(eta) > 1 else 1.0
    return signs * likelihood.curvature(eta, rows.y, rows.weight, signs)


class Shared(NamedTuple):
    """One Gram matrix G per λ serves every problem and class, as curvature·G + λF.

    It is diagonalised, so it also serves the neighbouring λ.
    """

    basis: Array  # (λ, width, width)
    fit: Array  # (λ, width)
    penalty: Array  # (λ, width)
    scales: Scales

    @staticmethod
    def measure(likelihood: Likelihood, block: Any, rows: Rows, theta: Array, share: Array) -> Any:
        """For a single λ. `share` (problems,) weighs the problems against each other."""
        eta = predictors(block, rows, theta)
        curvature = _row_curvature(likelihood, eta, rows)
        pooled = curvature * share[:, None]
        pooled = jnp.where(jnp.isfinite(pooled) & (pooled > 0), pooled, 0).sum(axis=(0, 1, 2))
        return block.rough_gram(pooled), pooled.sum(), _scales(likelihood, eta, rows, curvature)

    @staticmethod
    def build(sums: Any, goal: Goal, rounding: Array) -> "Shared":
        gram, total, scales = sums
        # The ridge covers float32's rounding, so that the matrix stays positive definite.
        gram = (gram + jnp.diag(2e-7 * jnp.abs(gram).sum(axis=0))) / total
        anchor = jnp.nanmedian(goal.lams / scales.curvature.mean(axis=-1))
        axes = diagonalise(gram, goal.factor.mean(axis=0), anchor)
        return Shared(*(part[None] for part in axes), scales)  # type: ignore[call-arg]

    def apply(self, grad: Array, lams: Array) -> Array:
        count, _, classes, width = grad.shape
        coords = matmul(grad.reshape(count, -1, width), self.basis).reshape(grad.shape)
        step = _divide(coords, self.scales, self.fit, lams, self.penalty[:, None, None])
        return matmul(step.reshape(count, -1, width), self.basis.mT).reshape(grad.shape)

    def doubt(self) -> float:
        return 0.0


def _divide(grad: Array, scales: Scales, fit: Array, lams: Array, penalty: Array) -> Array:
    """Solve a diagonal model, keeping the sum over softmax's classes at zero."""
    classes = grad.shape[2]
    curvature = scales.curvature[..., None] * classes / max(classes - 1, 1)
    inverse = 1 / (curvature * fit[:, None, None] + lams[..., None, None] * penalty)
    if classes > 1:
        grad -= (grad * inverse).sum(axis=2, keepdims=True) / inverse.sum(axis=2, keepdims=True)
    return grad * inverse


class Exact(NamedTuple):
    """Each lane's own Hessian, scaled to a unit diagonal and factorised."""

    lower: Array  # (λ, problems, classes·width, classes·width), NaN where it is singular
    stretch: Array  # (λ, problems, classes·width)
    blur: Array  # like θ: what the gradient's rounding does to the step
    scales: Scales

    @staticmethod
    def measure(likelihood: Likelihood, block: Any, rows: Rows, theta: Array, share: Array) -> Any:
        eta = predictors(block, rows, theta)
        pairs = row_hessians(likelihood, eta, rows)
        diagonal = jnp.moveaxis(jnp.diagonal(pairs), -1, 0)
        squares = (likelihood.slope(eta, rows.y, rows.weight) ** 2).sum(axis=(0, -1))
        return block.grams(pairs), squares, _scales(likelihood, eta, rows, diagonal)

    @staticmethod
    def build(sums: Any, goal: Goal, rounding: Array) -> "Exact":
        grams, squares, scales = sums
        classes, _, count, problems, width, _ = grams.shape
        size = classes * width
        hessian = grams.transpose(2, 3, 0, 4, 1, 5).reshape(count, problems, size, size)
        ridge = jnp.tile(goal.ridge[:, :, 0], classes)
        hessian += ridge[..., None] * jnp.eye(size, dtype=hessian.dtype)
        diagonal = jnp.diagonal(hessian, axis1=2, axis2=3)
        if classes > 1:
            # The loss ignores a shift common to all classes. Charging for it changes no step.
            charge = jnp.tile(
                diagonal.reshape(count, problems, classes, width).min(axis=2), classes
            )
            hessian += charge[..., None] * np.tile(
                np.eye(width, dtype=hessian.dtype), (classes, classes)
            )
        stretch = jax.lax.rsqrt(diagonal)
        hessian *= stretch[..., None] * stretch[..., None, :]
        lower = jax.lax.linalg.cholesky(hessian, symmetrize_input=False)
        # A pivot at the level of rounding hides a direction in which θ could be anything.
        sound = jnp.diagonal(lower, axis1=2, axis2=3).min(axis=-1) ** 2 > 30 * goal.eps
        exact = Exact(lower, jnp.where(sound[..., None], stretch, jnp.nan), squares, scales)
        probe = noise(classes, width).astype(hessian.dtype)
        if classes > 1:
            probe -= probe.mean(axis=0)
        error = 4 * goal.eps * jnp.sqrt(squares)[..., None, None] * rounding * probe
        return exact._replace(blur=jnp.abs(exact.apply(error, goal.lams)))

    def apply(self, grad: Array, lams: Array) -> Array:
        flat = grad.reshape(self.stretch.shape) * self.stretch
        solved = jax.scipy.linalg.cho_solve((self.lower, True), flat[..., None])[..., 0]
        return (solved * self.stretch).reshape(grad.shape)

    def doubt(self) -> Array:
        return self.blur
