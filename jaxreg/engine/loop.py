"""The loop: a pure `init` and `step` over a state with an axis of lanes.

Every decision is an array in that state, so one function serves both runners. Compiled, `solve` is
a `lax.while_loop` over `jax.vmap(jax.value_and_grad(cost))`. Eager, Python steps it on NumPy
arrays.
"""

from collections.abc import Callable
from enum import Enum, IntEnum, auto
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from jaxreg.engine.conjugate import conjugate_gradients
from jaxreg.engine.curvature import joint_inverse, joint_step
from jaxreg.engine.lanes import Objective, Sums
from jaxreg.engine.preconditioner import Curvature, Preconditioner, Recipe
from jaxreg.engine.step import STALL, Descent, Point, advance, begin, rounding
from jaxreg.model.penalty import penalty_grad
from jaxreg.runtime.arrays import Tensor, chosen, dot, each, namespace, on_host
from jaxreg.runtime.programs import repeat

HISTORY = 3  # the steps that L-BFGS remembers
# Conjugate gradients take at most so many steps, and leave this share of their residual.
MOST_PRODUCTS, REDUCTION = 500, 3e-3
# The cosine that a step has made with the held-out loss's gradient fades by this factor a pass.
FADING = 0.8
# Rounding rules a gradient that is so many machine epsilons of the cost, in H⁻¹'s norm.
NOISY = 100
# A held-out loss gains nothing from coefficients that are more exact than this.
LAST_DIGIT = 1e-7
# The preconditioner is stale once η has moved by about 1, and the held-out loss's gradient once
# that loss has changed by this share. A lane goes on with them for so many passes.
CHANGED, LEAST_PASSES = 0.2, 4
# After so many of Newton's steps a lane pauses, to be asked whether it has a minimum at all.
NEWTON_PASSES = 12


class Method(Enum):
    LBFGS = auto()
    CONJUGATE = auto()  # Newton's, by conjugate gradients on the same preconditioner
    EXACT = auto()  # Newton's, by factorising each lane's Hessian


class Outcome(IntEnum):
    GOING = 0
    DONE = 1
    STALE = 2  # it has moved too far for its preconditioner, and should start again from there
    STALLED = 3
    SLOW = 4  # its passes have run out
    WILD = 5  # its first point costs more than its ceiling
    IDLE = 6  # it only fills the batch


class LossTarget(NamedTuple):
    """How exact each lane's summed held-out loss must be."""

    error: Tensor  # at most this,
    share: Tensor  # and this share of the loss. Both are infinite for the fit on all rows.
    least: Tensor  # the least that y allows
    ratio: Tensor  # of the held-out rows' weight to the training rows'
    cosine: Tensor  # that an error in θ may make with the loss's gradient by chance


class ExpectedBound(NamedTuple):
    """The bound on the error in each norm will be about `norm_ratio` · √Σ weights·grad²."""

    weights: Tensor  # (lanes, 1, width)
    norm_ratio: Tensor  # (lanes, norms)


class Target(NamedTuple):
    """When each lane is done: once its next step is within `tol`·‖θ‖ + `floor` in every norm."""

    tol: Tensor
    floor: Tensor  # (lanes, norms)
    gap: Tensor  # gradᵀH⁻¹grad must also be within this share of its cost,
    least: Tensor  # counted from the least that y allows
    ceiling: Tensor  # the most that its first point may cost
    negative: Tensor  # the size of its cost's negative terms, which cancel
    passes: Tensor  # the most that it may take
    loss: LossTarget | None = None
    expected_bound: ExpectedBound | None = None


class Anchor(NamedTuple):
    """Each lane's minimum at a higher λ."""

    theta: Tensor
    excess: Tensor  # (lanes,): of that λ over the lane's own, as a share of it. 0 ignores it.


class Guide(NamedTuple):
    """The held-out loss's gradient, which says how an error in θ moves that loss."""

    grad: Tensor
    size: Tensor  # in H⁻¹'s norm
    held_out: Tensor  # the loss, and
    value: Tensor  # the cost, where they were measured


