"""The families. Each is one loss; its slope and curvature come from autodiff."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import xlogy


def identity(eta: Array) -> Array:
    return eta


@dataclass(frozen=True)
class Family:
    """A model of your own, given by its loss.

    Args:
        loss: `loss(eta, y)`, written in JAX, element by element. It must be convex and twice
            differentiable in the linear predictor `eta`.
        mean: Turns `eta` into the prediction.

    >>> import jax.numpy as jnp, jaxreg
    >>> gamma = jaxreg.Family(lambda eta, y: y * jnp.exp(-eta) + eta, mean=jnp.exp)
    >>> jaxreg.fit([[0], [1]], [2, 6], 0, family=gamma).predict([[2]]).round(4)
    array([18.])
    """

    loss: Callable[[Array, Array], Array]
    mean: Callable[[Array], Array] = identity

    def __post_init__(self) -> None:
        for name in ("loss", "mean"):
            if not callable(getattr(self, name)):
                raise TypeError(f"Family's {name} must be a function, not {getattr(self, name)!r}.")


@dataclass(frozen=True)
class Likelihood:
    """A family as the solvers see it.

    `eta` has a leading axis of classes, of length 1 except for softmax, and `y` broadcasts
    against the other axes.
    """

    name: str
    family: Family
    # Maps the loss to the held-out loss that is reported.
    report: Callable[[Array, Array], Array] = lambda loss, y: loss
    # An upper bound on the second derivative, where there is one.
    max_curvature: float | None = None

    @property
    def joint(self) -> bool:
        """Whether one loss couples several columns of θ."""
        return self.name == "softmax"

    @property
    def classifies(self) -> bool:
        return self.name in ("logistic", "softmax")

    def loss(self, eta: Array, y: Array) -> Array:
        return self.family.loss(eta if self.joint else eta[0], y)

    def held_out_loss(self, eta: Array, y: Array) -> Array:
        return self.report(self.loss(eta, y), y)

    @partial(jax.jit, static_argnums=0)
    def weighted_loss(self, eta: Array, y: Array, weight: Array) -> Array:
        # η is masked too: a row without weight may overflow, and 0 · inf is NaN.
        counts = weight > 0
        return jnp.where(counts, weight * self.loss(jnp.where(counts, eta, 0), y), 0)

    @partial(jax.jit, static_argnums=0)
    def slope(self, eta: Array, y: Array, weight: Array) -> Array:
        """The derivative of each row's weighted loss in its own η."""
        return jax.grad(lambda eta: self.weighted_loss(eta, y, weight).sum())(eta)

    @partial(jax.jit, static_argnums=0)
    def curvature(self, eta: Array, y: Array, weight: Array, along: Any = 1.0) -> Array:
        """Each row's weighted second derivative, times `along`."""
        tangent = jnp.broadcast_to(jnp.asarray(along, eta.dtype), eta.shape)
        return jax.jvp(lambda eta: self.slope(eta, y, weight), (eta,), (tangent,))[1]


def _linear(eta: Array, y: Array) -> Array:
    return (eta - y) ** 2 / 2


@jax.custom_jvp
def _log1p(u: Array) -> Array:
    """log(1 + u) to rounding for 0 ≤ u ≤ 1, as the series of 2·artanh(u / (2 + u)).

    On a CPU, XLA takes float64 logarithms one at a time, and this series many at once.
    """
    s = u / (2 + u)
    terms = 16 if s.dtype == np.float64 else 7
    return s * jnp.polyval((2 / np.arange(2 * terms + 1, 0, -2)).astype(s.dtype), s * s, unroll=32)


_log1p.defjvps(lambda tangent, _, u: tangent / (1 + u))


def _logistic(eta: Array, y: Array) -> Array:
    # softplus(η) − yη, mirrored for η > 0. Both branches are exact identities, so every derivative
    # is right at η = 0, and the tiny slopes of well-separated rows do not cancel.
    positive = eta > 0
    return _log1p(jnp.exp(jnp.where(positive, -eta, eta))) + jnp.where(positive, 1 - y, -y) * eta


def _softmax(eta: Array, y: Array) -> Array:
    # logsumexp(η) − η_y, with the subtraction inside, where it does not cancel. XLA's CPU backend
    # is slow to reduce over a leading axis, so sums over the classes, and the broadcast whose
    # derivative is one, are products with ones, and a short maximum is spelt out.
    ones = jnp.ones((1, len(eta)), eta.dtype)
    times = partial(jnp.tensordot, axes=1, precision=jax.lax.Precision.HIGHEST)
    chosen = jnp.arange(len(eta)).reshape(-1, *[1] * (eta.ndim - 1)) == y
    own = times(ones, jnp.where(chosen, eta, 0))
    top = functools.reduce(jnp.maximum, eta) if len(eta) <= 32 else eta.max(axis=0)
    lead = jax.lax.stop_gradient(top - own)
    others = jnp.where(chosen, 0, jnp.exp(eta - times(ones.T, own + lead)))
    return (jnp.log(times(ones, others) + jnp.exp(-lead)) + lead)[0]


def _poisson(eta: Array, y: Array) -> Array:
    return jnp.exp(eta) - y * eta


def _deviance(loss: Array, y: Array) -> Array:
    return 2 * (loss - y + xlogy(y, y))


BUILT_IN = {
    likelihood.name: likelihood
    for likelihood in (
        Likelihood("linear", Family(_linear), lambda loss, y: 2 * loss, max_curvature=1.0),
        Likelihood("logistic", Family(_logistic, jax.nn.sigmoid), max_curvature=0.25),
        Likelihood(
            "softmax", Family(_softmax, lambda eta: jax.nn.softmax(eta, axis=0)), max_curvature=0.5
        ),
        Likelihood("poisson", Family(_poisson, jnp.exp), _deviance),
    )
}


def resolve(family: str | Family) -> Likelihood:
    """The likelihood for a user's `family` argument."""
    if isinstance(family, Family):
        return Likelihood("custom", family)
    if not isinstance(family, str):
        raise TypeError(
            f"family must be a name or a jaxreg.Family, not {family!r}. "
            "Wrap a loss of your own as jaxreg.Family(loss)."
        )
    if family not in BUILT_IN:
        names = ", ".join(map(repr, BUILT_IN))
        raise ValueError(f"family={family!r} is unknown. Use one of {names}, or a jaxreg.Family.")
    return BUILT_IN[family]
