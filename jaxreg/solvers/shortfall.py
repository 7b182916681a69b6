"""By what factor a borrowed Hessian understates a lane's error, judged by the lane's recent steps.

Each step is known, and so is the change that it made to the gradient, from which the preconditioner
would infer a step. L-BFGS spends its steps where the two disagree, so the worst blend of a few is
close to the worst direction of all. It is a lower bound, and the less exact the larger it is.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreg.data.arrays import Host
from jaxreg.objective import matmul
from jaxreg.solvers.quasi_newton import Goal, Preconditioner, State, each, yardstick


@jax.jit
def _inner_products(state: State, inverse: Preconditioner, goal: Goal) -> Array:
    """(2, λ, problems, history, history): of the true steps, and of the inferred ones."""
    inferred = jax.lax.map(lambda change: inverse.apply(change, goal.lams), state.changes)
    size = yardstick(state.theta, inverse.scales, goal)
    weights = jnp.sqrt(matmul(jnp.where(size > 0, size**-2, 0), goal.units**2))[:, :, None]
    steps = jnp.where(each(state.gains > 0), jnp.stack([state.moves, inferred]) * weights, 0)
    steps = jnp.moveaxis(steps.reshape(2, *state.gains.shape, -1), 1, 3)
    return matmul(steps, steps.mT)


def shortfall(state: State, inverse: Preconditioner, goal: Goal) -> Host:
    """(λ, problems): the largest ratio of true to inferred length. 0 for a lane with no steps."""
    products = np.asarray(_inner_products(state, inverse, goal))
    finite = np.isfinite(products).all(axis=(0, -2, -1))
    products = np.where(each(finite), products, 0)
    squares = np.diagonal(products, axis1=-2, axis2=-1)
    scale = np.where(squares[1] > 0, squares[1], np.inf) ** -0.5
    true, inferred = products * scale[..., None] * scale[..., None, :]
    # The Hessian changes along a step, in proportion to its length. Blends that cancel to less than
    # that, or to mere rounding, show nothing.
    inferred += np.eye(len(state.gains)) * (squares[0] + 1e-6)[..., None]
    root = np.linalg.inv(np.linalg.cholesky(inferred))
    largest = np.linalg.eigvalsh(root @ true @ root.mT)[..., -1]
    return np.where(finite, np.sqrt(np.abs(largest)), np.inf)
