"""One step of preconditioned L-BFGS for a batch of lanes. With no history it is Newton's method.

θ is (λ, problems, classes, width), where a problem is one fold of one target. Every lane has its
own step length and its own verdict, and no sum crosses lanes, so none can spoil another.
"""

from functools import partial
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreg.families import Likelihood

# A lane gives up after this many passes in which neither its cost nor its error fell.
STALL = 6
HISTORY = 8  # the steps that L-BFGS remembers


class Rows(NamedTuple):
    """What a block's rows carry. An axis of problems may have length 1."""

    y: Array  # (problems, rows)
    weight: Array  # (problems, rows)
    offset: Array | None  # (classes, problems, rows)


class Preconditioner(Protocol):
    """An approximate inverse of each lane's Hessian."""

    @property
    def scales(self) -> "Scales": ...

    def apply(self, grad: Array, lams: Array) -> Array: ...

    def doubt(self) -> Any:
        """How far rounding may have moved the minimum, where that is known."""


class Scales(NamedTuple):
    """Sums over the rows that say what is mere rounding. Each is (λ, problems, ...)."""

    loss: Array  # Σ |loss|
    slope: Array  # Σ of the slopes' sizes
    curvature: Array  # Σ curvature, for each class


class Goal(NamedTuple):
    """The penalty and the stopping rule of each lane."""

    lams: Any  # (λ, problems)
    factor: Any  # (problems, width)
    units: Any  # (norms, width)
    tol: Any  # (λ, problems)
    passes: Any  # (λ, problems): how many are allowed
    eps: Any  # of the arithmetic over the rows

    @property
    def ridge(self) -> Array:
        return self.lams[:, :, None, None] * self.factor[:, None]


class State(NamedTuple):
    theta: Any  # the best point so far
    value: Any
    grad: Any
    direction: Any  # the estimated way from theta to the minimum
    length: Any  # trial = theta + length · direction
    trial: Any
    error: Any
    stalled: Any
    passes: Any
    active: Any
    moves: Any  # (history, *θ): recent steps, in a ring
    changes: Any  # (history, *θ): what each did to the gradient
    gains: Any  # (history, λ, problems): 1 / (move · change), or 0 for an empty place
    clock: Any

    def solution(self, converged: Any) -> Any:
        """A converged lane takes its last step too, which needs no further pass."""
        xp = self.theta.__array_namespace__()
        return self.theta + xp.where(converged[..., None, None], self.direction, 0)


def begin(safe: Any, guess: Any, active: Any, history: int) -> State:
    """Try `guess` first, and fall back towards `safe` while the cost is not finite."""
    xp = jnp if isinstance(guess, jax.Array) else np
    lanes, dtype = active.shape, guess.dtype
    infinite, count = xp.full(lanes, xp.inf, dtype), xp.zeros(lanes, "int32")
    ring = xp.zeros((history, *guess.shape), dtype)
    return State(
        *(safe, infinite, xp.zeros_like(guess), guess - safe, xp.ones(lanes, dtype), guess),
        *(infinite, count, count, active),
        *(ring, ring, xp.zeros((history, *lanes), dtype), xp.zeros((), "int32")),
    )


def predictors(block: Any, rows: Rows, theta: Array) -> Array:
    """η for a block, as (classes, λ, problems, rows)."""
    eta = block.predict(theta.transpose(2, 0, 1, 3))
    return eta if rows.offset is None else eta + rows.offset[:, None]


def loss_and_gradient(
    likelihood: Likelihood, block: Any, rows: Rows, theta: Array
) -> tuple[Array, Array]:
    """A block's share, for all lanes, by two matrix products."""
    eta = predictors(block, rows, theta)
    loss, back = jax.vjp(lambda eta: likelihood.weighted_loss(eta, rows.y, rows.weight), eta)
    (slope,) = back(jnp.ones_like(loss))
    return loss.sum(axis=-1), block.combine(slope).transpose(1, 2, 0, 3)


def coarse_loss_and_gradient(
    likelihood: Likelihood, block: Any, rows: Rows, theta: Array
) -> tuple[Array, Array]:
    """All in float32, which is enough far from the minimum and takes about 60% of the time."""
    block, rows = jax.tree.map(lambda x: x.astype(jnp.float32), (block, rows))
    return loss_and_gradient(likelihood, block, rows, theta)


def resume(state: State, active: Any) -> State:
    """Go on with exact gradients after coarse ones. Only θ and the history are trusted."""
    theta, direction = np.asarray(state.theta), np.asarray(state.direction)
    near = (np.asarray(state.error) < 1)[..., None, None]
    fresh = begin(theta, theta + np.where(near, direction, 0), active, 0)
    return fresh._replace(
        passes=state.passes,
        moves=state.moves,
        changes=state.changes,
        gains=state.gains,
        clock=state.clock,
    )


def dot(a: Array, b: Array) -> Array:
    return (a * b).sum(axis=(-2, -1))


def lane_sums(*terms: Array) -> list[Array]:
    """XLA fuses one reduction of several terms with their arithmetic, and stores none of them."""
    zeros, ndim = [jnp.zeros((), term.dtype) for term in terms], terms[0].ndim
    add = partial(jax.tree.map, jnp.add)
    return jax.lax.reduce(list(terms), zeros, add, (ndim - 2, ndim - 1))


