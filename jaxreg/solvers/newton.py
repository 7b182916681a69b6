"""`fit`'s safeguarded Newton step inside a `while_loop`, so that it can be traced.

θ is (1, targets, classes, width). Small problems factorise each target's Hessian. The others solve
for the step by conjugate gradients, with one Gram matrix that all targets and classes share.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxreg.data.arrays import add_trees, even, noise
from jaxreg.data.dense import DenseBlock
from jaxreg.families import Likelihood
from jaxreg.solvers.conjugate import conjugate_gradients
from jaxreg.solvers.coordinates import Axes
from jaxreg.solvers.preconditioners import Exact, Shared
from jaxreg.solvers.quasi_newton import (
    Goal,
    Rows,
    Scales,
    State,
    advance,
    begin,
    loss_and_gradient,
    norms,
    predictors,
    rounding_floor,
)

NEWTON_STEPS = 100
# Conjugate gradient steps: for a Newton step, which may be rough, and for a solve that may not.
ROUGH_STEPS, EXACT_STEPS = 200, 2000
# The most numbers that the Hessians of several targets or classes may hold together.
HESSIANS = 1 << 17
BLOCK_ROWS = 1024


class Minimum(NamedTuple):
    theta: Array
    error: Array  # (1, targets): estimated, and relative
    steps: Array  # (1, targets), as floats so that it has a tangent like the others


class _Inexact(NamedTuple):
    """H⁻¹ to a few digits, as a `Preconditioner`."""

    hessian: "Hessian"
    reduction: Array
    active: Array

    @property
    def scales(self) -> Scales:
        return self.hessian.inverse.scales

    def apply(self, grad: Array, lams: Array) -> Array:
        grad = jnp.where(self.active[..., None, None], grad, 0)
        return self.hessian.solve(grad, self.reduction[..., None, None], ROUGH_STEPS)[0]

    def doubt(self) -> float:
        return 0.0


class Hessian:
    """That of the loss and the penalty, at one θ."""

    def __init__(self, lanes: "Newton", theta: Array) -> None:
        self.goal, self.block = lanes.goal, DenseBlock(lanes.axes.matrix)
        self.inverse = lanes.preconditioner(theta)
        self.slope, self._bend = jax.linearize(
            lambda eta: lanes.likelihood.slope(eta, lanes.rows.y, lanes.rows.weight),
            predictors(self.block, lanes.rows, theta),
        )

    def times(self, vector: Array) -> Array:
        bent = self._bend(self.block.predict(jnp.moveaxis(vector, 2, 0)))
        return jnp.moveaxis(self.block.combine(bent), 0, 2) + self.goal.ridge * vector

    def solve(self, rhs: Array, reduction: Any, limit: int = EXACT_STEPS) -> tuple[Array, Array]:
        """H⁻¹·rhs, and which targets it was found for. `rhs` sums to 0 over softmax's classes."""
        return conjugate_gradients(
            self.times, lambda r: self.inverse.apply(r, self.goal.lams), rhs, reduction, limit
        )


