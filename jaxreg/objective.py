"""The one objective, J(θ), as a pure JAX function."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxreg.families import Family, Likelihood, resolve


def matmul(a: Any, b: Any) -> Array:
    """A product in full precision. A GPU's default for float32 keeps three digits."""
    return jnp.matmul(a, b, precision=jax.lax.Precision.HIGHEST)


class Arrays(NamedTuple):
    """The arguments of a pure function, in one dtype and with their defaults filled in."""

    X: Array  # (m, n)
    y: Array  # (m,) or (m, targets)
    weight: Array  # (m,)
    factor: Array  # (n,)
    offset: Array  # (m, 1) or (m, outputs)


def as_arrays(
    X: ArrayLike,
    y: ArrayLike,
    sample_weight: ArrayLike | None = None,
    penalty_factor: ArrayLike | None = None,
    offset: ArrayLike | None = None,
) -> Arrays:
    """Convert the arguments and check their shapes, which is all that a trace can see."""
    X, y = jnp.asarray(X), jnp.asarray(y)
    if X.ndim != 2 or not len(X):
        raise ValueError(
            f"X must be (rows, features) with at least one row, but has shape {X.shape}. "
            "For one feature, pass X.reshape(-1, 1)."
        )
    dtype = jnp.promote_types(jnp.result_type(X, y, float), jnp.float32)
    m, n = X.shape

    def checked(name: str, value: ArrayLike | None, default: float, size: int, axes: int) -> Array:
        array = jnp.full(size, default, dtype) if value is None else jnp.asarray(value, dtype)
        if not 1 <= array.ndim <= axes or len(array) != size:
            raise ValueError(f"{name} has shape {array.shape}, but X needs one of length {size}.")
        return array

    return Arrays(
        X.astype(dtype),
        checked("y", y, 0, m, 2),
        checked("sample_weight", sample_weight, 1, m, 1),
        checked("penalty_factor", penalty_factor, 1, n, 1),
        checked("offset", offset, 0, m, 2).reshape(m, -1),
    )


def refuse_negative(**arguments: ArrayLike | None) -> None:
    """Raise for a negative or non-finite value, where no trace hides it."""
    for name, value in arguments.items():
        if value is None or any(isinstance(v, jax.core.Tracer) for v in jax.tree.leaves(value)):
            continue
        if not np.all(np.isfinite(value) & (np.asarray(value) >= 0)):
            raise ValueError(f"{name} must be finite and at least 0, but is {value}.")


def theta_shape(likelihood: Likelihood, X: Array, y: ArrayLike) -> tuple[int, ...]:
    """The shape of θ. For softmax it depends on the values of `y`, which a trace hides."""
    if not likelihood.joint:
        return (X.shape[1] + 1, *jnp.shape(jnp.asarray(y))[1:])
    if isinstance(y, jax.core.Tracer):
        raise ValueError(
            "The number of softmax classes cannot be read from a traced y. Close over y rather "
            "than passing it through the transform, or give gradient_descent a starting theta."
        )
    with jax.ensure_compile_time_eval():
        return (X.shape[1] + 1, int(jnp.asarray(y).max()) + 1)


def objective(likelihood: Likelihood, theta: Array, data: Arrays, lam: Array) -> Array:
    """J(θ), summed over targets."""
    X, y, weight, factor, offset = data
    theta = theta.reshape(len(theta), -1)
    eta = (theta[0] + matmul(X, theta[1:]) + offset).T
    if likelihood.joint:
        known = (y >= 0) & (y < len(eta))
        loss = jnp.where(known, likelihood.weighted_loss(eta, y, weight), jnp.nan)
    else:
        loss = likelihood.weighted_loss(eta[None], y.T, weight)
    spare_intercept = jnp.concatenate([jnp.zeros(1, factor.dtype), factor])
    penalty = lam / 2 * spare_intercept[:, None] * theta**2
    return (loss.sum() + penalty.sum()) / weight.sum()


def check_theta(likelihood: Likelihood, theta: Array, data: Arrays) -> None:
    rows = data.X.shape[1] + 1
    if likelihood.joint and (theta.ndim != 2 or len(theta) != rows or data.y.ndim != 1):
        raise ValueError(
            f"softmax needs theta of shape ({rows}, classes) and one class index per row in y, "
            f"but their shapes are {theta.shape} and {data.y.shape}."
        )
    if not likelihood.joint and theta.shape != (rows, *data.y.shape[1:]):
        raise ValueError(
            f"theta has shape {theta.shape}, but X and y need {(rows, *data.y.shape[1:])}: the "
            "intercept, then one entry per feature. X carries no column of ones."
        )
    if data.offset.shape[1] not in (1, outputs := theta.size // rows):
        raise ValueError(
            f"offset has {data.offset.shape[1]} columns, but the model has {outputs} outputs."
        )


def cost(
    theta: ArrayLike,
    X: ArrayLike,
    y: ArrayLike,
    lam: ArrayLike,
    *,
    family: str | Family = "linear",
    sample_weight: ArrayLike | None = None,
    penalty_factor: ArrayLike | None = None,
    offset: ArrayLike | None = None,
) -> Array:
    """J(θ) = (1/m) · [Σᵢ wᵢ · loss(ηᵢ, yᵢ) + (λ/2) · Σⱼ≥₁ fⱼ · θⱼ²], with m = Σ wᵢ.

    `theta` is `[θ₀, θ₁, …, θₙ]`, with a second axis for classes or targets. The costs of several
    targets are summed. Works under `jit`, `grad` and `vmap`, in float32 unless `jax_enable_x64`
    is on.

    >>> import jaxreg
    >>> float(jaxreg.cost([1.5, 1.0], [[0], [1], [2], [3]], [1, 3, 2, 6], lam=2))
    0.875
    """
    likelihood = resolve(family)
    data = as_arrays(X, y, sample_weight, penalty_factor, offset)
    refuse_negative(lam=lam, sample_weight=sample_weight, penalty_factor=penalty_factor)
    theta, lam = jnp.asarray(theta), jnp.asarray(lam)
    check_theta(likelihood, theta, data)
    if lam.shape not in ((), data.y.shape[1:]):
        raise ValueError(f"lam must be a number or one per target, not of shape {lam.shape}.")
    return objective(likelihood, theta, data, lam)
