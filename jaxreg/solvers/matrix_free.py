"""Newton steps by conjugate gradients, where no Gram matrix or kernel is to be had.

They need only the two products with X. What a step leaves undone is bounded, not estimated: the
penalty alone gives J a curvature of λ·f, so a residual r hides an error of at most r / (λ·f).
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreg.data.blocks import Blocks
from jaxreg.families import Likelihood
from jaxreg.solvers.preconditioners import measure_scales, row_curvature
from jaxreg.solvers.quasi_newton import (
    Goal,
    Rows,
    Scales,
    dot,
    each,
    norms,
    predictors,
    rounding_floor,
)

MOST_STEPS = 500


class Step(NamedTuple):
    """A `Preconditioner` for the one gradient that it was solved for."""

    step: Array
    blur: Array
    scales: Scales

    def apply(self, grad: Array, lams: Array) -> Array:
        return self.step

    def doubt(self) -> Array:
        return self.blur


class System(NamedTuple):
    """H·x = grad / size, for each lane."""

    ridge: Array
    inverse: Array  # of the preconditioner, which is diagonal
    size: Array
    first: Array  # the first residual's squared norm
    enough: Array  # the share of that which would bring the error within `tol`
    worth: Array  # turns x's squared H-norm into a share of the loss


class Search(NamedTuple):
    x: Array
    residual: Array
    probe: Array
    left: Array  # the residual's squared norm
    gained: Array  # x's squared H-norm
    going: Array


def _predictors(_: None, block: Any, rows: Rows, theta: Array) -> Array:
    return predictors(block, rows, theta)


def _measure(likelihood: Likelihood, block: Any, rows: Rows, theta: Array) -> tuple[Array, Scales]:
    """Here and in `_product`, the rows' offset is the whole of η."""
    eta: Any = rows.offset
    curvature = row_curvature(likelihood, eta, rows)
    diagonal = block.diagonal(jnp.abs(curvature).astype(theta.dtype))
    return diagonal.transpose(1, 2, 0, 3), measure_scales(likelihood, eta, rows, curvature)


def _product(likelihood: Likelihood, block: Any, rows: Rows, probe: Array) -> Array:
    eta: Any = rows.offset
    along = block.predict(probe.transpose(2, 0, 1, 3))
    bent = likelihood.curvature(eta, rows.y, rows.weight, along).astype(along.dtype)
    return block.combine(bent).transpose(1, 2, 0, 3)


def _least_curvature(goal: Goal, scales: Scales) -> Array:
    """That of the penalty. A free column gets the least of the others', or its own if less."""
    ridge = goal.ridge
    least = jnp.where(ridge > 0, ridge, jnp.inf).min(axis=-1, keepdims=True)
    least = jnp.where(jnp.isinf(least), 0, least)  # Without any penalty, nothing can be proved.
    return jnp.where(ridge > 0, ridge, jnp.minimum(least, jnp.abs(scales.curvature[..., None])))


@jax.jit
def _begin(
    theta: Array, grad: Array, diagonal: Array, scales: Scales, goal: Goal, active: Array
) -> tuple[System, Search]:
    grad += goal.ridge * theta
    allowed = goal.tol[..., None] * norms(theta, goal.units)
    allowed += norms(rounding_floor(scales, goal), goal.units)
    bound = norms(grad / _least_curvature(goal, scales), goal.units)
    excess = jnp.where(bound == 0, 0, bound / allowed).max(axis=-1)
    size = jnp.abs(grad).max(axis=(-2, -1)) + jnp.finfo(grad.dtype).tiny

    dtype = diagonal.dtype
    ridge, residual = jnp.minimum(goal.ridge, 1e30).astype(dtype), (grad / each(size)).astype(dtype)
    inverse = 1 / (ridge + diagonal + 1e-30)
    first = dot(residual, residual * inverse)
    system = System(ridge, inverse, size, first, (0.1 / excess) ** 2, size**2 / scales.loss)
    going = active & (excess > 0.9)
    return system, Search(0 * residual, residual, residual * inverse, first, 0 * first, going)


@partial(jax.jit, donate_argnums=0)
def _advance(search: Search, bent: Array, system: System) -> Search:
    bent += system.ridge * search.probe
    length = search.left / dot(search.probe, bent)
    going = search.going & (length > 0) & jnp.isfinite(length)
    length = jnp.where(going, length, 0)
    residual = search.residual - jnp.where(each(going), each(length) * bent, 0)
    left, gained = dot(residual, residual * system.inverse), search.gained + length * search.left
    # A step need be no more exact than Newton's model is, which improves as the steps shrink.
    forcing = jnp.clip(gained * system.worth, 1e-9, 1e-2)
    going &= left > system.first * jnp.maximum(forcing, system.enough)
    probe = residual * system.inverse + each(left / search.left) * search.probe
    probe = jnp.where(each(going), probe, 0)
    return Search(search.x + each(length) * search.probe, residual, probe, left, gained, going)


@jax.jit
def _finish(search: Search, system: System, scales: Scales, goal: Goal) -> Step:
    size = each(system.size)
    # The residual is updated rather than measured, so it has drifted by some rounding.
    drift = (
        10
        * jnp.finfo(search.x.dtype).eps
        * jnp.sqrt(each(system.first) / system.inverse / search.x[0, 0].size)
    )
    blur = size * (jnp.abs(search.residual) + drift) / _least_curvature(goal, scales)
    return Step(size * search.x, blur, scales)


class Conjugate(NamedTuple):
    """A kind of preconditioner that solves for the step itself, in the arithmetic of `dtype`."""

    dtype: Any

    def step(
        self,
        likelihood: Likelihood,
        data: Blocks,
        rows: Rows,
        point: tuple[Any, Any],
        goal: Goal,
        active: Any,
        tick: Callable[[], object],
    ) -> Step:
        """`point` is θ and the loss's gradient there."""
        rows = rows._replace(offset=data.map(_predictors, None, rows, point[0]))
        diagonal, scales = data.total(_measure, likelihood, rows, np.zeros((), self.dtype))
        scales = jax.tree.map(lambda x: np.asarray(x, np.float64), scales)
        system, search = _begin(*point, diagonal, scales, goal, active)
        for _ in range(MOST_STEPS):
            if not np.asarray(search.going).any():
                break
            search = _advance(search, data.total(_product, likelihood, rows, search.probe), system)
            tick()
        return _finish(search, system, scales, goal)
