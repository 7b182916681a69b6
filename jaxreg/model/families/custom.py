"""A family of the caller's."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxreg.model.families.likelihood import Likelihood, Measure, Weights, identity
from jaxreg.runtime.arrays import Tensor, namespace
from jaxreg.runtime.programs import numpy_rules


@dataclass(frozen=True)
class Family:
    """A model of your own, given by its loss.

    Args:
        loss: `loss(eta, y)`, written in JAX, element by element. It must be convex and twice
            differentiable in the linear predictor `eta`.
        mean: Turns `eta` into the prediction.

    >>> import jax.numpy as jnp, jaxreg
    >>> gamma = jaxreg.Family(lambda eta, y: y * jnp.exp(-eta) + eta, mean=jnp.exp)
    >>> jaxreg.fit([[0], [1]], [2, 6], 0, family=gamma).predict([[2]]).round(4)
    array([18.])
    """

    loss: Callable[[Array, Array], Array]
    mean: Callable[[Array], Array] = identity

    def __post_init__(self) -> None:
        for name in ("loss", "mean"):
            if not callable(getattr(self, name)):
                raise TypeError(f"Family's {name} must be a function, not {getattr(self, name)!r}.")


def start(y: Tensor, rows: Weights, offset: Tensor) -> Tensor:
    """The link is unknown, so these are the common ones."""
    xp, mean = namespace(y, rows.weight, offset), rows.mean(y)
    guesses = xp.stack([0 * mean, mean, xp.log(mean), 1 / mean, -1 / mean])
    return xp.where(xp.isfinite(guesses), guesses - rows.mean(offset[:, 0]), 0)[..., None]


@numpy_rules()
def likelihood_of(family: Family) -> Likelihood:
    """A function may read a variable that has since changed, so the key holds what it now does."""
    eta = jax.ShapeDtypeStruct((2,), jax.dtypes.canonicalize_dtype(float))
    try:
        loss = jax.make_jaxpr(lambda eta, y: family.loss(eta, y))(eta, eta)
    except jax.errors.JAXTypeError as error:
        raise TypeError(
            "family: the loss must be written in JAX. Use jax.numpy in place of numpy, and "
            "jax.numpy.where in place of if."
        ) from error
    if [value.shape for value in loss.out_avals] != [eta.shape]:
        raise ValueError("family: loss(eta, y) must give one value per element. Do not sum it.")
    # The record keeps the functions alive, so their ids stay theirs.
    key = id(family.loss), id(family.mean), _meaning(loss)
    return Likelihood("custom", family.loss, family.mean, start, Measure("loss"), key=key)


def _meaning(traced: Any) -> Any:
    """What a traced function computes. One that reads a traced value is never the same twice."""
    literals = (x.val for step in traced.eqns for x in step.invars if hasattr(x, "val"))
    values = [*traced.consts, *literals]
    if any(isinstance(value, jax.core.Tracer) for value in values):
        return object()
    return str(traced), *(np.asarray(value).tobytes() for value in values)
