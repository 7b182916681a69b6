"""Counts that vary more than Poisson's do, with a log link."""

import math
import numbers
from dataclasses import dataclass

import numpy as np
from jax import Array
from scipy.special import digamma

from jaxreg.model.families import logistic, poisson
from jaxreg.model.families.likelihood import Likelihood, Measure, x_log_x
from jaxreg.runtime.arrays import Host, Tensor, namespace


@dataclass(frozen=True)
class NegativeBinomial:
    """The family whose variance is μ + α·μ².

    Without `alpha`, a fitting function estimates it by maximum likelihood, and the result reports
    it as `family.alpha`.

    >>> import jaxreg
    >>> family = jaxreg.NegativeBinomial(0.5)
    >>> jaxreg.fit([[0], [1], [2], [3]], [1, 3, 2, 6], 2, family=family).coef.round(4)
    array([0.357])
    """

    alpha: float | None = None

    def __post_init__(self) -> None:
        alpha = 1 if self.alpha is None else self.alpha
        if not isinstance(alpha, numbers.Real) or not 0 < float(alpha) < math.inf:
            raise ValueError(
                f"NegativeBinomial's alpha must be positive, not {alpha!r}. For 0 use "
                "family='poisson', and to estimate it leave it out."
            )

    def likelihood(self) -> Likelihood:
        if self.alpha is None:
            raise ValueError(
                "NegativeBinomial needs its alpha here. jaxreg.fit estimates one, as family.alpha."
            )
        alpha = float(self.alpha)

        def loss(eta: Array, y: Array) -> Array:
            # (y + 1/α)·log(1 + αμ) − yη, as two softplus terms that do not cancel at a large μ.
            odds = eta + math.log(alpha)
            failures, successes = (logistic.loss(odds, 0 * eta + k) for k in (0, 1))
            return failures / alpha + y * (successes + math.log(alpha))

        def saturated(y: Tensor) -> Tensor:
            return (y + 1 / alpha) * namespace(y).log1p(alpha * y) - x_log_x(y)

        return Likelihood(
            "negative binomial",
            loss,
            poisson.mean,
            poisson.start,
            Measure("deviance", 2, saturated),
            poisson.POISSON.domain,
            rate=1,
            curvature_at=lambda mean: mean / (1 + alpha * mean),
            key=alpha,
        )


def as_binomial(alpha: float, y: Host) -> tuple[Host, Host, float]:
    """The shares, trials and offset with which the binomial loss is this one plus a constant."""
    return y / (y + 1 / alpha), y + 1 / alpha, math.log(alpha)


def score(alpha: float, mean: Host, y: Host) -> Host:
    """Each row's derivative of the full log-likelihood in 1/α."""
    size = 1 / alpha
    return digamma(y + size) - digamma(size) - np.log1p(mean / size) + (mean - y) / (size + mean)
