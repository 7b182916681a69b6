"""All that the compiled runner does at a node, as one program.

Python can look at a loop's end and start another. A program must do that for itself.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from jaxreg.engine.bound import block_sums, numbers_beside
from jaxreg.engine.lanes import Objective
from jaxreg.engine.loop import Anchor, Ended, Method, Outcome, Target, solve
from jaxreg.engine.preconditioner import Recipe
from jaxreg.runtime.arrays import Tensor, chosen


def settle(
    method: Method,
    objective: Objective,
    recipe: Recipe | None,
    target: Target,
    guess: Tensor,
    anchor: Anchor | None,
) -> Ended:
    """`solve`, again with a new preconditioner while a lane is stale.

    A lane with a wild guess starts again from its anchor.
    """

    def due(ended: Ended) -> Tensor:
        again = (ended.outcome == Outcome.GOING) | (ended.outcome == Outcome.STALE)
        return again & (ended.passes < target.passes)

    def once(state: tuple[Ended, Tensor]) -> tuple[Ended, Tensor]:
        (old, ceiling), going = state, due(state[0])
        left = target._replace(passes=(target.passes - old.passes) * going, ceiling=ceiling)
        new = solve(method, objective, recipe, None, left, old.theta, anchor)
        new = new._replace(passes=old.passes + new.passes)
        if anchor is not None:
            retreats = (new.outcome == Outcome.WILD) & jnp.isfinite(ceiling)
            theta = chosen(retreats, anchor.theta, new.theta)
            new = new._replace(theta=theta, outcome=jnp.where(retreats, Outcome.GOING, new.outcome))
        new = jax.tree.map(lambda x, y: chosen(going, x.astype(y.dtype), y), new, old)
        return new, jnp.full_like(ceiling, jnp.inf)

    still, zeros, none = jnp.zeros_like(guess), jnp.zeros(len(guess)), jnp.zeros(len(guess), int)
    outcome = jnp.where(target.passes > 0, Outcome.GOING, Outcome.IDLE).astype(int)
    first = Ended(guess, still, still, zeros, zeros, zeros, zeros, zeros, none, outcome)
    return jax.lax.while_loop(lambda state: due(state[0]).any(), once, (first, target.ceiling))[0]


def node(
    method: Method,
    objective: Objective,
    recipe: Recipe | None,
    target: Target,
    guess: Tensor,
    anchor: Anchor | None,
    split: tuple[Tensor, Tensor] | None,
) -> Ended:
    """With no more than Python needs to read. If no lane has a pass, the guesses are only scored.

    For the bound's `split`, as its `inverse_penalty` and leading columns, it adds the bound's sums.
    """
    ended = settle(method, objective, recipe, target, guess, anchor)
    if split is not None:
        beside = numbers_beside(guess, len(split[1]))
        arguments = objective.loss, objective.problem, ended.theta, *split
        return ended._replace(bound=objective.blocks.sum(block_sums, *arguments, beside=beside))
    if method != Method.LBFGS or target.expected_bound is not None:
        return ended
    score: Any = partial(objective.held_out, guess)
    held_out = jax.lax.cond((target.passes > 0).any(), lambda: ended.held_out, score)
    theta = chosen(ended.outcome == Outcome.DONE, ended.theta - ended.step, ended.theta)
    return ended._replace(theta=theta, step=None, grad=None, held_out=held_out)
