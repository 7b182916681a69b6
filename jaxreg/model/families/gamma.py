"""Positive amounts whose spread grows with their mean, with a log link."""

import jax.numpy as jnp
from jax import Array

from jaxreg.model.families import poisson
from jaxreg.model.families.likelihood import Domain, Likelihood, Measure, Weights
from jaxreg.runtime.arrays import Tensor, namespace


def loss(eta: Array, y: Array) -> Array:
    return y * jnp.exp(-eta) + eta


def saturated(y: Tensor) -> Tensor:
    xp = namespace(y)
    return 1 + xp.log(xp.where(y > 0, y, 1))


def start(y: Tensor, rows: Weights, offset: Tensor) -> Tensor:
    return rows.log_mean(y, -offset[:, 0])[None, :, None]


GAMMA = Likelihood(
    "gamma",
    loss,
    poisson.mean,
    start,
    Measure("deviance", 2, saturated, "neg_mean_gamma_deviance"),
    Domain(
        "positive numbers",
        0,
        excludes_low=True,
        instead="For amounts with zeros use family=jaxreg.Tweedie(1.5), and for any numbers "
        "'linear'.",
    ),
    rate=1,
    dispersed=True,
)