def each(lane_values: Any) -> Any:
    return lane_values[..., None, None]


def norms(theta: Any, units: Any) -> Any:
    """(λ, problems, norms)."""
    if not isinstance(theta, Array):
        return np.sqrt((theta**2).sum(axis=-2) @ units.T**2)
    return jnp.sqrt(jnp.stack(lane_sums(*((theta * unit) ** 2 for unit in units)), axis=-1))


def rounding_floor(scales: Scales, goal: Goal) -> Any:
    """How far rounding moves each coefficient of a well-conditioned problem."""
    curvature = scales.curvature.max(axis=-1)
    return 16 * goal.eps * each(scales.slope) / (each(curvature) + goal.ridge)


def yardstick(theta: Array, scales: Scales, goal: Goal) -> Array:
    """(λ, problems, norms): what an error is relative to. Where θ is zero, rounding sets it."""
    floor = norms(rounding_floor(scales, goal), goal.units)
    return norms(theta, goal.units) + floor / goal.tol[..., None]


def advance(state: State, value: Array, grad: Array, inverse: Preconditioner, goal: Goal) -> State:
    """Judge the trial point by its loss and gradient, and choose the next."""
    pull = goal.ridge * state.trial
    value, grad = value + dot(pull, state.trial) / 2, grad + pull
    before, after = dot(state.grad, state.direction), dot(grad, state.direction)
    slack = 64 * goal.eps * (inverse.scales.loss + jnp.abs(value))
    finite = jnp.isfinite(value) & jnp.isfinite(after)
    # Near the minimum the cost changes by less than its rounding, and only the slope can tell.
    lower = value <= state.value + 1e-4 * state.length * before - slack
    flatter = (value <= state.value + slack) & (after <= -0.9 * before)
    accept = state.active & finite & (lower | flatter | (after <= 0))

    if len(state.gains):
        move = jnp.where(each(accept), state.trial - state.theta, 0)
        change = jnp.where(each(accept), grad - state.grad, 0)
        bend = dot(move, change)
        place = state.clock % len(state.gains)
        gain = jnp.where((bend > 0) & jnp.isfinite(state.value), 1 / bend, 0)

        def record(ring: Array, entry: Array, active: Array) -> Array:
            """A lane that has stopped keeps its history."""
            return ring.at[place].set(jnp.where(active, entry, ring[place]))

        state = state._replace(
            moves=record(state.moves, move, each(state.active)),
            changes=record(state.changes, change, each(state.active)),
            gains=record(state.gains, gain, state.active),
        )
    direction = -_two_loop(state, grad, inverse, goal.lams)
    if direction.shape[2] > 1:
        direction -= direction.mean(axis=2, keepdims=True)

    moved = norms(jnp.abs(direction) + inverse.doubt(), goal.units)
    size = yardstick(state.trial, inverse.scales, goal)
    error = jnp.where(moved == 0, 0, moved / size).max(axis=-1)
    progress = accept & ((value < state.value - slack) | (error < 0.9 * state.error))
    stalled = jnp.where(progress, 0, state.stalled + (finite & (value <= state.value + slack)))

    shrink = jnp.where(finite, jnp.clip(before / (before - after), 0.1, 0.5), 0.03)
    length = jnp.where(
        accept,
        1,
        state.length
        * jnp.where(
            value > state.value + 10 * (jnp.abs(state.value) + inverse.scales.loss), 0.1, shrink
        ),
    )
    theta = jnp.where(each(accept), state.trial, state.theta)
    direction = jnp.where(each(accept), direction, state.direction)
    error = jnp.where(accept, error, state.error)
    passes = state.passes + state.active
    hopeless = jnp.isnan(error) | (stalled >= STALL) | (length < 1e-30) | (passes >= goal.passes)
    active = state.active & ~(error <= goal.tol) & ~hopeless
    return state._replace(
        theta=theta,
        value=jnp.where(accept, value, state.value),
        grad=jnp.where(each(accept), grad, state.grad),
        direction=direction,
        length=length,
        trial=theta + jnp.where(each(active), each(length) * direction, 0),
        error=error,
        stalled=stalled,
        passes=passes,
        active=active,
        clock=state.clock + 1,
    )


compiled_advance = jax.jit(advance)


def _two_loop(state: State, grad: Array, inverse: Preconditioner, lams: Array) -> Array:
    """The L-BFGS estimate of H⁻¹·grad, built on the preconditioner."""
    if not len(state.gains):
        return inverse.apply(grad, lams)
    newest_first = (state.clock - jnp.arange(len(state.gains))) % len(state.gains)

    def strip(vector: Array, i: Array) -> tuple[Array, Array]:
        amount = state.gains[i] * dot(state.moves[i], vector)
        return vector - each(amount) * state.changes[i], amount

    def restore(vector: Array, pair: tuple[Array, Array]) -> tuple[Array, None]:
        i, amount = pair
        amount -= state.gains[i] * dot(state.changes[i], vector)
        return vector + each(amount) * state.moves[i], None

    vector, amounts = jax.lax.scan(strip, grad, newest_first)
    return jax.lax.scan(
        restore, inverse.apply(vector, lams), (newest_first, amounts), reverse=True
    )[0]
