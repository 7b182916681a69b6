"""The obvious JAX program: Adam on the cost, vmapped over λ, one fold after another."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks.problem import Answer, Problem

STEPS = 500
Parameters = tuple[jax.Array, jax.Array]


def version() -> str:
    return optax.__version__


def run(problem: Problem) -> Answer:
    family, X, y, lams, folds = problem
    Y = np.eye(problem.outputs)[y] if family == "softmax" else y.reshape(len(y), -1)
    trains = [np.ones(len(y)), *(folds != fold for fold in np.unique(folds))]
    with jax.enable_x64(X.dtype == np.float64):
        arrays = [jnp.asarray(array, X.dtype) for array in (X, Y, lams, np.array(trains))]
        coef, loss = jax.device_get(_cross_validate(family, *arrays))
    return Answer(lams[loss.argmin(axis=0)], lambda: coef[problem.probes])


def _loss(family: str, eta: jax.Array, Y: jax.Array) -> jax.Array:
    """``(rows, targets)``."""
    if family == "softmax":
        return optax.softmax_cross_entropy(eta, Y)[:, None]
    if family == "logistic":
        return optax.sigmoid_binary_cross_entropy(eta, Y)
    return optax.l2_loss(eta, Y) if family == "linear" else jnp.exp(eta) - Y * eta


@partial(jax.jit, static_argnames="family")
def _cross_validate(
    family: str, X: jax.Array, Y: jax.Array, lams: jax.Array, trains: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Coefficients for ``trains[0]``, and the held-out loss ``(lams, targets)`` of all the rest."""
    X = X - X.mean(axis=0)
    optimizer = optax.adam(optax.cosine_decay_schedule(0.5 / X.shape[1] ** 0.5, STEPS))

    def loss(parameters: Parameters, weight: jax.Array) -> jax.Array:
        intercept, coef = parameters
        return (weight[:, None] * _loss(family, X @ coef + intercept, Y)).sum(axis=0)

    def fit(lam: jax.Array, train: jax.Array) -> tuple[jax.Array, jax.Array]:
        def cost(parameters: Parameters) -> jax.Array:
            penalty = lam / 2 * jnp.sum(parameters[1] ** 2)
            return (loss(parameters, train).sum() + penalty) / train.sum()

        def step(_: int, carry: tuple[Parameters, optax.OptState]) -> tuple:
            parameters, state = carry
            updates, state = optimizer.update(jax.grad(cost)(parameters), state)
            return optax.apply_updates(parameters, updates), state

        intercept = Y.mean(axis=0) if family == "linear" else jnp.zeros_like(Y[0])
        start = intercept, jnp.zeros((X.shape[1], Y.shape[1]), X.dtype)
        parameters, _ = jax.lax.fori_loop(0, STEPS, step, (start, optimizer.init(start)))
        return parameters[1], loss(parameters, 1 - train)

    coef, held_out = jax.lax.map(lambda train: jax.vmap(fit, (0, None))(lams, train), trains)
    return coef[0], held_out.sum(axis=0)
