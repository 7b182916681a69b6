"""Newton steps by conjugate gradients, where no Gram matrix or kernel is to be had.

They need only the two products with X. What a step leaves undone is bounded, not estimated: the
penalty alone gives J a curvature of λ·f, so a residual r hides an error of at most r / (λ·f).

That bound is far too large for the intercept's residual. So the first coordinate is solved for
exactly, and every later direction is made to leave its residual at zero.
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
    lane_sums,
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
    lean: Array  # H's first column, over its first entry
    give: Array  # 1 over that entry. Both are 0 where it is.
    least: Array  # see `_least_curvature`
    units: Array
    size: Array
    first: Array  # the first residual's squared norm
    allowed: Array  # (λ, problems, norms): the error in x that `tol` allows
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


def _measure(
    likelihood: Likelihood, block: Any, rows: Rows, unit: Array
) -> tuple[Array, Array, Scales]:
    """The diagonal, and the product with `unit`. From here on, the offset is the whole of η."""
    eta: Any = rows.offset
    curvature = row_curvature(likelihood, eta, rows)
    diagonal = block.diagonal(jnp.abs(curvature).astype(unit.dtype)).transpose(1, 2, 0, 3)
    scales = measure_scales(likelihood, eta, rows, curvature)
    return diagonal, _product(likelihood, block, rows, unit), scales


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


def _plus_first(vector: Array, amount: Array) -> Array:
    """Unlike an indexed update, this is fused with its neighbours."""
    is_first = jnp.arange(vector[0, 0].size).reshape(vector.shape[2:]) == 0
    return vector + jnp.where(is_first, each(amount), 0)


def _judge(search: Search, system: System, margin: float) -> Search:
    """Solve for the first coordinate, see which lanes go on, and turn their probes."""
    lead = search.residual[..., 0, 0]
    residual = search.residual - each(lead) * system.lean
    smoothed, bound = residual * system.inverse, residual / system.least
    left, tilt, *bounds = lane_sums(
        residual * smoothed, system.lean * smoothed, *((bound * unit) ** 2 for unit in system.units)
    )
    going = search.going & (jnp.stack(bounds, axis=-1) > (margin * system.allowed) ** 2).any(
        axis=-1
    )
    # A step need be no more exact than Newton's model is, which improves as the steps shrink.
    going &= left > system.first * jnp.clip(search.gained * system.worth, 1e-9, 1e-2)
    probe = _plus_first(smoothed, -tilt) + each(left / search.left) * search.probe
    return Search(
        _plus_first(search.x, lead * system.give),
        residual,
        jnp.where(each(going), probe, 0),
        left,
        search.gained + lead**2 * system.give,
        going,
    )


@jax.jit
def _begin(
    theta: Array,
    grad: Array,
    diagonal: Array,
    column: Array,
    scales: Scales,
    goal: Goal,
    active: Array,
) -> tuple[System, Search]:
    dtype, least = diagonal.dtype, _least_curvature(goal, scales)
    grad += goal.ridge * theta
    size = jnp.abs(grad).max(axis=(-2, -1)) + jnp.finfo(grad.dtype).tiny
    allowed = goal.tol[..., None] * norms(theta, goal.units)
    allowed += norms(rounding_floor(scales, goal), goal.units)
    allowed /= size[..., None]

    ridge, residual = jnp.minimum(goal.ridge, 1e30).astype(dtype), (grad / each(size)).astype(dtype)
    inverse = 1 / (ridge + diagonal + 1e-30)
    first = dot(residual, residual * inverse)

    pivot = column[..., 0, 0] + ridge[..., 0, 0]
    give = jnp.where(pivot > 1e-30, 1 / pivot, 0)
    lean = _plus_first(column * each(give), ridge[..., 0, 0] * give)
    least, units = least.astype(dtype), goal.units.astype(dtype)
    worth = size**2 / scales.loss
    system = System(ridge, inverse, lean, give, least, units, size, first, allowed, worth)
    zero = jnp.zeros_like(residual)
    return system, _judge(Search(zero, residual, zero, first, 0 * first, active), system, 0.8)


@partial(jax.jit, donate_argnums=0)
def _advance(search: Search, bent: Array, system: System) -> Search:
    bent += system.ridge * search.probe
    length = search.left / dot(search.probe, bent)
    going = search.going & (length > 0) & jnp.isfinite(length)
    length = jnp.where(going, length, 0)
    search = search._replace(
        x=search.x + each(length) * search.probe,
        residual=search.residual - jnp.where(each(going), each(length) * bent, 0),
        gained=search.gained + length * search.left,
        going=going,
    )
    return _judge(search, system, 0.5)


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
        rows = rows._replace(offset=data.map(_predictors, None, rows, point[0].astype(self.dtype)))
        unit = np.zeros((1, 1, *point[0].shape[2:]), self.dtype)
        unit[..., 0, 0] = 1
        diagonal, column, scales = data.total(_measure, likelihood, rows, unit)
        scales = jax.tree.map(lambda x: np.asarray(x, np.float64), scales)
        # On wide data the diagonal overstates: most directions have only the penalty's curvature.
        rank = np.clip(data.frame.shape[0] / data.frame.shape[1], 1 / 4, 1)
        system, search = _begin(*point, diagonal * float(rank), column, scales, goal, active)
        for _ in range(MOST_STEPS):
            if not np.asarray(search.going).any():
                break
            search = _advance(search, data.total(_product, likelihood, rows, search.probe), system)
            tick()
        return _finish(search, system, scales, goal)
