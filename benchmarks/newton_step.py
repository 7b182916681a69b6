"""The error of a linear, logistic or softmax fit whose data is too large for the reference.

It is the size of one Newton step from the fit, and shares none of jaxreg's code.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import jaxreg

BLOCK, PRODUCTS = 20_000, 300


@partial(jax.jit, static_argnums=0)
def _block(
    linear: bool, X: jax.Array, y: jax.Array, theta: jax.Array, along: jax.Array | None
) -> jax.Array:
    """The loss's gradient, or its Hessian times `along`, both derived by hand."""
    A, binary = jnp.pad(X.astype(float), ((0, 0), (1, 0)), constant_values=1), theta.shape[1] == 1
    if linear:
        return A.T @ (A @ theta - y[:, None] if along is None else A @ along)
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
    blocks = [(X[i : i + BLOCK], y[i : i + BLOCK]) for i in range(0, len(X), BLOCK)]
    if not isinstance(X, np.memmap):
        blocks = jax.device_put(blocks)

    def total(along: jax.Array | None) -> jax.Array:
        parts = (_block(fit.family == "linear", *block, theta, along) for block in blocks)
        return sum(map(jax.block_until_ready, parts))  # Or a file's blocks would pile up.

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
