"""What float32 does to values far from zero, and how the pure functions escape or detect that.

An array on the host is measured from an origin before it is rounded. One that JAX holds has been
rounded already, so all that is left is to estimate what it lost.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreg.model.families import Likelihood
from jaxreg.model.objective import Arrays
from jaxreg.runtime.arrays import Host, Tensor, matmul, on_host

# The relative error that a result in float32 is allowed.
TOLERANCE = 1e-3
# Rounding's standard deviation is at most this share of the value.
GRAIN = float(np.finfo(np.float32).eps) / 12**0.5
# Up to here float32 holds every whole number.
WHOLE = 2.0**24


def is_known(value: Any) -> bool:
    """Whether no trace hides it."""
    return not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value))


class Origin(NamedTuple):
    """Where the data is measured from. That adds `level` + `x`·slopes to the intercept."""

    x: Tensor  # (features,)
    level: Tensor  # (1,) or (outputs,)

    def shift(self, theta: Tensor) -> Tensor:
        slopes = theta.reshape(len(theta), -1)[1:]
        return (self.level + matmul(self.x, slopes)).reshape(theta.shape[1:])

    def restored(self, theta: Array) -> Array:
        """θ for the caller's data, from θ for the moved data."""
        return theta.at[0].add(-self.shift(theta).astype(theta.dtype))

    def moved(self, theta: Tensor) -> tuple[Array, Tensor]:
        """θ for the moved data, and the size of the terms that cancel in float32 to give it."""
        if not (self.x.any() or self.level.any()):
            return jnp.asarray(theta), 0.0
        dtype = jnp.result_type(theta, np.float32)
        if not is_known(theta):
            sizes = Origin(abs(self.x), abs(self.level)).shift(abs(theta))
            return jnp.asarray(theta, dtype).at[0].add(self.shift(theta).astype(dtype)), sizes
        exact = np.array(theta, np.float64)
        with np.errstate(over="ignore", invalid="ignore"):
            exact[0] += self.shift(exact)
            return jnp.asarray(exact, dtype), 0.0


def _from_origin(values: Tensor, rows: Any) -> tuple[Tensor, Host]:
    """Less the point of each column's range that is nearest to 0, so that no value grows."""
    if not on_host(values):
        return values, np.zeros(values.shape[1:])
    values = values.astype(np.float64)
    counts = (np.isfinite(values).T & rows).T
    low = values.min(axis=0, where=counts, initial=np.inf)
    high = values.max(axis=0, where=counts, initial=-np.inf)
    origin = np.where(low <= high, np.clip(0, low, high), 0)
    values -= origin
    return values, origin


def moved_data(likelihood: Likelihood, data: Arrays, columns: bool) -> tuple[Arrays, Origin]:
    """In float64, as far as the intercept can make up for it. X is moved only with `columns`."""
    X, y, weight, factor, offset = data
    rows = np.asarray(weight) > 0 if is_known(weight) else True
    X, x = _from_origin(X, rows) if columns else (X, np.zeros(X.shape[1]))
    if likelihood.quadratic and on_host(y, offset):
        y = (y.reshape(len(y), -1) - offset.astype(np.float64)).reshape(y.shape)
        offset = jnp.zeros((len(y), 1))
    offset, level = _from_origin(offset, rows)
    if likelihood.quadratic:
        y, start = _from_origin(y, rows)
        level = level - start
    if likelihood.joint:  # The loss ignores what is common to the classes.
        level = level - level.mean()
    return Arrays(X, y, weight, factor, offset), Origin(x, level)


def _moments(values: Array, weight: Array) -> tuple[Array, Array]:
    """Each column's root mean square and its spread, in units that keep their squares in range."""
    values, share = values.reshape(len(values), -1), weight / weight.sum()
    first = values[weight.argmax()]
    gaps = jnp.where(weight[:, None] > 0, values - first, 0)
    unit = abs(gaps).max(axis=0)
    gaps /= jnp.where(unit > 0, unit, 1)
    mean = matmul(share, gaps)
    spread = unit * jnp.sqrt(matmul(share, (gaps - mean) ** 2))
    return jnp.hypot(first + unit * mean, spread), spread


