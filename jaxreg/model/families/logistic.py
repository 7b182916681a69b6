"""Two classes, as 0 and 1."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import expit

from jaxreg.model.families.likelihood import Domain, Likelihood, Measure, Weights
from jaxreg.runtime.arrays import Tensor, namespace, on_host


@jax.custom_jvp
def _log1p(u: Array) -> Array:
    """log(1 + u) to rounding for 0 ≤ u ≤ 1, as the series of 2·artanh(u / (2 + u)).

    On a CPU, XLA takes float64 logarithms one at a time, and this series many at once.
    """
    s = jax.lax.div(u, jax.lax.add(u, u.dtype.type(2)))
    square, total = jax.lax.mul(s, s), u.dtype.type(0)
    for k in reversed(range(17 if s.dtype == np.float64 else 8)):
        total = jax.lax.add(jax.lax.mul(total, square), s.dtype.type(2 / (2 * k + 1)))
    return jax.lax.mul(s, total)


_log1p.defjvps(lambda tangent, _, u: tangent / (1 + u))


def loss(eta: Array, y: Array) -> Array:
    # softplus(η) − yη, mirrored for η > 0. Both branches are exact identities, so every derivative
    # is right at η = 0, and the tiny slopes of well-separated rows do not cancel.
    positive = eta > 0
    return _log1p(jnp.exp(jnp.where(positive, -eta, eta))) + jnp.where(positive, 1 - y, -y) * eta


def mean(eta: Tensor) -> Tensor:
    return expit(eta) if on_host(eta) else jax.nn.sigmoid(eta)


def start(y: Tensor, rows: Weights, offset: Tensor) -> Tensor:
    odds = rows.mean(y) / rows.mean(1 - y)
    return (namespace(odds).log(odds) - rows.mean(offset[:, 0]))[None, :, None]


LOGISTIC = Likelihood(
    "logistic",
    loss,
    mean,
    start,
    Measure("log loss", metric="neg_log_loss"),
    Domain("labels 0 and 1", 0, 1),
    rate=1,
    max_curvature=0.25,
    classifies=True,
)