class State(NamedTuple):
    descent: Descent
    held_out: Tensor  # at the best point, like `slopes`
    slopes: Tensor
    guide: Guide | None
    cosine: Tensor  # the largest that recent steps have made with the guide
    stale_at: Tensor  # the cost below which the preconditioner is stale
    distance: Tensor  # how many times its target the error is
    idle: Tensor  # passes in which neither the cost nor the error fell
    passes: Tensor
    outcome: Tensor


class Ended(NamedTuple):
    """Each lane's best point, and how it got there."""

    theta: Tensor
    step: Tensor  # None if the lanes that are done have taken it, like `grad`
    grad: Tensor
    value: Tensor
    held_out: Tensor
    change: Tensor  # of the held-out loss if the step is taken, to first order
    slopes: Tensor
    distance: Tensor
    passes: Tensor
    outcome: Tensor
    bound: Any = None  # the bound's sums there, if the loop's program took them


class Stepper(NamedTuple):
    method: Method
    objective: Objective
    target: Target
    preconditioner: Preconditioner | Recipe | None  # A recipe makes a new one for each step.
    pause: int  # after so many of Newton's steps

    def inverse(self, theta: Tensor, sums: Sums, wanted: Tensor) -> Callable[[Tensor], Tensor]:
        """This method's stand-in for H⁻¹ at θ, for the lanes that are `wanted`."""
        objective, preconditioner = self.objective, self.preconditioner
        if preconditioner is None:
            return partial(joint_step, joint_inverse(sums.hessian, objective.ridge[:, 0]))
        if isinstance(recipe := preconditioner, Recipe):
            curvature = recipe.measure(objective.loss, recipe.last(theta))
            preconditioner = recipe.factorise(curvature, theta.dtype)
        assert isinstance(preconditioner, Preconditioner)
        if self.method == Method.LBFGS:
            return preconditioner.solve
        product = partial(objective.hessian_times, theta)
        reduction = namespace(wanted).where(wanted, REDUCTION, 1)
        return lambda rhs: conjugate_gradients(
            product, preconditioner.solve, rhs, reduction, MOST_PRODUCTS
        )[0]

    def _direction(self, theta: Tensor, sums: Sums, wanted: Tensor) -> tuple[Point, Guide | None]:
        inverse, guide = self.inverse(theta, sums, wanted), None
        if (grad := sums.held_out_grad) is not None:
            size = abs(dot(grad, inverse(grad)).astype(float)) ** 0.5
            guide = Guide(grad, size, sums.held_out, sums.value)
        return Point(theta, sums.value, sums.grad, inverse(sums.grad)), guide

    def init(
        self, theta: Tensor, sums: Sums, outcome: Tensor, stale_at: Tensor, anchor: Anchor | None
    ) -> State:
        """From the first pass, at θ."""
        xp, going = namespace(theta), outcome == Outcome.GOING
        point, guide = self._direction(theta, sums, going)
        descent = begin(point, HISTORY * (self.method == Method.LBFGS))
        if anchor is not None and descent.history is not None:
            # The minimum at a higher λ has a known gradient here: a step of history for free.
            objective, (known, excess) = self.objective, anchor
            y = sums.grad + each(excess) * penalty_grad(objective.ridge, known, objective.basis)
            s = (theta - known) * each(excess > 0)
            history = descent.history.remember(s, y, self.inverse(theta, sums, going)(y))
            history = history._replace(gamma=xp.ones(len(theta)))
            descent = descent._replace(step=history.solve(*point[2:]), history=history)
        state = State(
            descent=descent,
            held_out=sums.held_out,
            slopes=sums.slopes,
            guide=guide,
            cosine=0 * sums.value,
            stale_at=stale_at,
            distance=xp.full(len(theta), np.inf),
            idle=xp.zeros(len(theta), int),
            passes=going.astype(int),
            outcome=outcome,
        )
        return self._judged(state, self.objective.norms(theta), going, going)

    def unseen(self, theta: Tensor) -> State:
        """Before any pass. Newton's first step is then like any other, and is compiled once."""
        xp, still = namespace(theta), namespace(theta).zeros_like(theta)
        zeros, none = xp.zeros(len(theta)), xp.zeros(len(theta), int)
        descent = begin(Point(theta, zeros + np.inf, still, still), 0)
        guide = self.target.loss and Guide(still, zeros, zeros, zeros)
        outcome = xp.where(self.target.passes > 0, Outcome.GOING, none + Outcome.IDLE)
        never, far = zeros - np.inf, zeros + np.inf
        return State(descent, zeros, zeros, guide, zeros, never, far, none, none, outcome)

    def step(self, state: State) -> State:
        """One pass, at each lane's trial point."""
        target, theta, going = self.target, state.descent.trial, state.outcome == Outcome.GOING
        xp, measures = namespace(theta), target.loss is not None and self.method != Method.LBFGS
        exact, sizes = self.method == Method.EXACT, self.objective.norms(theta)
        sums = self.objective.evaluate(theta, going, held_out_grad=measures, hessian=exact)
        trial, guide = self._direction(theta, sums, going)
        # Each η is rounded too, which moves its loss by its slope. That rules in a close fit.
        negative = target.negative + sums.slopes**0.5 * sizes[:, -1]
        slack = xp.where(going, rounding(sums.value, negative, theta.dtype), np.nan)
        if not on_host(theta):
            wild = going & (state.passes == 0) & ~_is_tame(sums.value, target)
            state = state._replace(outcome=xp.where(wild, Outcome.WILD, state.outcome))
            going &= ~wild
        rise = sums.value - state.descent.best.value
        accept = (descent := advance(state.descent, trial, slack)).accepted
        if guide is not None:
            guide = Guide(*map(partial(chosen, accept), guide, state.guide))  # type: ignore[arg-type]
        state = state._replace(
            descent=descent,
            held_out=xp.where(accept, sums.held_out, state.held_out),
            slopes=xp.where(accept, sums.slopes, state.slopes),
            guide=guide or state.guide,
            idle=state.idle + (rise <= slack),
            passes=state.passes + going,
        )
        return self._judged(state, sizes, accept, rise < -slack)

    def error(self, state: State, sizes: Tensor, decrement: Tensor) -> Tensor:
        """How many times its target each lane's error is, where θ's norms are `sizes`."""
        target, (best, step, *_), xp = self.target, state.descent, namespace(sizes)
        error = self.objective.norms(step)
        if target.expected_bound is not None:
            weights, norm_ratio = target.expected_bound
            bound = dot(best.grad * weights, best.grad)[:, None] ** 0.5 * norm_ratio
            error = xp.maximum(error, bound)
        distance = (error / (target.tol[:, None] * sizes + target.floor)).max(axis=1)
        others = (decrement / target.gap / abs(best.value - target.least)) ** 0.5
        if target.loss is not None and state.guide is not None:
            # The held-out loss is off by the sizes of its gradient and of J's, in H⁻¹'s norm, times
            # their cosine. Its gradient changes as the cost falls.
            (most, share, least, ratio, chance), guide = target.loss, state.guide
            sigma = guide.size + ratio * (2 * abs(guide.value - best.value)) ** 0.5
            error = (chance + state.cosine) * sigma * decrement**0.5
            others = xp.fmax(others, error / xp.fmin(most, share * abs(state.held_out - least)))
        return xp.maximum(distance, xp.fmin(others, distance * target.tol / LAST_DIGIT))

    def _judged(self, state: State, sizes: Tensor, accept: Tensor, fell: Tensor) -> State:
        """With each lane's new distance and outcome."""
        target, descent, xp = self.target, state.descent, namespace(sizes)
        decrement = descent.decrement
        if (guide := state.guide) is not None:
            whole = guide.size * abs(dot(descent.best.grad, descent.step)) ** 0.5
            cosine = xp.fmin(abs(dot(guide.grad, descent.step)) / whole, 1)
            state = state._replace(cosine=xp.maximum(cosine, FADING * state.cosine))
        distance = xp.where(accept, self.error(state, sizes, decrement), state.distance)
        progress = accept & (fell | (distance < 0.9 * state.distance))
        idle, done = xp.where(progress, 0, state.idle), distance <= 1
        stale = descent.best.value < state.stale_at
        if target.loss is not None and state.guide is not None:
            first = state.guide.held_out
            stale |= abs(state.held_out - first) > CHANGED * abs(first - target.loss.least)
        stalled = idle >= STALL
        if self.method == Method.LBFGS:  # Its error wavers, which means nothing far from rounding.
            eps = np.finfo(descent.step.dtype).eps
            stalled &= ~(
                decrement > (NOISY * eps) ** 2 * (abs(descent.best.value) + target.negative)
            )
        stalled |= xp.isnan(distance) | (descent.length < 1e-30)
        slow = state.passes >= target.passes
        if self.method != Method.LBFGS:
            slow |= accept & (state.passes >= self.pause)
        outcome = xp.where(slow, Outcome.SLOW, Outcome.GOING)
        outcome = xp.where(done, Outcome.DONE, xp.where(stalled, Outcome.STALLED, outcome))
        stale &= accept & (done | (state.passes >= LEAST_PASSES))
        outcome = xp.where(stale, Outcome.STALE, outcome)
        outcome = xp.where(state.outcome == Outcome.GOING, outcome, state.outcome)
        # Without progress the distance keeps its record, so that wavering does not count as any.
        distance = xp.where(progress | done, distance, xp.minimum(distance, state.distance))
        return state._replace(distance=distance, idle=idle, outcome=outcome)


