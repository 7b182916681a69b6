"""Several classes, as their numbers from 0."""

import jax
import jax.numpy as jnp
from jax import Array
from scipy.special import softmax

from jaxreg.model.families.likelihood import Domain, Likelihood, Measure, Weights
from jaxreg.runtime.arrays import Tensor, namespace, on_host


def loss(eta: Array, y: Array) -> Array:
    # logsumexp(η) − η_y, with the subtraction inside, where it does not cancel.
    classes = jnp.arange(len(eta), dtype=eta.dtype).reshape(-1, *[1] * (eta.ndim - 1))
    chosen = classes == jnp.broadcast_to(y, eta.shape)
    own = jnp.where(chosen, eta, 0).sum(axis=0)
    lead = jax.lax.stop_gradient(eta.max(axis=0) - own)
    others = jnp.where(chosen, 0, jnp.exp(eta - (own + lead)[None]))
    return jnp.log(others.sum(axis=0) + jnp.exp(-lead)) + lead


def mean(eta: Tensor) -> Tensor:
    return (softmax if on_host(eta) else jax.nn.softmax)(eta, axis=0)


def start(y: Tensor, rows: Weights, offset: Tensor) -> Tensor:
    xp, classes = namespace(y, rows.weight, offset), range(offset.shape[1])
    shares = xp.stack([rows.mean(y == k) for k in classes], axis=1)
    eta = xp.log(shares) - rows._replace(weight=rows.weight[:, None]).mean(offset)
    middle = xp.where(shares > 0, eta, 0).mean(axis=1, keepdims=True)
    return (eta - middle)[None]


SOFTMAX = Likelihood(
    "softmax",
    loss,
    mean,
    start,
    Measure("log loss", metric="neg_log_loss"),
    Domain("class indices", 0),
    # The factor is at most exp(max Δη − min Δη).
    rate=2**0.5,
    max_curvature=0.5,
    classifies=True,
    joint=True,
)
