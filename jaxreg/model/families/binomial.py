"""Shares of successes, with the trials as the rows' weights."""

from jaxreg.model.families import logistic
from jaxreg.model.families.likelihood import Domain, Likelihood, Measure, x_log_x
from jaxreg.runtime.arrays import Tensor


def saturated(y: Tensor) -> Tensor:
    return -x_log_x(y) - x_log_x(1 - y)


BINOMIAL = Likelihood(
    "binomial",
    logistic.loss,
    logistic.mean,
    logistic.start,
    Measure("deviance", 2, saturated),
    Domain(
        "shares from 0 to 1",
        0,
        1,
        instead="Divide the successes by the trials, and pass those as sample_weight. For counts "
        "without trials use family='poisson', and for any numbers 'linear'.",
    ),
    rate=1,
    max_curvature=0.25,
)
