"""Least squares."""

from jaxreg.model.families.likelihood import Likelihood, Measure, Weights, identity
from jaxreg.runtime.arrays import Tensor


def loss(eta: Tensor, y: Tensor) -> Tensor:
    return (eta - y) ** 2 * 0.5


def start(y: Tensor, rows: Weights, offset: Tensor) -> Tensor:
    return rows.mean(y - offset[:, 0])[None, :, None]


LINEAR = Likelihood(
    "linear",
    loss,
    identity,
    start,
    Measure("squared error", scale=2),
    rate=0,
    max_curvature=1,
    dispersed=True,
)
