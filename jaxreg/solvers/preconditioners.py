"""Stand-ins for the lanes' Hessians, from one that many lanes share to each lane's own.

Each kind has `measure`, a block's share of some sums, and `build`, which factorises their total.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.linalg import helmert

from jaxreg.data.arrays import Host, noise, triangle_places
from jaxreg.families import Likelihood
from jaxreg.objective import matmul
from jaxreg.solvers.quasi_newton import Goal, Rows, Scales, predictors
from jaxreg.solvers.spectral import diagonalise

# A kind's `build` and an inverse's `apply`, compiled, for the loops that run on the host.
built = partial(jax.jit, static_argnums=0)(lambda kind, *args: kind.build(*args))
applied = jax.jit(lambda inverse, *args: inverse.apply(*args))


def measure_scales(likelihood: Likelihood, eta: Array, rows: Rows, curvature: Array) -> Scales:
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


def row_curvature(likelihood: Likelihood, eta: Array, rows: Rows) -> Array:
    """The diagonal of each row's Hessian in η: exact for one class, unbiased for many."""
    signs = np.sign(noise(len(eta), 1, 1, eta.shape[-1])).astype(eta.dtype) if len(eta) > 1 else 1.0
    return signs * likelihood.curvature(eta, rows.y, rows.weight, signs)


def _cushion(gram: Array) -> Array:
    """A ridge that covers float32's rounding, so that the matrix stays positive definite."""
    return 2e-7 * jnp.abs(gram).sum(axis=0)


def _definite(gram: Array) -> Array:
    return gram + jnp.diag(_cushion(gram))


def _anchor(goal: Goal, scales: Scales) -> Array:
    """A typical λ per unit of curvature, which one wild problem does not move."""
    return jnp.nanmedian(goal.lams / scales.curvature.mean(axis=-1))


class Shared(NamedTuple):
    """One Gram matrix G per λ serves every problem and class, as curvature·G + λF.

    It is diagonalised, so it also serves the neighbouring λ.
    """

    # Reading the basis takes most of a step, so it is kept in float32, with rows of unit length.
    basis: Array  # (λ, width, width)
    lengths: Array  # (λ, 1, 1, width)
    fit: Array  # (λ, width)
    sure: Array  # (λ, width): the part of `fit` that is neither rounding nor its cushion
    penalty: Array  # (λ, width)
    scales: Scales

    @staticmethod
    def measure(likelihood: Likelihood, block: Any, rows: Rows, theta: Array, share: Array) -> Any:
        """For a single λ. `share` (problems,) weighs the problems against each other."""
        eta = predictors(block, rows, theta)
        curvature = row_curvature(likelihood, eta, rows)
        sound = jnp.where(jnp.isfinite(curvature) & (curvature > 0), curvature, 0)
        pooled = matmul(jnp.broadcast_to(share, sound.shape[2]), sound).sum(axis=(0, 1))
        return (
            block.rough_gram(pooled),
            pooled.sum(),
            measure_scales(likelihood, eta, rows, curvature),
        )

    @staticmethod
    def build(sums: Any, goal: Goal, rounding: Array) -> "Shared":
        gram, total, scales = sums
        anchor = _anchor(goal, scales)
        basis, fit, penalty = diagonalise(_definite(gram) / total, goal.factor.mean(axis=0), anchor)
        sure = (fit - 1.5 * matmul(_cushion(gram) / total, basis**2)).clip(0)
        lengths = jnp.linalg.norm(basis, axis=1)
        basis = (basis / lengths[:, None]).astype(jnp.float32)
        lengths = lengths[None, None, None]
        return Shared(basis[None], lengths, fit[None], sure[None], penalty[None], scales)

    def apply(self, grad: Array, lams: Array) -> Array:
        coords = _rough_product(grad * self.lengths, self.basis)
        step = _divide(coords, self.scales, self.fit, lams, self.penalty[:, None, None])
        return _rough_product(step, self.basis.mT) * self.lengths

    def doubt(self) -> float:
        return 0.0

    def inflation(self, lams: Host) -> Host:
        """The most by which rounding may overstate a lane's curvature, as on near duplicates."""
        level = np.asarray(self.scales.curvature).mean(axis=-1, keepdims=True)
        fit, sure, penalty = (np.asarray(x)[:, None] for x in (self.fit, self.sure, self.penalty))
        ridge = lams[..., None] * penalty
        return ((level * fit + ridge) / (level * sure + ridge)).max(axis=-1)


