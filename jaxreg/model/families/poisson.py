"""Counts or rates, with a log link."""

import jax.numpy as jnp
from jax import Array

from jaxreg.model.families.likelihood import Domain, Likelihood, Measure, Weights, identity
from jaxreg.runtime.arrays import Tensor, namespace


def loss(eta: Array, y: Array) -> Array:
    return jnp.exp(eta) - y * eta


def mean(eta: Tensor) -> Tensor:
    return namespace(eta).exp(eta)


def saturated(y: Tensor) -> Tensor:
    xp = namespace(y)
    return y - y * xp.log(xp.where(y > 0, y, 1))


def start(y: Tensor, rows: Weights, offset: Tensor) -> Tensor:
    xp, top = namespace(y, rows.weight, offset), rows.max(offset[:, 0])[:, None]
    exposure = rows.mean(xp.exp(offset[:, 0] - top))
    return (xp.log(rows.mean(y) / exposure)[:, None] - top)[None]


POISSON = Likelihood(
    "poisson",
    loss,
    mean,
    start,
    Measure("deviance", 2, saturated, "neg_mean_poisson_deviance"),
    Domain("counts of at least 0", 0),
    rate=1,
    curvature_at=identity,
)
