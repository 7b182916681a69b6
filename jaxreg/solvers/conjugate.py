"""Preconditioned conjugate gradients for a batch of lanes, on the device or on the host."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax

Linear = Callable[[Any], Any]


class _Progress(NamedTuple):
    solution: Any
    residual: Any
    direction: Any
    energy: Any  # residual · precondition(residual), or NaN once the lane has broken down
    steps: Any


def host_loop(more: Callable[[Any], Any], step: Callable[[Any], Any], state: Any) -> Any:
    """`lax.while_loop` in Python, for products that read the data block by block."""
    while more(state):
        state = step(state)
    return state


def _dot(a: Any, b: Any) -> Any:
    return (a * b).sum(axis=(-2, -1), keepdims=True)


def conjugate_gradients(
    product: Linear,
    precondition: Linear,
    rhs: Any,
    reduction: Any,
    limit: Any,
    loop: Callable[..., Any] = jax.lax.while_loop,
    ceiling: Any = None,
) -> tuple[Any, Any]:
    """x with product(x) = rhs, for rhs (*lanes, classes, width), and which lanes got there.

    A lane is done when its residual, in the preconditioner's norm, has shrunk by `reduction` and
    is under `ceiling`. Each is a number or (*lanes, 1, 1). No sum crosses lanes.
    """
    xp = rhs.__array_namespace__()
    # A derivative may have any size, and its square must stay in float32's range.
    size = xp.abs(rhs).max(axis=(-2, -1), keepdims=True)
    size = xp.where(size > 0, size, 1)
    rhs = rhs / size
    first = precondition(rhs)
    energy = _dot(rhs, first)
    goal = reduction**2 * xp.abs(energy)
    if ceiling is not None:
        goal = xp.minimum(goal, (ceiling / size) ** 2)

    def step(now: _Progress) -> _Progress:
        image, active = product(now.direction), now.energy > goal
        bend = _dot(now.direction, image)
        moves = active & (bend > 0)
        length = xp.where(moves, now.energy, 0) / xp.where(moves, bend, 1)
        residual = now.residual - length * image
        smoothed = precondition(residual)
        energy = _dot(residual, smoothed)
        kept = xp.where(moves, energy, 0) / xp.where(moves, now.energy, 1)
        return _Progress(
            now.solution + length * now.direction,
            residual,
            smoothed + kept * now.direction,
            xp.where(moves, energy, xp.where(active, xp.nan, now.energy)),
            now.steps + 1,
        )

    last = loop(
        lambda now: (now.energy > goal).any() & (now.steps < limit),
        step,
        _Progress(0 * first, rhs, first, energy, 0),
    )
    return last.solution * size, ((last.energy <= goal) & xp.isfinite(goal))[..., 0, 0]
