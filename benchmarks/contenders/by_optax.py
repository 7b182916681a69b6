"""What a user of JAX would write with optax."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks.case import Answer, Contender, Problem
from benchmarks.contenders.paths import DEFAULT_LAMS

TOL, MAX_ITER = 1e-4, 1000


def _mean_loss(theta: jax.Array, X: jax.Array, y: jax.Array, weight: jax.Array) -> jax.Array:
    eta = jnp.matmul(X, theta[1:], precision="highest") + theta[0]
    if theta.shape[1] == 1:
        return jnp.average(optax.sigmoid_binary_cross_entropy(eta[:, 0], y), weights=weight)
    return jnp.average(optax.softmax_cross_entropy_with_integer_labels(eta, y), weights=weight)


@jax.jit
def _fit(
    theta: jax.Array, X: jax.Array, y: jax.Array, train: jax.Array, lam: float
) -> tuple[jax.Array, jax.Array]:
    """θ, and its loss on the other rows."""

    def cost(theta: jax.Array) -> jax.Array:
        return _mean_loss(theta, X, y, train) + lam / 2 * (theta[1:] ** 2).sum() / train.sum()

    solver, get = optax.lbfgs(), optax.tree_utils.tree_get

    def step(carry: tuple) -> tuple:
        theta, state = carry
        value, grad = optax.value_and_grad_from_state(cost)(theta, state=state)
        change, state = solver.update(grad, state, theta, value=value, grad=grad, value_fn=cost)
        return theta + change, state

    def going(carry: tuple) -> jax.Array:
        count, grad = map(partial(get, carry[1]), ("count", "grad"))
        return (count == 0) | ((count < MAX_ITER) & (abs(grad).max() > TOL))

    theta = jax.lax.while_loop(going, step, (theta, solver.init(theta)))[0]
    return theta, _mean_loss(theta, X, y, 1 - train)


def lbfgs(problem: Problem) -> Answer:
    """L-BFGS down `LogisticRegressionCV`'s grid, fold by fold, with its stopping rule."""
    X, y, folds = jax.device_put((problem.X, problem.y, problem.folds))
    loss, paths = np.zeros(len(DEFAULT_LAMS)), []
    for fold, rows in enumerate(np.bincount(problem.folds)):
        theta, train = jnp.zeros((X.shape[1] + 1, problem.outputs)), (folds != fold) * 1.0
        paths.append([])
        for i, lam in enumerate(DEFAULT_LAMS):
            theta, held_out = _fit(theta, X, y, train, lam)
            loss[i] += float(held_out) * rows / len(X)
            paths[-1].append(theta)
    best = loss.argmin()
    coef = np.asarray(_fit(paths[0][best], X, y, (folds >= 0) * 1.0, DEFAULT_LAMS[best])[0])[1:]
    return Answer(DEFAULT_LAMS[best], lambda: coef, figures={"loss": loss[best]})


LBFGS = Contender(lbfgs, ("optax",), compiles=True, checked=False)
