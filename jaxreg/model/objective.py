"""The one objective, J(θ), as a pure JAX function."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxreg.model.families import Likelihood
from jaxreg.model.penalty import penalty
from jaxreg.runtime.arrays import matmul


def cost(
    likelihood: Likelihood,
    predict: Callable[[Array], Array],
    theta: Array,
    offset: Array,
    y: Array,
    weight: Array,
    ridge: Array,
    basis: Array | None = None,
    counts: Array | None = None,
) -> tuple[Array, Array]:
    """m·J of one lane, and each row's loss.

    θ is (classes, width), and `predict` multiplies it by the rows. `ridge` is λ times each column's
    penalty factor, with the mask that spares θ₀: its entry is 0. Only the rows that `counts` marks
    have derivatives, and by default those are the ones with weight.
    """
    counts = weight > 0 if counts is None else counts
    losses = likelihood.masked_loss(predict(theta) + offset, y, counts)
    fit = (weight * jnp.where(counts, losses, 0)).sum()
    return fit + penalty(ridge[None], theta[None], basis)[0], losses


class Arrays(NamedTuple):
    """The arguments of a pure function, in one dtype and with their defaults filled in."""

    X: Array  # (m, n)
    y: Array  # (m,) or (m, targets)
    weight: Array  # (m,)
    factor: Array  # (n,), or the penalty matrix
    offset: Array  # (m, 1) or (m, outputs)


def objective(likelihood: Likelihood, theta: Array, data: Arrays, lam: Array) -> Array:
    """J(θ), summed over targets, for θ (1 + features[, targets or classes])."""
    X, y, weight, factor, offset = data
    theta, y = theta.reshape(len(theta), -1).T, y.reshape(len(y), -1).T
    offset = jnp.broadcast_to(offset.T, (len(theta), len(X)))
    # Softmax is one lane of several classes. Otherwise each target is a lane.
    theta, offset = (x[None] if likelihood.joint else x[:, None] for x in (theta, offset))
    lam = jnp.broadcast_to(lam, len(y)).reshape(-1, 1, *[1] * factor.ndim)
    spare_intercept = jnp.pad(factor, (1, 0))
    lane = partial(cost, likelihood, lambda theta: theta[:, :1] + matmul(theta[:, 1:], X.T))
    costs, _ = jax.vmap(lane, (0, 0, 0, None, 0))(theta, offset, y, weight, lam * spare_intercept)
    if likelihood.joint:
        costs = jnp.where(((y >= 0) & (y < theta.shape[1]) | (weight == 0)).all(), costs, jnp.nan)
    return costs.sum() / weight.sum()
