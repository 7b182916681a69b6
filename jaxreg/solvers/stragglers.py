"""When most λ of a wave have stopped, the rest go on in pairs, whose steps cost far less."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxreg.data.arrays import Host
from jaxreg.solvers.quasi_newton import Goal, State

# The steps that are taken with half a wave idle before the programs for pairs are worth compiling.
IDLE_STEPS = 20
# For each field of a `State` but the clock, the axis that runs over λ.
_AXES = dict.fromkeys(State._fields[:-1], 0) | {"moves": 1, "changes": 1, "gains": 1}


class Stragglers:
    """Counts one method's wasteful steps."""

    def __init__(self) -> None:
        self.idle_steps = 0

    def due(self, index: Host, state: State) -> bool:
        """Whether to split the wave. To be asked once before each step."""
        few = len(index) > 4 and 2 * len(_moving(index, state)) <= len(index)
        self.idle_steps += few
        return few and self.idle_steps > IDLE_STEPS


def _moving(index: Host, state: State) -> Host:
    """The λ that still have an active lane. A wave's padding repeats some."""
    return np.unique(index[np.asarray(state.active).any(axis=1)])


def _at(name: str, places: Host) -> tuple[Any, ...]:
    return (slice(None),) * _AXES[name] + (places,)


def finish_in_pairs(
    index: Host, state: State, goal: Goal, run: Callable[[Host, State, Goal], State]
) -> State:
    """`run` takes a pair's places in the wave, its state and its goal, to its last state.

    The pairs' clocks drift apart, so the history that comes back is in no order.
    """
    state, goal, moving = jax.tree.map(np.array, state), jax.device_get(goal), _moving(index, state)
    for first in range(0, len(moving), 2):
        matches = index == np.resize(moving[first:], (2, 1))
        pair, (member, places) = matches.argmax(axis=1), np.nonzero(matches)
        part = run(
            pair,
            state._replace(**{name: getattr(state, name)[_at(name, pair)] for name in _AXES}),
            goal._replace(lams=goal.lams[pair], tol=goal.tol[pair], passes=goal.passes[pair]),
        )
        part = jax.device_get(part)
        for name in _AXES:
            getattr(state, name)[_at(name, places)] = getattr(part, name)[_at(name, member)]
    return state
