"""Counts that vary more than Poisson's do, with a log link."""

import math
import numbers
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from jax import Array
from scipy.special import digamma

from jaxreg.model.families import logistic, poisson
from jaxreg.model.families.likelihood import Likelihood, Measure, x_log_x
from jaxreg.runtime.arrays import Host, Tensor, namespace


@dataclass(frozen=True)
class NegativeBinomial:
    """The family whose variance is μ + α·μ².

    `alpha` is a number, or one per target. Without it, a fitting function estimates each target's,
    and the result reports them as `family.alpha`.

    >>> import jaxreg
    >>> family = jaxreg.NegativeBinomial(0.5)
    >>> jaxreg.fit([[0], [1], [2], [3]], [1, 3, 2, 6], 2, family=family).coef.round(4)
    array([0.357])
    """

    alpha: Any = None

    def __post_init__(self) -> None:
        alpha = 1 if self.alpha is None else self.alpha
        each = np.asarray(alpha).tolist() if (many := np.ndim(alpha) == 1) else [alpha]
        if not each or not all(
            isinstance(x, numbers.Real) and 0 < float(x) < math.inf for x in each
        ):
            raise ValueError(
                f"NegativeBinomial's alpha must be positive, not {alpha!r}. For 0 use "
                "family='poisson', and to estimate it leave it out."
            )
        if many:
            object.__setattr__(self, "alpha", tuple(map(float, each)))

    def likelihood(self) -> Likelihood:
        if self.alpha is None:
            raise ValueError(
                "NegativeBinomial needs its alpha here. jaxreg.fit estimates one, as family.alpha."
            )
        if isinstance(self.alpha, tuple):
            # αy with an α of 1 has α times the loss of y, and α times its mean.
            units = tuple(1 / alpha for alpha in self.alpha)
            return replace(NegativeBinomial(1.0).likelihood(), units=units)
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


def score(alpha: float, mean: Host, y: Host) -> Host:
    """Each row's derivative of the full log-likelihood in 1/α."""
    size = 1 / alpha
    return digamma(y + size) - digamma(size) - np.log1p(mean / size) + (mean - y) / (size + mean)
