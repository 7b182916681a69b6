"""jaxreg's default search for a card, with a check of its answer that shares none of its code."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import jaxreg
from benchmarks.libraries.jaxreg_cv import version as version
from benchmarks.problem import Answer, Problem

BLOCK, PRODUCTS = 20_000, 300


def run(problem: Problem, jit: bool | None) -> Answer:
    family, X, y, _, folds = problem
    result = jaxreg.cross_validate(X, y, cv=folds, family=family, jit=jit, progress=False)
    converged = bool(result.converged.all() and result.sweep.converged.all())

    def checks() -> dict[str, float]:
        return {"loss": result.mean_loss.min(), "error": newton_step(X, y, result.best)}

    return Answer(result.best_lam, lambda: result.best.coef, converged=converged, checks=checks)


@jax.jit
def _block(X: jax.Array, y: jax.Array, theta: jax.Array, along: jax.Array | None) -> jax.Array:
    """The loss's gradient, or its Hessian times `along`, both derived by hand."""
    A, binary = jnp.pad(X.astype(float), ((0, 0), (1, 0)), constant_values=1), theta.shape[1] == 1
    mean = (jax.nn.sigmoid if binary else jax.nn.softmax)(A @ theta)
    if along is None:
        return A.T @ (mean - (y[:, None] == jnp.arange(theta.shape[1]) + binary))
    moved = mean * (A @ along)
    return A.T @ (moved - mean * moved.sum(axis=1, keepdims=True))


@jax.enable_x64(True)
def newton_step(X: np.ndarray, y: np.ndarray, fit: jaxreg.Fit) -> float:
    """Its size as a share of the coefficients', by conjugate gradients in float64."""
    coef = fit.coef.reshape(len(fit.coef), -1).astype(float)
    theta = jnp.asarray(np.vstack([np.reshape(fit.intercept, (1, -1)), coef]))
    ridge = jnp.asarray(fit.lam * (np.arange(len(theta)) > 0))[:, None]
    blocks = [jax.device_put((X[i : i + BLOCK], y[i : i + BLOCK])) for i in range(0, len(X), BLOCK)]

    def total(along: jax.Array | None) -> jax.Array:
        return sum(_block(*block, theta, along) for block in blocks)

    # A sample's Gram matrix, at the rows' mean curvature, stands in for each class's Hessian.
    A = np.pad(X[:: len(X) // BLOCK + 1].astype(float), ((0, 0), (1, 0)), constant_values=1)
    level = total(jnp.zeros_like(theta).at[0, 0].set(1))[0, 0]
    near = partial(jnp.matmul, jnp.linalg.inv(level * A.T @ A / len(A) + jnp.diag(ridge[:, 0])))
    residual = total(None) + ridge * theta
    if coef.shape[1] > 1:  # No step removes rounding that is common to the classes' intercepts.
        residual = residual.at[0].add(-residual[0].mean())
    step, direction = 0 * theta, near(residual)
    first = energy = jnp.vdot(residual, direction)
    for _ in range(PRODUCTS):
        if energy <= 1e-6 * first:
            return float(jnp.linalg.norm(step[1:]) / np.linalg.norm(coef))
        image = total(direction) + ridge * direction
        length = energy / jnp.vdot(direction, image)
        step, residual = step + length * direction, residual - length * image
        before, energy = energy, jnp.vdot(residual, smoothed := near(residual))
        direction = smoothed + energy / before * direction
    return np.inf
