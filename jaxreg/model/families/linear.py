"""Least squares."""

from jaxreg.model.families.likelihood import Likelihood, Measure, identity, mean_of
from jaxreg.runtime.arrays import Tensor


def loss(eta: Tensor, y: Tensor) -> Tensor:
    return (eta - y) ** 2 * 0.5


def start(y: Tensor, weight: Tensor, offset: Tensor) -> Tensor:
    return mean_of(y - offset[:, 0], weight)[None, :, None]


LINEAR = Likelihood(
    "linear", loss, identity, start, Measure("squared error", scale=2), rate=0, max_curvature=1
)