def _rough_product(vectors: Array, basis: Array) -> Array:
    """Each λ's vectors times its float32 basis, scaled so that none underflows."""
    size = jnp.abs(vectors).max(axis=-1, keepdims=True) + jnp.finfo(vectors.dtype).tiny
    flat = (vectors / size).astype(basis.dtype).reshape(len(basis), -1, vectors.shape[-1])
    return matmul(flat, basis).reshape(vectors.shape) * size


def _divide(grad: Array, scales: Scales, fit: Array, lams: Array, penalty: Array) -> Array:
    """Solve a diagonal model, keeping the sum over softmax's classes at zero."""
    classes = grad.shape[2]
    curvature = scales.curvature[..., None] * classes / max(classes - 1, 1)
    inverse = 1 / (curvature * fit[:, None, None] + lams[..., None, None] * penalty)
    if classes > 1:
        grad -= (grad * inverse).sum(axis=2, keepdims=True) / inverse.sum(axis=2, keepdims=True)
    return grad * inverse


class TwoLevel(NamedTuple):
    """`Shared`, corrected by softmax's exact Hessian in the span Z of the classes' coefficients.

    Along those few directions the curvature is far from any shared Gram matrix, as it gathers at
    the boundaries between the classes. With M for `Shared`, the inverse is
    M⁻¹ + Z·[(ZᵀHZ)⁻¹ − (ZᵀMZ)⁻¹]·Zᵀ, which is positive definite whatever H is.
    """

    shared: Shared
    span: Array  # (λ, width, directions)
    basis: Array  # (λ, classes · directions, axes): those of ZᵀHZ, then those of ZᵀMZ
    fit: Array  # (λ, axes)
    penalty: Array  # (λ, axes)

    @property
    def scales(self) -> Scales:
        return self.shared.scales

    @staticmethod
    def measure(likelihood: Likelihood, block: Any, rows: Rows, theta: Array, share: Array) -> Any:
        """For a single λ, at the mean θ of the problems, which are the folds of one target."""
        counted = share[:, None, None] > 0
        centre = jnp.where(counted, theta[0], 0).sum(axis=0) / counted.sum()
        span = jnp.linalg.qr(jnp.concatenate([jnp.eye(1, centre.shape[1]), centre]).T)[0]
        eta = predictors(block, rows, centre[None, None])
        pooled = (share[:, None] * rows.weight).sum(axis=0)
        pairs = row_hessians(likelihood, eta, Rows(rows.y, (pooled > 0).astype(eta.dtype), None))
        diagonal = jnp.moveaxis(jnp.diagonal(pairs), -1, 0)
        scales = measure_scales(
            likelihood,
            jnp.broadcast_to(eta, (len(eta), 1, *rows.weight.shape)),
            rows,
            diagonal * rows.weight,
        )
        z, trace = block.predict(span.T), pooled * diagonal.sum(axis=(0, 1, 2)).clip(0)
        coarse = matmul(
            (pairs * pooled).reshape(-1, len(pooled)), (z[:, None] * z).reshape(-1, len(pooled)).T
        )
        # Only sums leave a pass, so the span leaves as a weighted one.
        return (block.rough_gram(trace), trace.sum(), scales), coarse, span * trace.sum()

    @staticmethod
    def build(sums: Any, goal: Goal, rounding: Array) -> "TwoLevel":
        (gram, total, scales), coarse, span = sums
        span, classes = span / total, scales.curvature.shape[-1]
        # ZᵀMZ is one pencil for all the problems only if they agree on the classes' shares.
        shares = scales.curvature.sum(axis=(0, 1)) / scales.curvature.sum()
        scales = scales._replace(curvature=scales.curvature.sum(axis=-1, keepdims=True) * shares)
        shared = Shared.build((gram, total, scales), goal, rounding)

        directions = span.shape[1]
        borrowed = jnp.kron(
            jnp.diag(shares * classes / (classes - 1)),
            matmul(span.T, matmul(_definite(gram), span)),
        )
        exact = coarse.reshape(classes, classes, directions, directions).swapaxes(1, 2)
        pair = jnp.stack([exact.reshape(borrowed.shape) + 1e-6 * borrowed, borrowed]) / total
        # Axes that sum to zero over the classes, and along which the penalty is diagonal.
        turn, factor = jax.lax.linalg.eigh(
            matmul(span.T * goal.factor.mean(axis=0), span), symmetrize_input=False
        )
        axes = jnp.kron(helmert(classes).T, turn)
        basis, fit, penalty = jax.vmap(diagonalise, (0, None, None))(
            matmul(axes.T, matmul(pair, axes)),
            jnp.tile(factor.clip(0), classes - 1),
            _anchor(goal, scales) / classes,
        )
        basis = matmul(axes, basis).swapaxes(0, 1).reshape(1, len(axes), -1)
        return TwoLevel(shared, span[None], basis, fit.reshape(1, -1), penalty.reshape(1, -1))

    def apply(self, grad: Array, lams: Array) -> Array:
        count, problems, classes, width = grad.shape
        coarse = matmul(grad.reshape(count, -1, width), self.span).reshape(count, problems, -1)
        level = self.scales.curvature.sum(axis=-1, keepdims=True)
        sign = np.repeat([1, -1], self.fit.shape[1] // 2)
        gain = sign / (level * self.fit[:, None] + lams[..., None] * self.penalty[:, None])
        step = matmul(matmul(coarse, self.basis) * gain, self.basis.mT)
        step = matmul(step.reshape(count, problems * classes, -1), self.span.mT)
        return self.shared.apply(grad, lams) + step.reshape(grad.shape)

    def doubt(self) -> float:
        return 0.0

    def inflation(self, lams: Host) -> Host:
        return self.shared.inflation(lams)


class Exact(NamedTuple):
    """Each lane's own Hessian, scaled to a unit diagonal and factorised."""

    # LAPACK reads by columns, so the upper factor reaches it without a copy.
    upper: Array  # (λ, problems, classes·width, classes·width), NaN where it is singular
    stretch: Array  # (λ, problems, classes·width)
    blur: Array  # like θ: what the gradient's rounding does to the step
    scales: Scales

    @staticmethod
    def measure(likelihood: Likelihood, block: Any, rows: Rows, theta: Array, share: Array) -> Any:
        eta = predictors(block, rows, theta)
        pairs = row_hessians(likelihood, eta, rows)
        diagonal = jnp.moveaxis(jnp.diagonal(pairs), -1, 0)
        squares = (likelihood.slope(eta, rows.y, rows.weight) ** 2).sum(axis=(0, -1))
        grams = block.grams(pairs[np.tril_indices(len(eta))])
        return grams, squares, measure_scales(likelihood, eta, rows, diagonal)

    @staticmethod
    def build(sums: Any, goal: Goal, rounding: Array) -> "Exact":
        grams, squares, scales = sums
        classes, (_, count, problems, width, _) = scales.curvature.shape[-1], grams.shape
        size = classes * width
        grams = grams[triangle_places(classes)]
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
        exact = Exact(lower.mT, jnp.where(sound[..., None], stretch, jnp.nan), squares, scales)
        probe = noise(classes, width).astype(hessian.dtype)
        if classes > 1:
            probe -= probe.mean(axis=0)
        error = 4 * goal.eps * jnp.sqrt(squares)[..., None, None] * rounding * probe
        return exact._replace(blur=jnp.abs(exact.apply(error, goal.lams)))

    def apply(self, grad: Array, lams: Array) -> Array:
        flat = grad.reshape(self.stretch.shape) * self.stretch
        # `cho_solve` would copy the factors, which takes longer than solving.
        solve = partial(jax.lax.linalg.triangular_solve, self.upper.mT, left_side=True, lower=True)
        solved = solve(solve(flat[..., None]), transpose_a=True)[..., 0]
        return (solved * self.stretch).reshape(grad.shape)

    def doubt(self) -> Array:
        return self.blur

    def inflation(self, lams: Host) -> Host:
        return np.ones(lams.shape)
