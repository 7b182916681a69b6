"""What a family is to the rest of the package: one record, around one loss."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreg.runtime.arrays import Tensor, namespace, on_host, weighted_sum
from jaxreg.runtime.programs import Tile, by_tiles, float64


def identity(eta: Array) -> Array:
    return eta


def x_log_x(x: Tensor) -> Tensor:
    xp = namespace(x)
    return x * xp.log(xp.where(x > 0, x, 1))


class Domain(NamedTuple):
    """The values of y that a family takes. The pure functions allow a little beyond each end."""

    words: str = "finite numbers"
    low: float = -np.inf
    high: float = np.inf
    excludes_low: bool = False
    instead: str = ""  # what to do with a y outside it


class Measure(NamedTuple):
    """The held-out loss that is reported: scale · (loss − the least loss that y allows)."""

    name: str
    scale: float = 1.0
    saturated: Callable[[Tensor], Tensor] | None = None
    metric: str | None = None  # the scorer that is its negative


class Weights(NamedTuple):
    """Sums up values (problems, rows) over the rows that have weight."""

    weight: Tensor  # (problems, rows)
    # With further rows elsewhere, it has the `sum` and the `max` that take those in.
    others: Any = None

    def mean(self, values: Tensor) -> Tensor:
        own = weighted_sum(values, self.weight), self.weight.sum(axis=-1)
        total, weight = self.others.sum(own) if self.others else own
        return total / weight

    def log_mean(self, values: Tensor, exponent: Tensor) -> Tensor:
        """log mean(values · exp(exponent)), which does not overflow."""
        xp, top = namespace(exponent, self.weight), self.max(exponent)
        return xp.log(self.mean(values * xp.exp(exponent - top[:, None]))) + top

    def max(self, values: Tensor) -> Tensor:
        xp = namespace(values, self.weight)
        own = xp.where(self.weight > 0, values, -xp.inf).max(axis=-1)
        return self.others.max(own) if self.others else own


@dataclass(frozen=True)
class Likelihood:
    """A family. Two with the same name and key share their compiled programs.

    In the methods, η is (classes, ..., rows), with one class unless the family is `joint`, and y
    broadcasts against the other axes.
    """

    name: str
    # These two work element by element, or if `joint`, along η's classes.
    function: Callable[[Tensor, Tensor], Tensor] = field(compare=False)
    mean: Callable[[Tensor], Tensor] = field(compare=False)
    # From y (problems, rows), its weights and offsets (problems, classes, rows), to guesses at the
    # best lone intercept, (guesses, problems, classes). It is infinite where there is none.
    start: Callable[[Tensor, Weights, Tensor], Tensor] = field(compare=False)
    measure: Measure = field(compare=False)
    domain: Domain = field(default=Domain(), compare=False)
    # A row's curvature changes by at most a factor of exp(rate · ‖Δη‖). None if that is not known.
    rate: float | None = None
    max_curvature: float | None = None
    # Where that has no bound: the curvature at a row whose mean is this.
    curvature_at: Callable[[Tensor], Tensor] = field(default=np.ones_like, compare=False)
    dispersed: bool = False  # whether the variance has an unknown factor
    classifies: bool = False
    # Whether one loss couples the classes. A row's Hessian is then diag(mean) − mean·meanᵀ.
    joint: bool = False
    key: Any = None
    # For each target, a unit of y in which this is its family, with a weight of that unit.
    units: tuple[float, ...] | None = field(default=None, compare=False)

    @property
    def quadratic(self) -> bool:
        """Then there is a closed form, and the loss and the mean need no JAX."""
        return self.rate == 0

    def from_unit(self, eta: Tensor, unit: Tensor) -> Tensor:
        """η for the caller's y, from that for y in this unit."""
        return eta + np.log(unit) if self.units else eta * unit

    def loss(self, eta: Tensor, y: Tensor) -> Tensor:
        return self.function(eta if self.joint else eta[0], y)

    def held_out_loss(self, eta: Tensor, y: Tensor) -> Tensor:
        loss, (_, scale, saturated, _) = self.loss(eta, y), self.measure
        return scale * (loss if saturated is None else loss - saturated(y))

    def masked_loss(self, eta: Array, y: Array, counts: Array) -> Array:
        """Each row's loss, with a derivative only where it `counts`.

        A row without weight may overflow, and 0 · inf would put NaN in the gradient.
        """
        return self.loss(*(jnp.where(counts, x, jax.lax.stop_gradient(x)) for x in (eta, y)))

    def slope_and_loss(self, eta: Array, y: Array) -> tuple[Array, Array]:
        """Each row's loss, after its derivative in the row's own η."""

        def total(eta: Array) -> tuple[Array, Array]:
            loss = self.loss(eta, y)
            return loss.sum(), loss

        return jax.grad(total, has_aux=True)(eta)

    def derivatives(self, eta: Array, y: Array, along: Array | None = None) -> tuple[Array, ...]:
        """Each row's slope, its loss, and its Hessian in η times `along`, which is by default 1."""
        along = jnp.ones_like(eta) if along is None else along
        first, second = jax.jvp(lambda eta: self.slope_and_loss(eta, y), (eta,), (along,))
        return *first, second[0]

    def curvature(self, eta: Tensor, y: Tensor) -> Tensor:
        """Each row's Hessian in η, or if `joint` the mean, which determines it."""
        return self.mean(eta) if self.joint else self.derivatives(eta, y)[2]

    def losses(self, eta: Tensor, y: Tensor) -> Tensor:
        """`held_out_loss` of any shape, which on the host takes a few programs in all."""
        if self.quadratic or not on_host(eta, y):
            return self.held_out_loss(eta, y)
        size = eta[0].size
        tile = Tile.fitting(1, len(eta), 1024 if size <= 4096 else 1 << 30)
        flat = eta.reshape(1, len(eta), size), np.broadcast_to(y, eta.shape[1:]).reshape(1, size)
        with float64():
            return np.array(by_tiles(_losses, self, tile, *flat)[0]).reshape(eta.shape[1:])

    def means(self, eta: Tensor) -> Tensor:
        """A built-in `mean` runs in NumPy on the host. A caller's gets one of a few shapes."""
        if self.mean is identity or self.rate is not None or not on_host(eta):
            with np.errstate(over="ignore", invalid="ignore"):
                return self.mean(eta)
        with float64():
            mean = self.mean(jax.device_put(np.resize(eta, 1 << eta.size.bit_length())))
        return np.array(mean)[: eta.size].reshape(eta.shape)


def _losses(likelihood: Likelihood, eta: Array, y: Array) -> tuple[Array]:
    return (likelihood.held_out_loss(eta, y),)
