"""`cost`: the objective, with its arguments checked."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxreg.functional.arguments import (
    as_arrays,
    check_theta,
    one_likelihood,
    refuse_labels,
    refuse_negative,
    unrounded,
)
from jaxreg.functional.rounding import TOLERANCE, error_of_cost, or_nan
from jaxreg.model.families import AnyFamily, Likelihood
from jaxreg.model.objective import Arrays, objective
from jaxreg.runtime.programs import numpy_rules


@numpy_rules()
def cost(
    theta: ArrayLike,
    X: ArrayLike,
    y: ArrayLike,
    lam: ArrayLike,
    *,
    family: AnyFamily = "linear",
    sample_weight: ArrayLike | None = None,
    penalty_factor: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    penalty_matrix: Any = None,
) -> Array:
    """J(θ) = (1/m) · [Σᵢ wᵢ · loss(ηᵢ, yᵢ) + (λ/2) · Σⱼ≥₁ fⱼ · θⱼ²], with m = Σ wᵢ.

    With `penalty_matrix` P, the last sum is θᵀPθ.

    `theta` is `[θ₀, θ₁, …, θₙ]`, with a second axis for classes or targets. The costs of several
    targets are summed. Works under `jit`, `grad` and `vmap`, in float32 unless `jax_enable_x64`
    is on. It is NaN where float32's rounding would decide it.

    >>> import jaxreg
    >>> float(jaxreg.cost([1.5, 1.0], [[0], [1], [2], [3]], [1, 3, 2, 6], lam=2))
    0.875
    """
    likelihood = one_likelihood(family)
    data, origin = as_arrays(
        likelihood, X, y, sample_weight, penalty_factor, offset, penalty_matrix
    )
    refuse_negative(lam=lam, sample_weight=sample_weight, penalty_factor=penalty_factor)
    theta, lam = unrounded(theta), jnp.asarray(lam)
    check_theta(likelihood, theta, data)
    if likelihood.classifies:
        refuse_labels(likelihood, theta.shape[-1], y, sample_weight)
    if lam.shape not in ((), data.y.shape[1:]):
        raise ValueError(f"lam must be a number or one per target, not of shape {lam.shape}.")
    theta, cancelled = origin.moved(theta)
    return _cost(likelihood, theta, data, lam, cancelled)


@partial(jax.jit, static_argnums=0)
def _cost(likelihood: Likelihood, theta: Array, data: Arrays, lam: Array, cancelled: Any) -> Array:
    sound = error_of_cost(likelihood, theta, data, cancelled) <= TOLERANCE
    return or_nan(objective(likelihood, theta, data, lam), sound)
