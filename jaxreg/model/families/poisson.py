"""Counts or rates, with a log link."""

import jax.numpy as jnp
from jax import Array

from jaxreg.model.families.likelihood import Domain, Likelihood, Measure, identity, mean_of
from jaxreg.runtime.arrays import Tensor, namespace


def loss(eta: Array, y: Array) -> Array:
    return jnp.exp(eta) - y * eta


def saturated(y: Tensor) -> Tensor:
    xp = namespace(y)
    return y - y * xp.log(xp.where(y > 0, y, 1))


def start(y: Tensor, weight: Tensor, offset: Tensor) -> Tensor:
    xp = namespace(y, weight, offset)
    top = xp.where(weight > 0, offset[:, 0], -xp.inf).max(axis=-1, keepdims=True)
    exposure = mean_of(xp.exp(offset[:, 0] - top), weight)
    return (xp.log(mean_of(y, weight) / exposure)[:, None] - top)[None]


POISSON = Likelihood(
    "poisson",
    loss,
    jnp.exp,
    start,
    Measure("deviance", 2, saturated, "neg_mean_poisson_deviance"),
    Domain("counts of at least 0", 0),
    rate=1,
    curvature_at=identity,
)
