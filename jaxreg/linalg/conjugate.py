"""Preconditioned conjugate gradients for a batch of lanes, on the host or under a trace."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxreg.runtime.arrays import Tensor, dot, each, namespace, on_host

# Maps the vectors of some lanes, given their numbers. Under a trace, that is all of them.
Linear = Callable[[Tensor, Any], Tensor]


class _Progress(NamedTuple):
    solution: Tensor
    residual: Tensor
    direction: Tensor
    energy: Tensor  # residual · precondition(residual), or NaN once the lane has broken down
    goal: Tensor


def _step(product: Linear, precondition: Linear, now: _Progress, lanes: Any) -> _Progress:
    xp, image, active = namespace(now.energy), product(now.direction, lanes), now.energy > now.goal
    bend = dot(now.direction, image)
    moves = active & (bend > 0)
    length = each(xp.where(moves, now.energy / bend, 0))
    residual = now.residual - length * image
    smoothed = precondition(residual, lanes)
    energy = dot(residual, smoothed)
    smoothed += each(xp.where(moves, energy / now.energy, 0)) * now.direction
    energy = xp.where(moves, energy, xp.where(active, xp.nan, now.energy))
    return _Progress(now.solution + length * now.direction, residual, smoothed, energy, now.goal)


@np.errstate(all="ignore")
def conjugate_gradients(
    product: Linear,
    precondition: Linear,
    rhs: Tensor,
    reduction: Any,
    limit: int,
    ceiling: Any = None,
) -> tuple[Tensor, Tensor]:
    """x with product(x) = rhs, for rhs (lanes, classes, width), and which lanes got there.

    A lane is done when its residual, in the preconditioner's norm, has shrunk by `reduction` and
    is under `ceiling`. Each is a number or (lanes,). The squares of rhs must be within range.
    """
    xp, lanes = namespace(rhs), np.arange(len(rhs))
    first = precondition(rhs, lanes)
    energy = dot(rhs, first)
    goal = reduction**2 * xp.abs(energy)
    now = _Progress(
        0 * first, rhs, first, energy, goal if ceiling is None else xp.minimum(goal, ceiling**2)
    )
    if not on_host(rhs):
        now, _ = jax.lax.while_loop(
            lambda both: (both[0].energy > both[0].goal).any() & (both[1] < limit),
            lambda both: (_step(product, precondition, both[0], lanes), both[1] + 1),
            (now, 0),
        )
        return now.solution, (now.energy <= now.goal) & xp.isfinite(now.goal)

    solution, done = now.solution, np.zeros(len(rhs), bool)
    for count in range(limit + 1):
        going = (now.energy > now.goal) & (count < limit)
        if not going.all():  # A lane that has ended costs nothing more.
            solution[lanes[~going]] = now.solution[~going]
            done[lanes] = (now.energy <= now.goal) & np.isfinite(now.goal)
            lanes, now = lanes[going], _Progress(*(part[going] for part in now))
        if not len(lanes):
            break
        now = _step(product, precondition, now, lanes)
    return solution, done