def _is_tame(first: Tensor, target: Target) -> Tensor:
    return (first <= target.ceiling) & namespace(first).isfinite(first)


def _started(
    solver: Stepper,
    recipe: Recipe | None,
    curvature: Curvature | None,
    guess: Tensor,
    anchor: Anchor | None,
) -> tuple[Stepper, State]:
    """With one preconditioner for all its steps, and after the first pass."""
    (method, objective, target, *_), xp = solver, namespace(guess)
    wanted, guided = target.passes > 0, target.loss is not None
    sums = objective.evaluate(guess, wanted, held_out_grad=guided, hessian=method == Method.EXACT)
    outcome = xp.where(_is_tame(sums.value, target), Outcome.GOING, Outcome.WILD)
    outcome, stale_at = xp.where(wanted, outcome, Outcome.IDLE), xp.full(len(guess), -np.inf)
    if recipe is not None:
        curvature = curvature or recipe.measure(objective.loss, recipe.last(guess))
        solver = solver._replace(preconditioner=recipe.factorise(curvature, guess.dtype))
        if not objective.loss.likelihood.quadratic:
            stale_at = sums.value - (curvature.level.sum(axis=1)[:, None] * recipe.total).ravel()
    return solver, solver.init(guess, sums, outcome, stale_at, anchor)


def solve(
    method: Method,
    objective: Objective,
    recipe: Recipe | None,
    curvature: Curvature | None,
    target: Target,
    guess: Tensor,
    anchor: Anchor | None,
    pause: int = NEWTON_PASSES,
) -> Ended:
    """Step every lane from its guess until it has an outcome.

    The `curvature` is measured at the guesses, unless it is given. A program of Newton's steps
    measures it at each. The exact method needs no `recipe`.
    """
    solver = Stepper(method, objective, target, recipe, pause)
    if method == Method.LBFGS or on_host(guess):
        solver, state = _started(solver, recipe, curvature, guess, anchor)
    else:
        state = solver.unseen(guess)
    state = repeat(lambda state: (state.outcome == Outcome.GOING).any(), solver.step, state)
    (theta, value, grad, _), step = state.descent[:2]
    change = 0 * value if state.guide is None else -dot(state.guide.grad, step)
    own = state.slopes, state.distance, state.passes, state.outcome
    return Ended(theta, step, grad, value, state.held_out, change, *own)
