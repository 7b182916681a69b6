"""The one objective, J(θ), as a pure JAX function."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxreg.model.families import Likelihood
from jaxreg.model.penalty import penalty
from jaxreg.runtime.arrays import matmul


class Arrays(NamedTuple):
    """The arguments of a pure function, in one dtype and with their defaults filled in."""

    X: Array  # (m, n)
    y: Array  # (m,) or (m, targets)
    weight: Array  # (m,)
    factor: Array  # (n,), or the penalty matrix
    offset: Array  # (m, 1) or (m, outputs)


def objective(likelihood: Likelihood, theta: Array, data: Arrays, lam: Array) -> Array:
    """J(θ), summed over targets."""
    X, y, weight, factor, offset = data
    theta = theta.reshape(len(theta), -1)
    eta = (theta[0] + matmul(X, theta[1:]) + offset).T
    if likelihood.joint:
        known = (y >= 0) & (y < len(eta))
        loss = jnp.where(known, likelihood.weighted_loss(eta, y, weight), jnp.nan)
    else:
        loss = likelihood.weighted_loss(eta[None], y.T, weight)
    spare_intercept = jnp.pad(factor, (1, 0))
    ridge = jnp.reshape(lam, (-1, 1, *[1] * factor.ndim)) * spare_intercept[None, None]
    return (loss.sum() + penalty(ridge, theta.T[:, None]).sum()) / weight.sum()