def _error(size: Array, scale: Array, weight: Array) -> Array:
    """The relative error of a slope, from noise in values that matter on this scale.

    Noise biases it by the square of its share, and scatters it by less with more rows.
    """
    share = GRAIN * size / scale
    error = share**2 + share * jnp.linalg.norm(weight / weight.sum())
    return jnp.where(jnp.isnan(error), 0, error)


def _is_constant(size: Array, spread: Array) -> Array:
    """Equal values are taken as meant, unless they could have been different whole numbers."""
    return (spread == 0) & (size <= WHOLE)


def _response(likelihood: Likelihood, data: Arrays) -> tuple[Array, Array, Array]:
    """For each output: the size of what η is set against, the scale on which η matters, and
    whether there is nothing to explain.
    """
    size, spread = _moments(data.offset, data.weight)
    if not likelihood.quadratic:
        return size, jnp.hypot(spread, 1), jnp.zeros(1, bool)
    size = jnp.hypot(size, _moments(data.y, data.weight)[0])
    spread = _moments(data.y.reshape(len(data.y), -1) - data.offset, data.weight)[1]
    return size, spread, _is_constant(size, spread)


def error_of_minimum(likelihood: Likelihood, data: Arrays, lam: Array) -> Array:
    """(targets,): about what the rounding of the data does to the slopes that minimise J."""
    data, lam = jax.lax.stop_gradient((data, lam))
    errors = jnp.zeros(data.y.size // len(data.y), data.X.dtype)
    if errors.dtype != np.float32:
        return errors
    size, scale, constant = _response(likelihood, data)
    of_eta = jnp.where(constant, 0, _error(size, scale, data.weight))
    errors += of_eta.max() if likelihood.joint else of_eta
    if not likelihood.quadratic:
        size, spread = _moments(data.y, data.weight)
        errors += jnp.where(_is_constant(size, spread), 0, _error(size, spread, data.weight))
    # A column's noise counts against its spread and its penalty, which both hold its slope.
    size, spread = _moments(data.X, data.weight)
    factor = data.factor if data.factor.ndim == 1 else jnp.diagonal(data.factor)
    held = lam.reshape(-1, 1) * factor / (data.weight.sum() * (likelihood.max_curvature or 1))
    of_columns = _error(size, jnp.hypot(spread, jnp.sqrt(held)), data.weight)
    return errors + jnp.where(_is_constant(size, spread), 0, of_columns).max(axis=1, initial=0)


def error_of_cost(likelihood: Likelihood, theta: Array, data: Arrays, cancelled: Tensor) -> Array:
    """About what rounding does to η at θ, as a share of the values that the loss compares."""
    theta, data, cancelled = jax.lax.stop_gradient((theta, data, cancelled))
    if data.X.dtype != np.float32:
        return jnp.zeros(())
    theta, weight = theta.reshape(len(theta), -1), data.weight
    size, scale, constant = _response(likelihood, data)
    eta = theta[0] + matmul(data.X, theta[1:]) + data.offset
    if likelihood.quadratic:
        eta -= data.y.reshape(len(eta), -1)
    # What is common to the classes cancels in the loss.
    eta -= eta.mean(axis=1, keepdims=True) if likelihood.joint else 0
    means = matmul(weight / weight.sum(), data.X)
    size += cancelled + abs(theta[0]) + matmul(abs(means), abs(theta[1:]))
    error = _error(size, jnp.hypot(scale, _moments(eta, weight)[0]), weight)
    return jnp.where(constant, 0, error).max()


def or_nan(values: Array, sound: Array) -> Array:
    """A product, since `where` would give the NaN a derivative of zero."""
    return values * jnp.where(sound, 1, jnp.nan).astype(values.dtype)
