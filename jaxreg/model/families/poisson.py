"""Counts or rates, with a log link."""

import jax.numpy as jnp
from jax import Array

from jaxreg.model.families.likelihood import Domain, Likelihood, Measure, Weights, identity, x_log_x
from jaxreg.runtime.arrays import Tensor, namespace


def loss(eta: Array, y: Array) -> Array:
    return jnp.exp(eta) - y * eta


def mean(eta: Tensor) -> Tensor:
    return namespace(eta).exp(eta)


def saturated(y: Tensor) -> Tensor:
    return y - x_log_x(y)


def start(y: Tensor, rows: Weights, offset: Tensor) -> Tensor:
    return (namespace(y, rows.weight).log(rows.mean(y)) - rows.log_mean(1, offset[:, 0]))[
        None, :, None
    ]


POISSON = Likelihood(
    "poisson",
    loss,
    mean,
    start,
    Measure("deviance", 2, saturated, "neg_mean_poisson_deviance"),
    Domain("counts of at least 0", 0, instead="For any numbers, use family='linear'."),
    rate=1,
    curvature_at=identity,
)