@dataclass
class Newton:
    """Every target of one data set, each at its own λ."""

    likelihood: Likelihood
    classes: int
    axes: Axes
    rows: Rows
    lams: Array  # (1, targets)
    tol: Array

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.lams.shape, self.classes, len(self.axes.factor)

    @property
    def goal(self) -> Goal:
        eps = float(jnp.finfo(self.lams.dtype).eps)
        tol = jnp.broadcast_to(self.tol, self.lams.shape)
        return Goal(self.lams, self.axes.factor[None], self.axes.units, tol, NEWTON_STEPS, eps)

    @property
    def kind(self) -> Any:
        _, targets, classes, width = self.shape
        return Exact if targets * (classes * width) ** 2 <= max(width**2, HESSIANS) else Shared

    def preconditioner(self, theta: Array) -> Any:
        """Measured by blocks of rows, so that a `vmap` over λ makes no copies of X."""
        m = len(self.axes.matrix)
        size, share = even(m, BLOCK_ROWS), 1 / self.rows.weight.sum(axis=1)

        def measure(start: Any) -> Any:
            # The last block overlaps the one before it, whose rows then get no weight.
            first = jnp.minimum(start, m - size)
            rows = jax.tree.map(
                lambda x: jax.lax.dynamic_slice_in_dim(x, first, size, -1), self.rows
            )
            rows = rows._replace(weight=rows.weight * (first + jnp.arange(size) >= start))
            block = DenseBlock(jax.lax.dynamic_slice_in_dim(self.axes.matrix, first, size))
            sums = self.kind.measure(self.likelihood, block, rows, theta, share)
            return jax.tree.map(lambda x: x.astype(theta.dtype), sums)

        if size == m:
            return self.kind.build(measure(0), self.goal, self.axes.rounding)
        sums, _ = jax.lax.scan(
            lambda total, start: (add_trees(total, measure(start)), None),
            jax.tree.map(jnp.zeros_like, jax.eval_shape(measure, 0)),
            jnp.arange(0, m, size),
        )
        return self.kind.build(sums, self.goal, self.axes.rounding)

    def _start(self) -> Array:
        """The best intercept under the usual links, since a custom family's is unknown."""
        y, weight, offset = self.rows

        def mean(values: Array) -> Array:
            return jnp.where(weight > 0, weight * values, 0).sum(axis=-1) / weight.sum()

        theta = jnp.zeros(self.shape, y.dtype)
        if self.likelihood.name == "linear":
            return theta
        offset = jnp.zeros((1, 1, 1), y.dtype) if offset is None else offset
        if self.likelihood.joint:
            return theta.at[0, :, :, 0].set((mean(offset).mean() - mean(offset)).T)
        level = mean(y)
        guesses = jnp.stack([0 * level, level, jnp.log(level), 1 / level, -1 / level])
        guesses -= mean(offset[0])
        eta = guesses[..., None] + offset[0]
        eta = jnp.broadcast_to(eta, (len(guesses), *y.shape))
        losses = self.likelihood.weighted_loss(eta[None], y, weight).sum(axis=-1)
        best = jnp.where(jnp.isfinite(losses + guesses), losses, jnp.inf).argmin(axis=0)
        return theta.at[0, :, 0, 0].set(jnp.take_along_axis(guesses, best[None], axis=0)[0])

    def _sums(self, theta: Array) -> tuple[Array, Array]:
        return loss_and_gradient(self.likelihood, DenseBlock(self.axes.matrix), self.rows, theta)

    def _step(self, state: State) -> State:
        if self.kind is Exact:
            inverse = self.preconditioner(state.trial)
        else:
            reduction = jnp.clip(state.error / 10, 1e-4, 0.1)
            inverse = _Inexact(Hessian(self, state.trial), reduction, state.active)
        return advance(state, *self._sums(state.trial), inverse, self.goal)

    def minimise(self) -> Minimum:
        start = self._start()
        state = jax.lax.while_loop(
            lambda state: state.active.any(),
            self._step,
            begin(start, start, jnp.ones(self.lams.shape, bool), history=0),
        )
        theta, error = state.solution(state.error <= self.tol), state.error
        if self.kind is Shared:
            theta, error = self._verified(theta, error)
        return Minimum(theta, error, state.passes.astype(theta.dtype))

    def _verified(self, theta: Array, error: Array) -> tuple[Array, Array]:
        """One exact Newton step, and the error that it shows.

        A rough solve can overlook a direction in which the cost is nearly flat. So, as `Exact`
        does, this also solves for a sample of the gradient's rounding, which has a part in each.
        """
        goal, hessian = self.goal, Hessian(self, theta)
        probe = noise(*self.shape[2:]).astype(theta.dtype)
        slopes = jnp.sqrt((hessian.slope**2).sum(axis=(0, -1)))[..., None, None]
        rounding = 4 * goal.eps * slopes * self.axes.rounding * probe
        both = centred(jnp.stack([self._sums(theta)[1] + goal.ridge * theta, rounding]))
        both = jnp.where((error <= self.tol)[..., None, None], both, 0)
        (step, blur), found = jax.vmap(lambda rhs: hessian.solve(rhs, 1e-4))(both)
        moved = norms(jnp.abs(step) + jnp.abs(blur), goal.units)
        floor = norms(rounding_floor(hessian.inverse.scales, goal), goal.units)
        shown = jnp.where(moved == 0, 0, moved / (norms(theta, goal.units) + floor / self.tol))
        error = jnp.where(found.all(axis=0), jnp.maximum(error, shown.max(axis=-1)), jnp.inf)
        return jnp.where((error <= self.tol)[..., None, None], theta - step, theta), error


def centred(theta: Array) -> Array:
    """Without the shift common to softmax's classes, which the loss ignores."""
    return theta - theta.mean(axis=-2, keepdims=True) if theta.shape[-2] > 1 else theta
