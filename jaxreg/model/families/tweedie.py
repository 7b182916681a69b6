"""Amounts that are often exactly 0, such as claims, with a log link."""

import numbers
from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array

from jaxreg.model.families import poisson
from jaxreg.model.families.likelihood import Likelihood, Measure, Weights
from jaxreg.runtime.arrays import Tensor


@dataclass(frozen=True)
class Tweedie:
    """The family whose variance goes with μ to this power, between Poisson's 1 and Gamma's 2.

    >>> import jaxreg
    >>> jaxreg.fit([[0], [1], [2], [3]], [0, 3, 2, 6], 2, family=jaxreg.Tweedie(1.5)).coef.round(4)
    array([0.5831])
    """

    power: float

    def __post_init__(self) -> None:
        if not isinstance(self.power, numbers.Real) or not 1 < float(self.power) < 2:
            raise ValueError(
                f"Tweedie's power must be between 1 and 2, not {self.power!r}. For 0, 1 and 2 use "
                "family='linear', 'poisson' and 'gamma'."
            )

    def likelihood(self) -> Likelihood:
        rise, fall = 2 - float(self.power), float(self.power) - 1

        def loss(eta: Array, y: Array) -> Array:
            # Where y is 0, η may be low enough for the second term to be 0 · inf.
            pulled = y * jnp.exp(jnp.where(y == 0, jnp.maximum(eta, -80), eta) * -fall)
            return jnp.exp(rise * eta) / rise + pulled / fall

        def start(y: Tensor, rows: Weights, offset: Tensor) -> Tensor:
            above, below = (
                rows.log_mean(y, -fall * offset[:, 0]),
                rows.log_mean(1, rise * offset[:, 0]),
            )
            return (above - below)[None, :, None]

        return Likelihood(
            "tweedie",
            loss,
            poisson.mean,
            start,
            Measure("deviance", 2, lambda y: y**rise / (rise * fall)),
            poisson.POISSON.domain._replace(words="amounts of at least 0"),
            rate=max(rise, fall),
            curvature_at=lambda mean: mean**rise,
            dispersed=True,
            key=rise,
        )
